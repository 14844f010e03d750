"""Which values a backward pass reaches, and why it missed one. The answer is in the forward code."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.explain.clues import made_here
from nbkit.explain.explanation import Clue, Explanation, row_of
from nbkit.explain.history import History
from nbkit.graph.node import Kind, Node, Value, dtype_text
from nbkit.graph.ops import Family, arguments, is_a, plain
from nbkit.graph.structure import leaves


def roots_of(backward: Node) -> list[Value]:
    return leaves(arguments(backward).get("outputs"), Value)


def reached_by(history: History, backward: Node) -> dict[Value, None]:
    """The values that a backward pass sends gradients to, nearest first."""
    tracked = history.upstream(roots_of(backward), lambda value: value.requires_grad)
    return dict.fromkeys(value for value in tracked if value.requires_grad)


def untracked(history: History, value: Value) -> list[Clue]:
    for node in reversed(history.program.nodes):
        if plain(node).endswith("requires_grad") and value.memory in node.writes:
            return [Clue(node.site, f"{history.code(value)} is frozen here")]
    made = made_here(history, value, "does not require a gradient")
    return [Clue(clue.site, clue.note) for clue in made]


def cut_by(node: Node, result: Value) -> tuple[str, str]:
    """How a node stops gradients, and what to do about it."""
    if not node.ambient.grad and not is_a(node, Family.DETACH):
        block = "inference_mode" if node.ambient.inference else "no_grad"
        return (
            f"this ran under `torch.{block}()`, so autograd did not follow it",
            "Compute it outside that block.",
        )
    if result.dtype is not None and not result.dtype.is_floating_point:
        return (
            f"{node.op} gives {dtype_text(result.dtype)}, which has no gradient",
            "Compute the loss from the model's raw scores. Keep hard decisions for measuring accuracy.",
        )
    if is_a(node, Family.DETACH):
        return f"`{node.op}` drops the link to what came before", "Use the tensor itself, not a detached one."
    return (
        f"`{node.op}` takes the numbers, but not the link to what came before",
        "Use the tensor itself; `torch.stack` joins several and keeps their gradients.",
    )


def rebound_weight(history: History, node: Node) -> Value | None:
    """The `w` of `w = w - rate * w.grad`."""
    weight = next((value for value in node.inputs if value.is_weight and value.requires_grad), None)
    uses_gradient = weight and any(value.memory == -weight.memory for value in history.upstream(node.inputs))
    return weight if uses_gradient and not node.writes else None


def update_in_place(name: str) -> str:
    return (
        f"Update it in place, under `torch.no_grad()`: write `{name} -= ...`, not `{name} = {name} - ...`. "
        f"After that, clear its gradient with `{name}.grad = None`."
    )


def through_python(history: History, upstream: Sequence[Value]) -> list[Clue]:
    """A tensor built from numbers, just after Python read a tensor that had a gradient."""
    for value in upstream:
        node = history.program.producer.get(value)
        if node is None or not (is_a(node, Family.FROM_DATA) or (value.live and value.live.constant)):
            continue
        for earlier in history.before(node)[:-50:-1]:
            if earlier.kind is Kind.BACKWARD:
                break
            if _leaves_torch(history, earlier):
                built = Clue(node.site, "this tensor is built from plain numbers, so it has no history")
                return [built, Clue(earlier.site, "the numbers leave torch here")]
    return []


def _leaves_torch(history: History, node: Node) -> bool:
    if node.guard is not None and node.guard.what == "value" and node.op != "bool":
        return any(value.requires_grad for value in history.upstream(node.inputs))
    # Adding to a Python total or list records no read, so only the source shows it.
    reads = any(call in node.source.text for call in (".item()", ".tolist()"))
    return reads and any(value.requires_grad for value in node.outputs)


def missing_gradient(history: History, value: Value) -> Explanation:
    """Why `value.grad` is None."""
    name = history.code(value)
    maker = history.maker(value)
    passes = [node for node in history.program.nodes if node.op == "backward" and not node.error]

    def explanation(reason: str, node: Node | None, advice: str, clues: Sequence[Clue] = ()) -> Explanation:
        headline = f"`{history.name(value)}.grad` is None: {reason}"
        node = node or history.program.producer.get(value)
        return Explanation(headline, node, [row_of(history, value)], clues, [advice])

    if maker is not None and (weight := rebound_weight(history, maker)):
        return explanation(
            "its update replaced it with a new tensor", maker, update_in_place(history.name(weight))
        )
    if not value.requires_grad:
        if maker and any(operand.requires_grad for operand in maker.inputs):
            note, advice = cut_by(maker, value)
            return explanation(note, maker, advice)
        advice = "Make it with `requires_grad=True`, or call `.requires_grad_()` before it is used."
        clues = [clue for clue in untracked(history, value) if clue.site is not value.site]
        return explanation(f"{name} does not require a gradient", None, advice, clues)
    touched = history.writers(-value.memory)
    filled = [node for node in touched if node.kind is Kind.BACKWARD]
    if maker is not None and not filled:
        advice = (
            "Autograd keeps gradients only for tensors that no tracked op made. To train it, compute it "
            "first, then call `.requires_grad_()`, and update it in place. To look at its gradient, "
            "call `.retain_grad()`."
        )
        return explanation(f"{name} is the result of {maker.op}, not a leaf", maker, advice)
    if filled and touched[-1].resets and filled[-1] is (passes or filled)[-1]:
        clue = Clue(filled[-1].site, "this had filled it in")
        return explanation(
            "it was cleared after the last backward pass", touched[-1], "Look at it before that line.", [clue]
        )
    if not passes:
        return explanation(
            "no backward pass has been recorded", None, "Call `.backward()` on the loss first."
        )
    if value in reached_by(history, passes[-1]):
        return explanation(
            "it was cleared while nothing was recorded", passes[-1], "Run the backward pass again."
        )
    clues, advice = not_reached(history, value, passes[-1])
    return explanation(f"the backward pass did not reach {name}", passes[-1], advice, clues)


def not_reached(history: History, value: Value, backward: Node) -> tuple[list[Clue], str]:
    upstream = list(history.upstream(roots_of(backward)))
    fed_by = {value}
    for node in history.before(backward):
        if not fed_by.isdisjoint(node.inputs):
            fed_by.update(result for result in node.outputs if result.requires_grad and not result.is_weight)
    for result in upstream:
        maker = history.program.producer.get(result)
        if maker and result not in fed_by and not fed_by.isdisjoint(maker.inputs):
            note, advice = cut_by(maker, result)
            return [Clue(maker.site, note)], advice
    if len(fed_by) > 1 and (clues := through_python(history, upstream)):
        return clues, "Python and NumPy numbers have no gradient. Keep tensors throughout."
    root = history.code(roots_of(backward)[0])
    return [], f"{root} was not computed from {history.code(value)}. Is it used in the forward pass?"


def flat_op(history: History, value: Value, backward: Node) -> Node | None:
    """An op between `value` and the loss whose slope is zero everywhere, such as `round`."""
    for result in reached_by(history, backward):
        node = history.maker(result)
        if node is not None and is_a(node, Family.FLAT) and value in history.upstream([result]):
            return node
    return None

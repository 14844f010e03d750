"""Why a backward pass failed, or left no gradient. The answer is always in the forward code."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.explain.case import Case, Diagnosis, made_here
from nbkit.explain.contents import mixed
from nbkit.explain.families import MOVES, RESHAPES
from nbkit.explain.history import History, title
from nbkit.explain.story import Clue, Story, row_of
from nbkit.explain.unrecorded import op_clues
from nbkit.graph.node import Kind, Node, Value, dtype_text
from nbkit.graph.ops import plain, words
from nbkit.graph.structure import leaves

# What an op keeps for its backward pass. Any other op is taken to keep its operands.
_KEEPS_RESULT = words("sigmoid tanh exp relu softmax log_softmax sqrt rsqrt reciprocal")
_KEEPS_NOTHING = (
    MOVES | RESHAPES | words("add sub rsub neg sum mean cat stack clone getitem setitem to expand")
)
_FLAT = words("round floor ceil trunc sign")


def roots_of(backward: Node) -> list[Value]:
    return leaves(backward.args[:1], Value)


def reached_by(history: History, backward: Node) -> dict[Value, None]:
    """The values that a backward pass sends gradients to, nearest first."""
    tracked = history.upstream(roots_of(backward), lambda value: value.requires_grad)
    return dict.fromkeys(value for value in tracked if value.requires_grad)


def backward_failure(case: Case) -> Diagnosis | None:
    if case.node.kind is not Kind.BACKWARD or not roots_of(case.node):
        return None
    for root in roots_of(case.node):
        tensor = case.real(root)
        if not (root.requires_grad if tensor is None else tensor.requires_grad):
            return _no_gradient(case, root)
        given = any(
            case.node.kwargs.get(key) is not None for key in ("gradient", "grad_tensors", "grad_outputs")
        )
        if not given and any(size != 1 for size in case.shape(root)):
            return Diagnosis(
                f"needs a single number, but {case.code(root)} has shape {case.text(root)}",
                "Reduce it first, with `.mean()` or `.sum()`.",
                _shape_clues(case, root),
            )
    reached = reached_by(case, case.node)
    return (
        _unused(case, reached) or _freed(case, reached) or _overwritten(case, reached) or _in_forward_op(case)
    )


def _shape_clues(case: Case, root: Value) -> list[Clue]:
    """The op that should have reduced it: a loss with `reduction="none"`, or else the last one."""
    alike = case.upstream([root], lambda value: value.shape == root.shape)
    makers = list(filter(None, map(case.maker, alike)))
    unreduced = [node for node in makers if node.kwargs.get("reduction") == "none"]
    return [
        c for node in (unreduced or makers)[:1] for c in op_clues(node, f"{node.op} gives {case.text(root)}")
    ]


def _no_gradient(case: Case, root: Value) -> Diagnosis:
    problem = f"has nothing to do: {case.code(root)} does not depend on anything that requires a gradient"
    upstream = list(case.upstream([root], lambda value: not value.requires_grad))
    for value in upstream:
        node = case.maker(value)
        if node and not value.requires_grad and any(operand.requires_grad for operand in node.inputs):
            note, advice = _cut(node, value)
            problem = f"cannot reach the weights: the gradient of {case.code(root)} is cut off on the way"
            return Diagnosis(problem, advice, [Clue(node.site, note), *_first_without_grad(case, node)])
    if clues := _through_python(case, upstream):
        advice = (
            "Python and NumPy numbers have no gradient. Keep tensors throughout; `torch.stack` joins them."
        )
        return Diagnosis(problem, advice, clues)
    starts = [v for v in upstream if v.dtype and v.dtype.is_floating_point and not _has_operands(case, v)]
    weights = [value for value in starts if value.is_weight]
    clues = [clue for value in (weights or starts)[:4] for clue in _untracked(case, value)]
    advice = "Make the tensors that you want to train with `requires_grad=True`."
    return Diagnosis(problem, "Unfreeze the weights that you want to train." if weights else advice, clues)


def _has_operands(history: History, value: Value) -> bool:
    return bool((node := history.maker(value)) and node.tensors)


def _untracked(history: History, value: Value) -> list[Clue]:
    for node in reversed(history.program.nodes):
        if plain(node).endswith("requires_grad") and value.memory in node.writes:
            return [Clue(node.site, f"{history.code(value)} is frozen here")]
    made = made_here(history, value, "does not require a gradient")
    return [Clue(clue.site, clue.note) for clue in made]


def _cut(node: Node, result: Value) -> tuple[str, str]:
    """How a node stops gradients, and what to do about it."""
    if not node.ambient.grad:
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
    if node.op in ("detach", "detach_", "data"):
        return f"`{node.op}` drops the link to what came before", "Use the tensor itself, not a detached one."
    return (
        f"`{node.op}` takes the numbers, but not the link to what came before",
        "Use the tensor itself; `torch.stack` joins several and keeps their gradients.",
    )


def _first_without_grad(history: History, node: Node) -> list[Clue]:
    """The last layer under `no_grad` is found first, but the block began earlier."""
    if node.ambient.grad:
        return []
    inside = history.upstream(node.outputs, lambda v: bool((n := history.maker(v)) and not n.ambient.grad))
    makers = [n for v in inside if (n := history.maker(v)) and not n.ambient.grad]
    return [Clue(makers[-1].site, "so did this")]


def _through_python(history: History, upstream: Sequence[Value]) -> list[Clue]:
    """A tensor built from numbers, just after Python read a tensor that had a gradient."""
    for value in upstream:
        node = history.program.producer.get(value)
        if node is None or not (node.op in ("tensor", "as_tensor") or (value.live and value.live.constant)):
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


def _unused(case: Case, reached: dict[Value, None]) -> Diagnosis | None:
    if case.op != "autograd.grad":
        return None
    for value in leaves(case.node.args[1:2], Value):
        if not value.requires_grad:
            problem = f"is asked about {case.code(value)}, which does not require a gradient"
            return Diagnosis(
                problem, "Call `.requires_grad_()` on it before it is used.", _untracked(case, value)
            )
        if value not in reached and not case.node.kwargs.get("allow_unused"):
            clues, advice = _not_reached(case, value, case.node)
            return Diagnosis(f"is asked about {case.code(value)}, which no gradient reaches", advice, clues)
    return None


def _freed(case: Case, reached: dict[Value, None]) -> Diagnosis | None:
    stopped = case.failure.stopped_at
    passes = [node for node in case.before(case.node) if node.kind is Kind.BACKWARD and not node.error]
    for earlier in passes[:-20:-1]:
        if earlier.kwargs.get("retain_graph") or earlier.kwargs.get("create_graph"):
            continue
        # Nodes, not values: a recurrent layer's outputs and its state share one graph.
        freed = set(map(case.maker, reached_by(case, earlier)))
        shared = {value: node for value in reached if (node := case.maker(value)) and node in freed}
        if stopped in shared.values() if stopped else any(map(_kept_by, shared.values())):
            return _carried(case, next(iter(shared)), earlier)
    return None


def _carried(case: Case, carrier: Value, earlier: Node) -> Diagnosis:
    name = case.code(carrier)
    freed = Clue(earlier.site, "this backward pass freed that graph", obvious=True)
    if carrier in roots_of(case.node):
        advice = "Compute it again before each backward pass, or pass `retain_graph=True` to the first one."
        problem = f"ran on {name} before, and that freed its graph"
        return Diagnosis(problem, advice, [Clue(carrier.site, f"{name} is computed only once"), freed])
    uses = [node for node in case.users[carrier] if case.order[node] > case.order[earlier] and node.outputs]
    clues = [Clue(carrier.site, f"{name} still carries the graph of an earlier pass"), freed]
    clues += [Clue(node.site, f"{name} is used again here", obvious=True) for node in uses[:1]]
    return Diagnosis(
        f"goes back through {name}, whose graph an earlier backward pass has freed",
        f"To carry only its numbers into the next step, use `{case.name(carrier)}.detach()`. "
        "If gradients should flow through it, compute it anew for each pass.",
        clues,
    )


def _kept_by(node: Node) -> list[Value]:
    if plain(node) in _KEEPS_RESULT:
        return list(node.outputs)
    return [] if plain(node) in _KEEPS_NOTHING else node.tensors


def _overwritten(case: Case, reached: dict[Value, None]) -> Diagnosis | None:
    stopped = case.failure.stopped_at
    # Batch norm writes its running statistics in a way that autograd does not mind.
    writers = [n for n in case.before(case.node) if n.writes and not n.op.endswith("_norm") and not n.error]
    last_writer = {memory: node for node in writers for memory in node.writes}
    for needs in [stopped] if stopped else filter(None, map(case.maker, reached)):
        # Where autograd stopped is certain, whereas the tables of what ops keep are not complete.
        kept = _kept_by(needs) + ([*needs.tensors, *needs.outputs] if stopped else [])
        for value in kept:
            if value.memory not in last_writer:
                continue
            later = [writer for writer in case.after(needs) if value.memory in writer.writes]
            if later and case.order[later[0]] <= case.order[last_writer[value.memory]]:
                return _spoiled(case, value, needs, later[0])
    # `a *= a` keeps an operand, and overwrites it in the same call.
    if stopped is not None and stopped.writes:
        return _spoiled(case, stopped.inputs[0], stopped, stopped)
    return None


def _spoiled(case: Case, value: Value, needs: Node, writer: Node) -> Diagnosis:
    name = case.code(value)
    if value.is_weight:
        advice = "Run every backward pass before the update, or compute the forward pass again after it."
    elif writer.op == "setitem":
        advice = "Write into a `.clone()`, or collect the pieces in a list and `torch.stack` them."
    else:
        advice = "Make a new tensor instead: `a = a + b` for `a += b`, and no `inplace=True` or trailing `_`."
    return Diagnosis(
        f"needs {name} as it was, but it has been changed in place",
        advice,
        [
            *op_clues(writer, f"{writer.op} overwrites {name}"),
            Clue(needs.site, f"{needs.op} had kept {name} to compute its gradient"),
        ],
    )


def _in_forward_op(case: Case) -> Diagnosis | None:
    if (stopped := case.failure.stopped_at) is None:
        return None
    problem = f"failed in the gradient of {title(stopped)}"
    here = Clue(stopped.site, "the forward op is here")
    operands = stopped.tensors
    if len(operands) == 2 and operands[0].dtype != operands[1].dtype and plain(stopped).endswith("loss"):
        found = mixed(case, *operands)
        return Diagnosis(f"{problem}, which {found.problem}", found.advice, [*found.clues, here], operands)
    return Diagnosis(problem, "", [here])


def missing_gradient(history: History, value: Value) -> Story:
    """Why `value.grad` is None."""
    name = history.code(value)
    maker = history.maker(value)
    passes = [node for node in history.program.nodes if node.op == "backward" and not node.error]

    def story(reason: str, node: Node | None, advice: str, clues: Sequence[Clue] = ()) -> Story:
        headline = f"`{history.name(value)}.grad` is None: {reason}"
        node = node or history.program.producer.get(value)
        return Story(headline, node, [row_of(history, value)], clues, [advice])

    if not value.requires_grad:
        if maker and any(operand.requires_grad for operand in maker.inputs):
            note, advice = _cut(maker, value)
            return story(note, maker, advice)
        advice = "Make it with `requires_grad=True`, or call `.requires_grad_()` before it is used."
        clues = [clue for clue in _untracked(history, value) if clue.site is not value.site]
        return story(f"{name} does not require a gradient", None, advice, clues)
    touched = [node for node in history.program.nodes if -value.memory in node.writes and not node.error]
    filled = [node for node in touched if node.kind is Kind.BACKWARD]
    if maker is not None and not filled:
        advice = (
            "Autograd keeps gradients only for tensors that no tracked op made. To train it, compute it "
            "first, then call `.requires_grad_()`, and update it in place. To look at its gradient, "
            "call `.retain_grad()`."
        )
        return story(f"{name} is the result of {maker.op}, not a leaf", maker, advice)
    if filled and touched[-1].resets and filled[-1] is (passes or filled)[-1]:
        clue = Clue(filled[-1].site, "this had filled it in")
        return story(
            "it was cleared after the last backward pass", touched[-1], "Look at it before that line.", [clue]
        )
    if not passes:
        return story("no backward pass has been recorded", None, "Call `.backward()` on the loss first.")
    if value in reached_by(history, passes[-1]):
        return story("it was cleared while nothing was recorded", passes[-1], "Run the backward pass again.")
    clues, advice = _not_reached(history, value, passes[-1])
    return story(f"the backward pass did not reach {name}", passes[-1], advice, clues)


def _not_reached(history: History, value: Value, backward: Node) -> tuple[list[Clue], str]:
    upstream = list(history.upstream(roots_of(backward)))
    fed_by = {value}
    for node in history.before(backward):
        if not fed_by.isdisjoint(node.inputs):
            fed_by.update(result for result in node.outputs if result.requires_grad and not result.is_weight)
    for result in upstream:
        maker = history.program.producer.get(result)
        if maker and result not in fed_by and not fed_by.isdisjoint(maker.inputs):
            note, advice = _cut(maker, result)
            return [Clue(maker.site, note)], advice
    if len(fed_by) > 1 and (clues := _through_python(history, upstream)):
        return clues, "Python and NumPy numbers have no gradient. Keep tensors throughout."
    root = history.code(roots_of(backward)[0])
    return [], f"{root} was not computed from {history.code(value)}. Is it used in the forward pass?"


def flat_op(history: History, value: Value, backward: Node) -> Node | None:
    """An op between `value` and the loss whose slope is zero everywhere, such as `round`."""
    for result in reached_by(history, backward):
        node = history.maker(result)
        if node is not None and plain(node) in _FLAT and value in history.upstream([result]):
            return node
    return None

"""Why a backward pass failed. The answer is always in the forward code."""

from __future__ import annotations

from nbkit.explain.clues import op_clues
from nbkit.explain.explanation import Clue
from nbkit.explain.failures.contents import mixed
from nbkit.explain.failures.diagnosis import Case, Diagnosis
from nbkit.explain.history import History, title
from nbkit.explain.missing_gradients import (
    cut_by,
    not_reached,
    reached_by,
    rebound_weight,
    roots_of,
    through_python,
    untracked,
    update_in_place,
)
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, arguments, is_a
from nbkit.graph.structure import leaves


def backward_failure(case: Case) -> Diagnosis | None:
    if case.node.kind is not Kind.BACKWARD or not roots_of(case.node):
        return None
    for root in roots_of(case.node):
        tensor = case.real(root)
        if not (root.requires_grad if tensor is None else tensor.requires_grad):
            return _no_gradient(case, root)
        if case.arg("grad_outputs") is None and any(size != 1 for size in case.shape(root)):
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
    unreduced = [node for node in makers if arguments(node).get("reduction") == "none"]
    return [
        c for node in (unreduced or makers)[:1] for c in op_clues(node, f"{node.op} gives {case.text(root)}")
    ]


def _no_gradient(case: Case, root: Value) -> Diagnosis:
    problem = f"has nothing to do: {case.code(root)} does not depend on anything that requires a gradient"
    upstream = list(case.upstream([root], lambda value: not value.requires_grad))
    for value in upstream:
        node = case.maker(value)
        if node and not value.requires_grad and any(operand.requires_grad for operand in node.inputs):
            if rebound := _rebound(case, node):
                return rebound
            note, advice = cut_by(node, value)
            problem = f"cannot reach the weights: the gradient of {case.code(root)} is cut off on the way"
            return Diagnosis(problem, advice, [Clue(node.site, note), *_first_without_grad(case, node)])
    if clues := through_python(case, upstream):
        advice = (
            "Python and NumPy numbers have no gradient. Keep tensors throughout; `torch.stack` joins them."
        )
        return Diagnosis(problem, advice, clues)
    starts = [v for v in upstream if v.dtype and v.dtype.is_floating_point and not _has_operands(case, v)]
    weights = [value for value in starts if value.is_weight]
    clues = [clue for value in (weights or starts)[:4] for clue in untracked(case, value)]
    advice = "Make the tensors that you want to train with `requires_grad=True`."
    return Diagnosis(problem, "Unfreeze the weights that you want to train." if weights else advice, clues)


def _rebound(case: Case, node: Node) -> Diagnosis | None:
    """`w = w - rate * w.grad` under `no_grad`. Moving that out of the block would only fail in another way."""
    if (weight := rebound_weight(case, node)) is None:
        return None
    name = case.name(weight)
    return Diagnosis(
        f"cannot reach `{name}`: its update replaced it with a tensor that requires no gradient",
        update_in_place(name),
        [Clue(node.site, f"this makes a new tensor, and leaves the trained `{name}` behind")],
    )


def _has_operands(history: History, value: Value) -> bool:
    return bool((node := history.maker(value)) and node.tensors)


def _first_without_grad(history: History, node: Node) -> list[Clue]:
    """The last layer under `no_grad` is found first, but the block began earlier."""
    if node.ambient.grad:
        return []
    inside = history.upstream(node.outputs, lambda v: bool((n := history.maker(v)) and not n.ambient.grad))
    makers = [n for v in inside if (n := history.maker(v)) and not n.ambient.grad]
    return [Clue(makers[-1].site, "so did this")]


def _unused(case: Case, reached: dict[Value, None]) -> Diagnosis | None:
    if case.op != "autograd.grad":
        return None
    for value in leaves(case.arg("inputs"), Value):
        if not value.requires_grad:
            problem = f"is asked about {case.code(value)}, which does not require a gradient"
            return Diagnosis(
                problem, "Call `.requires_grad_()` on it before it is used.", untracked(case, value)
            )
        if value not in reached and not case.arg("allow_unused"):
            clues, advice = not_reached(case, value, case.node)
            return Diagnosis(f"is asked about {case.code(value)}, which no gradient reaches", advice, clues)
    return None


def _freed(case: Case, reached: dict[Value, None]) -> Diagnosis | None:
    stopped = case.failure.stopped_at
    passes = [node for node in case.before(case.node) if node.kind is Kind.BACKWARD and not node.error]
    for earlier in passes[:-20:-1]:
        if any(arguments(earlier).get(option) for option in ("retain_graph", "create_graph")):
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
    if is_a(node, Family.KEEPS_RESULT):
        return list(node.outputs)
    return [] if is_a(node, Family.KEEPS_NOTHING) else node.tensors


def _overwritten(case: Case, reached: dict[Value, None]) -> Diagnosis | None:
    stopped = case.failure.stopped_at
    # Batch norm writes its running statistics in a way that autograd does not mind.
    writers = [n for n in case.before(case.node) if n.writes and not is_a(n, Family.NORM) and not n.error]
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
    if len(operands) == 2 and operands[0].dtype != operands[1].dtype and is_a(stopped, Family.LOSS):
        found = mixed(case, *operands)
        return Diagnosis(f"{problem}, which {found.problem}", found.advice, [*found.clues, here], operands)
    return Diagnosis(problem, "", [here])

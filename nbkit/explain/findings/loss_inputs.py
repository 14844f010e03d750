"""A loss or an accuracy that is given the wrong thing, and computes a number all the same."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from nbkit.explain.clues import made_here, op_clues
from nbkit.explain.explanation import Clue, Explanation, mistake_in, row_of
from nbkit.explain.failures.shapes import clash
from nbkit.explain.history import History, only_rearranges, title
from nbkit.explain.numbers import summary
from nbkit.graph.node import Kind, Node, Value, shape_text
from nbkit.graph.ops import Family, arguments, is_a, named, plain
from nbkit.graph.origin import Site
from nbkit.observe.evidence import readable

# What a loss must not be fed -> what it does itself.
_DONE_TWICE = {
    ("cross_entropy", "softmax"): "softmax",
    ("log_softmax", "softmax"): "softmax",
    ("binary_cross_entropy_with_logits", "sigmoid"): "sigmoid",
}
_REACH = {
    "sigmoid": (0, 1, "from 0 to 1"),
    "softmax": (0, 1, "from 0 to 1"),
    "tanh": (-1, 1, "from -1 to 1"),
    "relu": (0, math.inf, "from 0 up"),
}
_BY_ELEMENT_OR_SHAPE = Family.BY_ELEMENT | Family.RESHAPE | Family.INDEX
# How far a rule follows a value, which keeps the time linear in the size of the graph.
_STEPS = 12


def find(history: History) -> Iterator[Explanation]:
    """One explanation for each line, in the order that they ran."""
    judged: set[Site] = set()
    for node in history.program.nodes:
        if node.kind is not Kind.OP or node.error or node.site in judged or not node.inputs:
            continue
        if (
            explanation := _one_class(history, node)
            or _wrong_activation(history, node)
            or _broadcast(history, node)
        ):
            judged.add(node.site)
            yield explanation


def _back(
    history: History, value: Value, through: Callable[[Node], bool], same_shape: bool = False
) -> Iterator[tuple[Node, Value]]:
    """The ops behind a value, up to and including the first that it does not go `through`."""
    for _ in range(_STEPS):
        if (node := history.maker(value)) is None:
            return
        yield node, value
        alike = [operand for operand in node.tensors if not same_shape or operand.shape == value.shape]
        if not through(node) or not alike:
            return
        value = max(alike, key=lambda operand: operand.requires_grad) if same_shape else alike[0]


def _rearranges(node: Node) -> bool:
    return only_rearranges(node) or is_a(node, Family.DROPOUT)


def _by_element(node: Node) -> bool:
    return is_a(node, Family.BY_ELEMENT)


def _wrong_activation(history: History, node: Node) -> Explanation | None:
    if not is_a(node, Family.LOSS | Family.SOFTMAX):
        return None
    scores = node.inputs[0]
    behind = [made for made, _ in _back(history, scores, _rearranges)]
    if not behind:
        return None
    source, op = behind[-1], plain(behind[-1])
    if twice := _DONE_TWICE.get((node.op, op)):
        problem, mark = f"{twice} is applied twice", f"{twice} applied twice"
        advice = (
            f"`{node.op}` applies {twice} itself. Doing it again squeezes the scores together, so the loss "
            f"cannot get near zero. Pass the raw scores, and use {twice} only to read off probabilities."
        )
    elif node.op == "cross_entropy" and op == "sigmoid":
        problem, mark = "it takes raw scores, but gets a sigmoid's", "sigmoid before softmax"
        advice = (
            "Scores between 0 and 1 are too close together for the softmax inside `cross_entropy`, so the "
            "loss cannot get near zero. Remove the sigmoid."
        )
    elif targets := _out_of_reach(history, node, op):
        problem, mark = f"the {op} before it can never reach the targets", "cannot reach the targets"
        advice = (
            f"The targets are {targets}, and {op} gives numbers {_REACH[op][2]}. Remove it, or scale the "
            "targets to that range."
        )
    elif node.op in ("nll_loss", "kl_div") and op in ("softmax", "sigmoid", "linear", "relu"):
        got = "raw scores" if op in ("linear", "relu") else "probabilities"
        problem, mark = f"it gets {got}, but takes log-probabilities", "needs log-probabilities"
        advice = "Use `log_softmax` before it" + (
            ", or `cross_entropy` on the raw scores." if node.op == "nll_loss" else "."
        )
    elif node.op == "nll_loss" and op == "log_softmax" and len(behind) == 1 and _across_batch(source):
        problem, mark = "its log_softmax runs across the batch, not the classes", "softmax over the batch"
        advice = "The classes are dimension 1: use `dim=1`."
    else:
        return None
    clues = op_clues(source, f"this {source.op} makes its input")
    found = mistake_in(node, problem, mark, clues, advice)
    found.rows = [row_of(history, value) for value in node.tensors]
    return found


def _out_of_reach(history: History, loss: Node, activation: str) -> str | None:
    """What the targets hold, if many of them lie well outside an activation's range."""
    if not is_a(loss, Family.PAIRED_LOSS) or activation not in _REACH or len(loss.tensors) < 2:
        return None
    low, high, _ = _REACH[activation]
    targets = history.trace.tensor(loss.tensors[1])
    if targets is None or not readable(targets) or not loss.inputs[0].requires_grad or targets.numel() < 8:
        return None
    outside = (targets < low - 0.25) | (targets > high + 0.25)
    return summary(targets) if outside.float().mean() > 0.25 else None


def _one_class(history: History, node: Node) -> Explanation | None:
    scores = node.inputs[0]
    if node.op != "cross_entropy" or scores.shape[1:2] != (1,) or not scores.requires_grad:
        return None
    if (layer := history.maker(_shaped(history, scores))) is None or not any(
        v.is_weight for v in layer.inputs
    ):
        return None
    weight = next(value for value in layer.inputs if value.is_weight)
    return mistake_in(
        node,
        "with only one class, the loss is always 0",
        "has only one class",
        [Clue(clue.site, clue.note) for clue in made_here(history, weight, "gives it one column")],
        "For a yes or a no, use `binary_cross_entropy_with_logits`, or give the last layer two outputs.",
    )


def _across_batch(softmax: Node) -> bool:
    """A square table is a contrastive loss's, which runs both ways."""
    shape = softmax.shape or ()
    return len(shape) == 2 and shape[0] != shape[1] and arguments(softmax).get("dim") in (0, -2)


def _broadcast(history: History, node: Node) -> Explanation | None:
    """A column against a vector of the same length gives every pair, where one for each sample was meant."""
    is_loss = is_a(node, Family.PAIRED_LOSS)
    if len(node.inputs) < 2 or not (is_loss or _sign(node) in ("-", "+", "*", "==", "!=")):
        return None
    vector, column = sorted(node.inputs[:2], key=lambda value: len(value.shape))
    if not vector.shape or vector.shape[-1] in (1, None) or tuple(column.shape) != (*vector.shape, 1):
        return None
    if clash(vector.shape, column.shape) or not (is_loss or _is_accident(history, node, column, vector)):
        return None
    size = vector.shape[-1]
    # A layer with one output is the usual source of a column.
    layer = history.maker(_shaped(history, column))
    weights = [value for value in layer.inputs if value.is_weight][:1] if layer else []
    clues = [
        clue
        for value in (vector, column)
        for clue in made_here(history, _shaped(history, value), f"has shape {shape_text(value.shape)}")
    ]
    clues += [clue for weight in weights for clue in made_here(history, weight, "gives it one column")]
    return Explanation(
        f"Likely mistake in {title(node)}: {shape_text(column.shape)} against {shape_text(vector.shape)} "
        f"broadcasts to {shape_text((*vector.shape[:-1], size, size))}",
        node,
        [row_of(history, value) for value in node.inputs[:2]],
        clues,
        [
            f"Each row of {history.code(column)} meets every element of {history.code(vector)}, "
            "not just its own. "
            "Give them the same shape: `.squeeze(-1)` on the first, or `.unsqueeze(-1)` on the second."
        ],
        mark="broadcasts to every pair",
    )


def _shaped(history: History, value: Value) -> Value:
    return history.entry(value, lambda other: other.shape == value.shape and not other.is_weight)


def _is_accident(history: History, node: Node, column: Value, vector: Value) -> bool:
    behind_column = list(_back(history, column, _by_element, same_shape=True))
    behind_vector = list(_back(history, vector, lambda made: is_a(made, _BY_ELEMENT_OR_SHAPE)))
    # Comparing a tensor with itself is how all pairs are meant to be made.
    memories = {column.memory, *(value.memory for _, value in behind_column)}
    if not memories.isdisjoint([vector.memory, *(value.memory for _, value in behind_vector)]):
        return False
    start = behind_column[-1][0] if behind_column else None
    trained = any(v.is_weight and v.requires_grad for made, _ in behind_column for v in made.inputs)
    predicted = trained or (start is not None and is_a(start, Family.PRODUCT))
    asked_for = start is not None and _adds_dimension(start)
    squeezed = bool(behind_vector) and plain(behind_vector[0][0]) == "squeeze"
    # A column that someone asked for is meant, unless they also asked for the other not to be one.
    if asked_for and not predicted and not squeezed:
        return False
    after = _to_one_number(history, node)
    if after is None:
        return False
    if _sign(node) in ("==", "!="):
        return True
    as_error = _sign(node) == "-" and any(is_a(later, Family.MAGNITUDE) for later in after)
    return as_error or predicted or is_a(after[-1], Family.PAIRED_LOSS)


def _sign(node: Node) -> str | None:
    return named(plain(node)).symbol


def _adds_dimension(node: Node) -> bool:
    """Taking some rows of a column is not asking for one."""
    if is_a(node, Family.INDEX):
        return len(node.inputs[0].shape) < len(node.shape or ())
    return is_a(node, Family.RESHAPE)


def _to_one_number(history: History, node: Node) -> list[Node] | None:
    """The ops between a result and the single number that it is summed into, if that is all it is for."""
    ops = []
    for _ in range(_STEPS):
        users = [
            user for user in history.users.get(node.outputs[0], ()) if user.kind is Kind.OP and user.outputs
        ]
        if not users:
            return None
        node = users[0]
        ops.append(node)
        if is_a(node, Family.PAIRED_LOSS) or (is_a(node, Family.TOTAL) and node.shape == ()):
            return ops
        # A kernel, such as exp(-(a - b) ** 2), is made of all pairs on purpose.
        if not _by_element(node) or plain(node) == "exp":
            return None
    return None

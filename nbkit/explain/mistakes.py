"""Likely mistakes that raise nothing. A false alarm costs more than a miss, so each rule is narrow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nbkit.explain import optimizers
from nbkit.explain.case import made_here
from nbkit.explain.families import BY_ELEMENT, MOVES, RESHAPES
from nbkit.explain.history import History, title
from nbkit.explain.shapes import clash
from nbkit.explain.story import Story, row_of
from nbkit.explain.unrecorded import op_clues
from nbkit.graph.node import Kind, Node, Value, shape_text
from nbkit.graph.ops import plain, words
from nbkit.graph.origin import Site

_PAIRED_LOSSES = words("mse_loss l1_loss smooth_l1_loss huber_loss")
_REARRANGES = MOVES | RESHAPES | words("getitem contiguous clone to float double half type_as dropout")
_LAYERS = words("linear matmul mm addmm")
# What a loss must not be fed -> what it does itself.
_DONE_TWICE = {
    ("cross_entropy", "softmax"): "softmax",
    ("log_softmax", "softmax"): "softmax",
    ("binary_cross_entropy_with_logits", "sigmoid"): "sigmoid",
}
# How far a rule follows a value, which keeps the time linear in the size of the graph.
_STEPS = 12


def marks(history: History) -> Mapping[Node, str]:
    """A short label for each node that looks like a mistake."""
    stories = find(history)
    labels = {story.node.site: story.mark for story in stories if story.node}
    blamed = {(story.node.site, story.node.op) for story in stories if story.node}
    return {node: labels[node.site] for node in history.program.nodes if (node.site, node.op) in blamed}


def find(history: History) -> list[Story]:
    """One story for each line that looks like a mistake, in the order that they ran."""
    stories = []
    seen: set[Site] = set()
    for node in history.program.nodes:
        if node.kind is not Kind.OP or node.error or node.site in seen or not node.inputs:
            continue
        if story := _wrong_activation(history, node) or _broadcast(history, node):
            seen.add(node.site)
            stories.append(story)
    stories += [*optimizers.stale_gradients(history), *optimizers.untrained(history)]
    return stories


def _back(history: History, value: Value, through: frozenset[str]) -> Iterator[tuple[Node, Value]]:
    """The ops behind a value, up to and including the first that is not in `through`."""
    for _ in range(_STEPS):
        if (node := history.maker(value)) is None:
            return
        yield node, value
        alike = [v for v in node.tensors if through is not BY_ELEMENT or v.shape == value.shape]
        if plain(node) not in through or not alike:
            return
        value = max(alike, key=lambda operand: operand.requires_grad) if through is BY_ELEMENT else alike[0]


def _wrong_activation(history: History, node: Node) -> Story | None:
    if node.op not in (
        "cross_entropy",
        "log_softmax",
        "binary_cross_entropy_with_logits",
        "nll_loss",
        "kl_div",
    ):
        return None
    scores = node.inputs[0]
    behind = [made for made, _ in _back(history, scores, _REARRANGES)]
    if not behind:
        return None
    source, op = behind[-1], plain(behind[-1])
    if twice := _DONE_TWICE.get((node.op, op)):
        problem, mark = f"{twice} is applied twice", f"{twice} applied twice"
        advice = (
            f"`{node.op}` applies {twice} itself. Doing it again squeezes the scores together, so the loss "
            f"cannot get near zero. Pass the raw scores, and use {twice} only to read off probabilities."
        )
    elif node.op in ("nll_loss", "kl_div") and op in ("softmax", "linear"):
        got = "probabilities" if op == "softmax" else "raw scores"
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
    rows = [row_of(history, value) for value in node.tensors]
    return Story(f"Likely mistake in {title(node)}: {problem}", node, rows, clues, [advice], mark=mark)


def _across_batch(softmax: Node) -> bool:
    dim = softmax.args[1] if len(softmax.args) > 1 else softmax.kwargs.get("dim")
    return len(softmax.shape or ()) == 2 and dim in (0, -2)


def _broadcast(history: History, node: Node) -> Story | None:
    """A column against a vector of the same length gives every pair, where one for each sample was meant."""
    op = plain(node)
    if len(node.inputs) < 2 or not (op in _PAIRED_LOSSES or op in ("sub", "add", "mul", "eq", "ne")):
        return None
    vector, column = sorted(node.inputs[:2], key=lambda value: len(value.shape))
    if not vector.shape or vector.shape[-1] in (1, None) or tuple(column.shape) != (*vector.shape, 1):
        return None
    if clash(vector.shape, column.shape) or not (
        op in _PAIRED_LOSSES or _is_accident(history, node, column, vector)
    ):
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
    return Story(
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
    behind_column = list(_back(history, column, BY_ELEMENT))
    behind_vector = list(_back(history, vector, BY_ELEMENT | RESHAPES | {"getitem"}))
    # Comparing a tensor with itself is how all pairs are meant to be made.
    memories = {column.memory, *(value.memory for _, value in behind_column)}
    if not memories.isdisjoint([vector.memory, *(value.memory for _, value in behind_vector)]):
        return False
    start = plain(behind_column[-1][0]) if behind_column else ""
    trained = any(v.is_weight and v.requires_grad for made, _ in behind_column for v in made.inputs)
    predicted = trained or start in _LAYERS
    asked_for = start in RESHAPES | {"getitem"} and _adds_dimension(behind_column[-1][0])
    squeezed = bool(behind_vector) and plain(behind_vector[0][0]) == "squeeze"
    # A column that someone asked for is meant, unless they also asked for the other not to be one.
    if asked_for and not predicted and not squeezed:
        return False
    after = _to_one_number(history, node)
    if after is None:
        return False
    if plain(node) in ("eq", "ne"):
        return True
    as_error = plain(node) == "sub" and not after.isdisjoint({"square", "pow", "abs", "mul", "norm"})
    return as_error or predicted or not after.isdisjoint(_PAIRED_LOSSES)


def _adds_dimension(node: Node) -> bool:
    """Taking some rows of a column is not asking for one."""
    return plain(node) != "getitem" or len(node.inputs[0].shape) < len(node.shape or ())


def _to_one_number(history: History, node: Node) -> set[str] | None:
    """The ops between a result and the single number that it is summed into, if that is all it is for."""
    ops: set[str] = set()
    for _ in range(_STEPS):
        users = [
            user for user in history.users.get(node.outputs[0], ()) if user.kind is Kind.OP and user.outputs
        ]
        if not users:
            return None
        node = users[0]
        ops.add(op := plain(node))
        if op in _PAIRED_LOSSES or (op in ("mean", "sum", "norm") and node.shape == ()):
            return ops
        # A kernel, such as exp(-(a - b) ** 2), is made of all pairs on purpose.
        if op not in BY_ELEMENT or op == "exp":
            return None
    return None

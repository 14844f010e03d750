"""Runs: neighbours that share one box where a page has no room for each, and that need no frame."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.draw.groups import Child, Group, around, span
from nbkit.graph.depend import is_view
from nbkit.graph.node import Kind, Node
from nbkit.graph.ops import Family, arguments, facts, is_a

# The ops that a model is known by.
WEIGHTY = Family.PRODUCT | Family.CONVOLUTION | Family.ATTENTION | Family.RECURRENT
_FINISHING = Family.NORM | Family.ACTIVATION | Family.DROPOUT
_REARRANGING = Family.MOVE | Family.RESHAPE | Family.CAST
_COPIES = ("contiguous", "clone", "expand", "expand_as")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def is_plumbing(node: Node) -> bool:
    """Whether it hands on all the numbers of one operand as they are: a view, a cast, a copy or `+ 0`."""
    if node.kind is not Kind.OP or len(node.outputs) != 1 or not node.inputs or node.inputs[0].dtype is None:
        return False
    op = facts(node)
    name, family = op.plain, op.family
    if name in _NEUTRAL:
        other = arguments(node).get("other") if len(node.inputs) == 1 else None
        return isinstance(other, int | float) and other == _NEUTRAL[name]
    if node.writes:
        return False
    if name in _COPIES or family & _REARRANGING:
        return True
    is_slice = Family.INDEX in family and is_view(node)
    return is_slice and _long_sides(node.outputs[0].shape) == _long_sides(node.inputs[0].shape)


def _long_sides(shape: Sequence[object]) -> list[object]:
    return [size for size in shape if size != 1]


def in_runs(children: list[Child], ops: Sequence[Node]) -> list[Child]:
    """A layer with the norm, activation and dropout after it is a run, and so is a chain of plumbing."""
    runs: list[list[Child]] = []
    for child in children:
        if runs and _continues(runs[-1], child, ops):
            runs[-1].append(child)
        else:
            runs.append([child])
    return [run[0] if len(run) == 1 else around("run", _title(run, ops), run) for run in runs]


def _continues(run: list[Child], child: Child, ops: Sequence[Node]) -> bool:
    first = run[0]
    if isinstance(first, int) and isinstance(child, int):
        # A split is worth seeing, but can begin a run.
        begins = is_plumbing(ops[first]) or (len(ops[first].outputs) > 1 and is_view(ops[first]))
        belongs = begins and is_plumbing(ops[child])
    else:
        belongs = _is_layer(first, WEIGHTY, ops) and _is_layer(child, _FINISHING, ops)
    if not belongs:
        return False
    made = {value for at in range(span(first).start, span(child).start) for value in ops[at].outputs}
    return any(value in made for at in span(child) for value in ops[at].inputs)


def _is_layer(child: Child, family: Family, ops: Sequence[Node]) -> bool:
    if isinstance(child, int) or child.kind != "module" or any(g.kind != "run" for g in child.groups):
        return False
    return child.library and any(is_a(ops[at], family) for at in span(child))


def _title(run: list[Child], ops: Sequence[Node]) -> str:
    return ", ".join(dict.fromkeys(c.title if isinstance(c, Group) else ops[c].op for c in run))

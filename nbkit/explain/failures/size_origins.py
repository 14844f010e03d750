"""Following one size of a tensor back through the ops that passed it on, moved it or changed it."""

from __future__ import annotations

from itertools import zip_longest

from nbkit.explain.clues import made_here, number_clues, op_clues
from nbkit.explain.explanation import Clue
from nbkit.explain.failures.diagnosis import Case
from nbkit.explain.history import History, is_from_outside
from nbkit.graph.node import Node, Value, shape_text
from nbkit.graph.ops import Family, is_a


def size_clues(case: Case, *sizes: tuple[Value, int]) -> list[Clue]:
    """Where each (operand, dimension) got its size. Either side may be the wrong one, so they take turns."""
    trails = [_trail(case, value, dim) for value, dim in sizes if value.shape and not case.changed(value)]
    return [clue for turn in zip_longest(*trails) for clue in turn if clue]


def rank_clues(case: Case, *values: Value) -> list[Clue]:
    """Where each operand got its number of dimensions."""
    return [clue for value in values for clue in _rank_clues(case, value)]


def _rank_clues(case: Case, value: Value) -> list[Clue]:
    rank = len(value.shape)
    has = f"has {rank} dimension{'' if rank == 1 else 's'} from here on"
    return case.entered(value, lambda other: len(other.shape) == rank and not other.is_weight, has)


def _trail(history: History, value: Value, dim: int) -> list[Clue]:
    """The last change, then the start, then the changes between."""
    dim %= len(value.shape)
    changes = []
    while (node := history.maker(value)) is not None and node.tensors:
        passed = _passed_on(node, value, dim)
        operand, earlier = passed or (node.tensors[0], dim)
        if passed is None or (earlier != dim and is_a(node, Family.MOVE | Family.RESHAPE)):
            changes += op_clues(node, _change(node, value))
        if passed is None and (len(operand.shape) != len(value.shape) or is_a(node, Family.RESHAPE)):
            return changes + _last_layer(history, operand)
        value, dim = operand, earlier
    start = made_here(history, value, f"is made with shape {shape_text(value.shape)}")
    if not is_from_outside(value):
        start += number_clues(value.shape[dim], value.site)
    return changes[:1] + start + changes[1:]


def _last_layer(history: History, value: Value) -> list[Clue]:
    """After a flatten no single size can be followed, but the shape before it came from somewhere."""
    if not value.shape:
        return []
    return _trail(history, value, -1)[:2]


def _change(node: Node, result: Value) -> str:
    before = " and ".join(shape_text(v.shape) for v in node.tensors[: 2 if is_a(node, Family.JOIN) else 1])
    return f"{node.op} turns {before} into {shape_text(result.shape)}"


def _passed_on(node: Node, result: Value, dim: int) -> tuple[Value, int] | None:
    """The operand and dimension that this size was copied from."""
    operands = node.tensors
    size, rank = result.shape[dim], len(result.shape)
    if (is_a(node, Family.FEATURES_LAST) and dim == rank - 1) or (
        is_a(node, Family.CONVOLUTION) and dim == 1
    ):
        # The weight decides it, even if the input happens to have the same size.
        for weight in operands[:0:-1]:
            if size in weight.shape and len(weight.shape) > 1:
                return weight, weight.shape.index(size)
    for operand in operands:
        from_right = dim - rank + len(operand.shape)
        for earlier in (from_right, dim):
            if 0 <= earlier < len(operand.shape) and operand.shape[earlier] == size:
                return operand, earlier
    first = operands[0]
    if size in first.shape and (
        is_a(node, Family.MOVE | Family.RESHAPE) or (size != 1 and len(first.shape) != rank)
    ):
        return first, first.shape.index(size)
    return None

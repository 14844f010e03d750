"""A `view` or a `reshape` that stands where a transpose was meant. It gives the right shape, and wrong numbers."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.explain.explanation import Explanation, mistake_in, row_of
from nbkit.explain.history import History, only_rearranges
from nbkit.graph.node import Node, Shape, shape_text
from nbkit.graph.ops import Family, is_a


def scrambled(history: History, nodes: Sequence[Node]) -> Explanation | None:
    """Within one sample no trial can tell right from wrong, so this goes by the sizes."""
    reshapes = [n for n in nodes if is_a(n, Family.RESHAPE) and n.stack and not n.stack[-1].library]
    swaps = [node for node in reshapes if swaps_sizes(node)]
    # A reshape that another one undoes does no harm.
    undone = {(_sizes(node.shape), _sizes(node.inputs[0].shape)) for node in swaps}
    for node in reversed(reshapes):
        sizes = _sizes(node.inputs[0].shape), _sizes(node.shape)
        swapped = node in swaps and sizes not in undone and not _may_split(*sizes)
        if (swapped and not node.inputs[0].is_weight) or _misplaces_heads(history, node):
            found = mistake_in(
                node, "it scrambles the numbers", "scrambles the numbers", [], use_transpose(node)
            )
            found.rows = [row_of(history, node.inputs[0])]
            return found
    return None


def swaps_sizes(node: Node) -> bool:
    if not is_a(node, Family.RESHAPE):
        return False
    before, after = _sizes(node.inputs[0].shape), _sizes(node.shape)
    return before != after and sorted(map(str, before)) == sorted(map(str, after))


def use_transpose(node: Node) -> str:
    before, after = node.inputs[0].shape, node.outputs[0].shape
    how = "Put the dimensions in order with `.transpose` or `.permute`, and reshape only to split or join neighbours."
    if swaps_sizes(node) and len(before) == len(after):
        # Equal sizes keep their order.
        places = {size: [dim for dim, other in enumerate(before) if other == size] for size in before}
        how = f"Use `.permute{shape_text(tuple(places[size].pop(0) for size in after))}`."
    return (
        f"`{node.op}` from {shape_text(before)} to {shape_text(after)} moves no number: it only cuts the "
        f"same row of numbers anew. {how}"
    )


def _sizes(shape: Shape | None) -> Shape:
    return tuple(size for size in shape or () if size != 1)


def _may_split(before: Shape, after: Shape) -> bool:
    """(4, 8) to (8, 4) can be each row cut in two. Sizes that far apart by chance are rare."""
    moved = [size for size, other in zip(before, after) if size != other]
    if not all(isinstance(size, int) for size in moved):
        return True
    numbers = sorted(size for size in moved if isinstance(size, int))
    return (
        len(numbers) == 2
        and numbers[1] % numbers[0] == 0
        and (len(before) == 2 and numbers[1] <= 8 * numbers[0])
    )


def _misplaces_heads(history: History, node: Node) -> bool:
    """(batch, time, width) straight to (batch, heads, time, size) on the way into attention, or back from it."""
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if sorted((len(before), len(after))) != [3, 4]:
        return False
    joined, split = sorted((before, after), key=len)
    if joined[0] != split[0] or joined[1] != split[2] or joined[1] == split[1] or 1 in split[1:]:
        return False
    if split is after:
        near = [
            user for first in history.users.get(node.outputs[0], ()) for user in _past_moves(history, first)
        ]
    else:
        value = node.inputs[0]
        while (maker := history.maker(value)) and maker.shape == before and maker.op == "contiguous":
            value = maker.inputs[0]
        near = [maker] if maker else []
    products = (other for other in near if is_a(other, Family.PRODUCT | Family.ATTENTION))
    return any(not any(value.is_weight for value in other.inputs) for other in products)


def _past_moves(history: History, node: Node) -> list[Node]:
    return history.users.get(node.outputs[0], []) if node.outputs and only_rearranges(node) else [node]

"""What is noted about a NaN at the moment it is found: by the time anyone asks, the weights have changed.

Only numbers are noted, never tensors, so that they can be kept for good.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from nbkit.graph.depend import is_view
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, arguments, is_a
from nbkit.graph.structure import leaves
from nbkit.observe.backward import Gradients
from nbkit.observe.trace import Position, Sample, Trace, Trouble, now

_BIRTHS = 64
# Gives what an operand held when its node ran, or None if that is no longer at hand.
Contents = Callable[[Value], torch.Tensor | None]


def measure(tensor: torch.Tensor | None) -> Trouble | None:
    """
    >>> measure(torch.tensor([0.0, 1.0, -1.0]).log()).nans, measure(torch.ones(2))
    (1, None)
    """
    if not readable(tensor) or tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    nans, infinities = int(tensor.isnan().count_nonzero()), int(tensor.isinf().count_nonzero())
    return Trouble(nans, infinities) if nans or infinities else None


def readable(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)


def first_bad(tensor: torch.Tensor) -> Position:
    nans = tensor.isnan()
    return _position_of_largest((nans if nans.any() else tensor.isinf()).to(torch.uint8))


def note_result(
    trace: Trace, node: Node, value: Value, seen: torch.Tensor | None, held: Contents, whole: bool = True
) -> None:
    """Note a result that may not be finite. Unless it is `whole`, `seen` is only its sum."""
    # Fresh memory holds anything, and state is one value for good: both are judged where they are used.
    if is_a(node, Family.UNINITIALISED) or (value.is_weight and node.kind is not Kind.INPUT):
        return
    # This runs inside the user's ops, which an exotic dtype or layout must not stop.
    with contextlib.suppress(Exception):
        if seen is not None and (trouble := _judge(trace, node, value, seen, held, whole)) is not None:
            trace.note_trouble(value, trouble)
            if trouble.born:
                _note_birth(trace, node)


def _judge(
    trace: Trace, node: Node, value: Value, seen: torch.Tensor, held: Contents, whole: bool
) -> Trouble | None:
    if (trouble := measure(seen)) is None:
        return None
    tensor = seen if whole else None
    operands = node.tensors
    # This much recurs at every step, so it looks at no operand.
    if any(_explains(trace.trouble(operand), trouble, node) for operand in operands):
        return trouble
    if not trouble.nans and writes_infinity(node):
        return trouble
    contents = [_readable(held(operand)) for operand in operands]
    unchecked = [None if trace.trouble(v) else measure(t) for v, t in zip(operands, contents)]
    carrier = next(
        (i for i, found in enumerate(unchecked) if found and _explains(found, trouble, node)), None
    )
    if carrier is not None:
        if is_view(node) or (node.writes and operands[carrier].live is None and operands[carrier].memory > 0):
            return None
        if not trouble.nans and _is_mask(operands[carrier], contents[carrier]):
            return trouble
    if node.kind is Kind.INPUT and not trouble.nans and _is_mask(value, tensor):
        return trouble
    position = None if tensor is None else first_bad(tensor)
    return replace(
        trouble,
        born=True,
        position=position,
        number=_number(seen[first_bad(seen)]),
        samples=tuple(_sample(node, t, trace.typed(value).shape, position) for t in contents),
        carrier=carrier,
        time=now(),
    )


def _explains(earlier: Trouble, later: Trouble, node: Node) -> bool:
    """An infinity does not explain a NaN: the op that turns one into the other has made something new."""
    # An infinite loss is never wanted, even if it comes from a deliberate mask.
    return bool(earlier) and bool(earlier.nans or not (later.nans or is_a(node, Family.LOSS)))


def writes_infinity(node: Node) -> bool:
    """Whether the code itself spells out an infinity, as a mask does."""
    return any(math.isinf(number) for number in leaves((node.args, node.kwargs), float))


def _is_mask(value: Value, tensor: torch.Tensor | None) -> bool:
    trained = value.requires_grad or value.memory < 0
    return tensor is not None and not trained and not tensor.isposinf().any()


def _readable(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor.detach() if tensor is not None and readable(tensor) else None


def note_gradient(
    trace: Trace, node: Node, backward: Node, incoming: Gradients, outgoing: Gradients, held: Contents
) -> None:
    """Note that a node turned finite gradients into ones that are not."""
    with contextlib.suppress(Exception):
        trace.note_gradient_trouble(node, _judge_gradient(trace, node, backward, incoming, outgoing, held))
        _note_birth(trace, node)


def _judge_gradient(
    trace: Trace, node: Node, backward: Node, incoming: Gradients, outgoing: Gradients, held: Contents
) -> Trouble:
    gradient, trouble = next((g, found) for g in outgoing if g is not None and (found := measure(g)))
    operands = node.tensors
    # A large gradient has been summed into one number, which has no position.
    whole = any(gradient.shape == trace.typed(value).shape for value in (*operands, *node.outputs))
    position = first_bad(gradient) if whole else None
    arriving = [g for g in incoming if whole and g is not None and g.shape == gradient.shape]
    return replace(
        trouble,
        born=True,
        position=position,
        number=_number(gradient[position] if whole else gradient.sum()),
        samples=tuple(_sample(node, _readable(held(v)), gradient.shape, position) for v in operands),
        time=now(),
        backward=backward.site,
        zero_came_in=any(g[position] == 0 for g in arriving),
    )


def _note_birth(trace: Trace, node: Node) -> None:
    """One for each line and kind: a line can make a harmless infinity on every pass, and a NaN much later."""

    def kind(birth: Node) -> tuple[bool, bool, bool]:
        trouble = trace.trouble(birth)
        own = bool(trouble and trouble.born and trouble.carrier is None)
        return own, bool(trouble and trouble.nans), bool(trace.gradient_trouble(birth))

    births = trace.births = [birth for birth in trace.births if not birth.site.run.replaced]
    if len(births) < _BIRTHS and not any(b.site is node.site and kind(b) == kind(node) for b in births):
        births.append(node)


def _sample(node: Node, tensor: torch.Tensor | None, shape: Any, at: Position | None) -> Sample | None:
    if tensor is None or tensor.numel() == 0 or tensor.is_complex():
        return None
    numbers = tensor if tensor.is_floating_point() else tensor.float()
    position = None if at is None or is_a(node, Family.MIXING) else aligned(tensor.shape, shape, at)
    where = position
    if where is None:
        where = first_bad(numbers) if measure(numbers) else _position_of_largest(numbers.abs())
    masked_row = False
    if is_a(node, Family.SOFTMAX) and tensor.dim():
        dim = arguments(node).get("dim")
        dim = (-1 if dim is None else dim) % tensor.dim()
        row = numbers.movedim(dim, -1)[where[:dim] + where[dim + 1 :]]
        masked_row = bool(row.isneginf().all())
    low, high = _number(numbers.min()), _number(numbers.max())
    return Sample(_number(numbers[where]), where, position is not None, low, high, masked_row)


def aligned(shape: Sequence[Any], result: Sequence[Any], at: Position) -> Position | None:
    """The element of an operand that broadcasts to position `at` of a result.

    >>> aligned((3, 1), (2, 3, 4), (1, 2, 3)), aligned((5,), (2, 3), (0, 0))
    ((2, 0), None)
    """
    extra = len(result) - len(shape)
    if extra < 0 or any(size not in (1, full) for size, full in zip(shape, result[extra:])):
        return None
    return tuple(0 if size == 1 else index for size, index in zip(shape, at[extra:]))


def _position_of_largest(tensor: torch.Tensor) -> Position:
    flat, position = int(tensor.argmax()), []
    for size in reversed(tensor.shape):
        flat, index = divmod(flat, size)
        position.append(index)
    return tuple(reversed(position))


def _number(element: torch.Tensor) -> float:
    number = element.item()
    return abs(number) if isinstance(number, complex) else float(number)

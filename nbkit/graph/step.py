"""What makes a program a training step, and the functions of the nodes that only a step has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from nbkit.graph.node import Value

# The way into a batch: `batch[1]["mask"]` is (1, "mask").
Path = tuple[int | str, ...]
Sizes = tuple[int | None, ...]
# The position of a batch's sizes among the recorded ones, or the sizes themselves if they are new.
Case = int | Sizes
# How a number follows from those sizes: a factor, the places of the sizes that it multiplies, and an offset.
Rule = tuple[int, tuple[int, ...], int]
T = TypeVar("T")


@dataclass(frozen=True)
class Field:
    """One tensor of a batch. Ask `Program.own` for the program's copy of its value."""

    value: Value
    # Where the loop's loader had it. None if that is not known, and then it can only be given by name.
    path: Path | None
    # Which of the step's batches has it: with accumulation there are several.
    batch: int = 0
    # The step draws it, unless it is given.
    drawn: bool = False


@dataclass(frozen=True)
class LoopStep:
    """All else that a step needs is in its nodes: a carried value is state, like a buffer."""

    fields: tuple[Field, ...] = ()
    # No loader gave the paths: they are the order in which the loop made the fields.
    by_order: bool = False
    # Whether the loop also updated when an epoch ended with too few batches for a whole step.
    flushes: bool = False
    # The ways in which the step differs from the loop, to be said once.
    remarks: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        """How many batches one step takes."""
        return 1 + max((field.batch for field in self.fields), default=0)


def uncounted(batch: object) -> object:
    """A batch without the numbers that `enumerate` or `zip(range(n), ...)` put before it.

    >>> uncounted((3, ("x", "y"))), uncounted((3, "x", "y"))
    (('x', 'y'), ('x', 'y'))
    """
    while type(batch) is tuple and len(batch) > 1 and type(batch[0]) is int:
        batch = batch[1] if len(batch) == 2 else batch[1:]
    return batch


def resume(state: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """What the last run handed on, with no history and no gradient."""
    return state.detach().requires_grad_(requires_grad)


def carry(states: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """Hand values to the next run. No storage is written, since a value may be a view of anything."""
    for state, value in zip(states, [value.detach() for value in values]):
        state.data = value
        torch.autograd.graph.increment_version(state)


def step_unless(optimizer: torch.optim.Optimizer, overflows: Sequence[torch.Tensor]) -> None:
    """What a `GradScaler` does with an optimizer."""
    if not any(flag.item() for flag in overflows):
        optimizer.step()


def size_case(tensors: Sequence[torch.Tensor], dims: Sequence[int], cases: Sequence[Sizes]) -> Case:
    """Which of the recorded sizes a batch has.

    >>> size_case([torch.zeros(3, 4)], [0], [(8,), (3,)]), size_case([torch.zeros(5, 4)], [0], [(8,), (3,)])
    (1, (5,))
    """
    sizes = tuple([tensor.shape[dim] if dim < tensor.dim() else None for tensor, dim in zip(tensors, dims)])
    return cases.index(sizes) if sizes in cases else sizes


def in_case(numbers: Sequence[T], case: Case, rule: Rule | None) -> T | int:
    """The number that Python computed for a batch of that size. A new size gets no further unless it is assumed."""
    if isinstance(case, int):
        return numbers[case]
    if rule is None:
        return numbers[0]
    factor, places, offset = rule
    return factor * math.prod([case[place] or 0 for place in places]) + offset


def sizes_in_case(
    tensor: torch.Tensor, dims: Sequence[int] | None, read: Sequence[Sizes], case: Case
) -> Sizes:
    """For a guard that expects `read[0]`: the sizes that Python read in any one case pass for those."""
    case = case if isinstance(case, int) else 0
    shape = tensor.shape
    sizes = tuple(
        shape if dims is None else [shape[d] if -len(shape) <= d < len(shape) else None for d in dims]
    )
    if sizes == read[case]:
        return read[0]
    return read[case] if sizes == read[0] else sizes

"""One row for each step, from what the workers fetched."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence

import torch

from nbkit.replay.fit import Fetched, Rows
from nbkit.replay.stepper import Stepper


def merged(
    stepper: Stepper, fetched: Sequence[Sequence[list[Fetched]]], busy: Sequence[int]
) -> list[Fetched]:
    """`fetched` has each worker's messages, and `busy` how many workers had a batch in each step."""
    columns = []
    for position, value in enumerate(stepper.fetched):
        is_shared = abs(value.memory) in stepper.program.state
        rows = [itertools.chain.from_iterable([message[position] for message in own]) for own in fetched]
        column = Rows()
        for count in busy:
            parts = [next(own) for own in rows[:count]]
            column.add((parts[0] if is_shared else _joined(parts)).to(value.device))
        columns.append(column.result())
    return columns


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """A loss is averaged and a count is added up. Anything else is taken to have a row for each sample."""
    if parts[0].dim() == 0:
        numbers = torch.stack(parts)
        return numbers.mean() if numbers.is_floating_point() or numbers.is_complex() else numbers.sum()
    if len({part.shape[1:] for part in parts}) > 1:
        warnings.warn(
            "The workers' results cannot be joined along their first dimension; these are worker 0's.",
            stacklevel=1,
        )
        return parts[0]
    return torch.cat(parts)

"""A trial that keeps what each node made: for stepping through it, and for finding its NaNs."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nbkit.graph.errors import Refusal
from nbkit.observe.nans import NaNs
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Stopped, Trace
from nbkit.observe.values import Values
from nbkit.replay.executable import Executable

# Every result that is kept is a copy, so there are limits: for one, and for all together.
LARGEST = 32 << 20
BUDGET = 512 << 20


def step_through(
    executable: Executable, tensors: Sequence[torch.Tensor], *observers: Observer, same_draws: bool = True
) -> tuple[Trace, Stopped | Refusal | None]:
    """What the trial saw, and what stopped it if it did not reach the end."""
    trace = Trace()
    values = Values(trace, largest=LARGEST, budget=BUDGET)
    try:
        executable.trial(tensors, NaNs(trace), values, *observers, same_draws=same_draws)
    except (Stopped, Refusal) as error:
        if not trace.ran:
            raise
        return trace, error
    return trace, None

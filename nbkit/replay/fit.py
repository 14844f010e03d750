"""The loop of `Graph.fit`: epochs, a progress bar, what is fetched, and stopping between two steps."""

from __future__ import annotations

import contextlib
import itertools
import reprlib
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from types import FrameType

import numpy as np
import torch

from nbkit.graph.errors import Refusal
from nbkit.observe.observer import Observer
from nbkit.replay.stepper import Stepper

# What was fetched for one name: a row for each step, or a list if its shape changed on the way.
Fetched = torch.Tensor | list[torch.Tensor]


def check_arguments(batches: object, epochs: object) -> None:
    if type(epochs) is not int or epochs < 0:
        raise ValueError(f"`epochs` is a whole number, 0 or more; got {epochs!r}.")
    indexed = hasattr(batches, "__getitem__")
    if isinstance(batches, (Mapping, str)) or not (isinstance(batches, Iterable) or indexed):
        hint = "`range(n)` for a step that draws its own" if isinstance(batches, int) else "`[batch]` for one"
        raise TypeError(
            f"`batches` is a loader or a list of batches, or {hint}; got {reprlib.repr(batches)}."
        )
    if isinstance(batches, Iterator) and epochs > 1:
        raise ValueError(
            f"`batches` is a {type(batches).__name__}, which would be empty after the first of {epochs} epochs. "
            "Pass the loader itself, or a list."
        )


def fit(stepper: Stepper, batches: Iterable[object], epochs: int, *observers: Observer) -> list[Fetched]:
    """Run a step on every `stepper.size` batches, and return the rows of each fetched value."""
    __tracebackhide__ = True
    from tqdm.auto import tqdm

    columns = [Rows() for _ in stepper.fetched]
    steps = left_over = 0
    with (
        tqdm(total=step_count(batches, stepper.size, epochs), unit="step") as bar,
        Interrupts() as interrupts,
    ):
        try:
            for _ in range(epochs):
                for group in _groups(batches, stepper.size):
                    if len(group) < stepper.size:
                        left_over = len(group)
                        if stepper.can_finish(left_over):
                            with interrupts:
                                stepper.run(group, *observers)
                        continue
                    with interrupts:
                        for column, result in zip(columns, stepper.run(group, *observers)):
                            column.add(result)
                        steps += 1
                    bar.update()
        except KeyboardInterrupt as interrupt:
            half = " The step after them was cut short." if interrupts.forced else ""
            interrupt.add_note(f"`fit` stopped after {steps} whole steps, which the model keeps.{half}")
            raise
        except Refusal as refusal:
            if steps:
                refusal.args = (
                    f"{refusal}\nThis was step {steps} of `fit`; the model keeps those before it.",
                )
            raise
    if left_over:
        say_left_over(stepper, left_over)
    elif epochs and not steps:
        raise ValueError("`batches` is empty, so nothing was trained.")
    return [column.result() for column in columns]


def step_count(batches: Iterable[object], size: int, epochs: int) -> int | None:
    # A loader of an iterable data set has a `__len__` that raises.
    with contextlib.suppress(TypeError):
        if isinstance(batches, Sized):
            return len(batches) // size * epochs
    return None


def _groups(batches: Iterable[object], size: int) -> Iterator[Sequence[object]]:
    remaining = iter(batches)
    while group := list(itertools.islice(remaining, size)):
        yield group


def say_left_over(stepper: Stepper, count: int) -> None:
    if not stepper.can_finish(count):
        outcome = "they were not used"
    elif not stepper.step.flushes:
        outcome = "their gradients were added up, and no update followed before the next whole step"
    else:
        return
    warnings.warn(
        f"A step takes {stepper.size} batches, and an epoch had {count} left over: {outcome}.", stacklevel=5
    )


class Rows:
    """One row for each step, in storage that is allocated ahead: small tensors that are kept pin the heap."""

    def __init__(self) -> None:
        self._blocks: list[torch.Tensor] = []
        self._filled = 0

    def add(self, result: object) -> None:
        row = result.detach() if isinstance(result, torch.Tensor) else torch.as_tensor(np.asarray(result))
        block = self._blocks[-1] if self._blocks else None
        fits = block is not None and block.shape[1:] == row.shape
        if block is None or not fits or self._filled == len(block):
            self._close()
            block = row.new_empty((2 * self._filled if fits else 1, *row.shape))
            self._blocks.append(block)
            self._filled = 0
        block[self._filled] = row
        self._filled += 1

    def result(self) -> Fetched:
        self._close()
        if len({block.shape[1:] for block in self._blocks}) > 1:
            return [row for block in self._blocks for row in block]
        return torch.cat(self._blocks) if self._blocks else torch.empty(0)

    def _close(self) -> None:
        if self._blocks:
            self._blocks[-1] = self._blocks[-1][: self._filled]


class Interrupts:
    """Puts Ctrl-C off until the running step is whole. A second one stops at once.

    Enter it once around the loop, and again around each step.
    """

    def __init__(self) -> None:
        self.forced = False
        self._depth = 0
        self._waiting = False
        self._usual = signal.getsignal(signal.SIGINT)
        self._handles = callable(self._usual) and threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Interrupts:
        if self._handles and not self._depth:
            signal.signal(signal.SIGINT, self._interrupted)
        self._depth += 1
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._handles and not self._depth:
            signal.signal(signal.SIGINT, self._usual)
        if self._waiting and error[0] is None:
            self._pass_on(None)

    def _interrupted(self, number: int, frame: FrameType | None) -> None:
        in_step = self._depth > 1
        if in_step and not self._waiting:
            self._waiting = True
        else:
            self.forced = in_step
            self._pass_on(frame)

    def _pass_on(self, frame: FrameType | None) -> None:
        self._waiting = False
        if callable(self._usual):
            self._usual(signal.SIGINT, frame)

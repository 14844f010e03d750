"""One worker's copy of a step, and how batches are dealt to the workers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from nbkit.graph.node import Value
from nbkit.graph.program import Program
from nbkit.observe.observer import Observer
from nbkit.parallel.averaging import averaged
from nbkit.parallel.collectives import Workers
from nbkit.parallel.state import State
from nbkit.replay.executable import Results
from nbkit.replay.stepper import Stepper

T = TypeVar("T")


class Round(NamedTuple, Generic[T]):
    """One update of the model: the batches of each worker that has any."""

    groups: list[list[T]]

    def turn(self, rank: int) -> tuple[list[T], float]:
        """A worker's batches, and its share in the average.

        One with none must still meet the others and update its weights, so it runs on those of worker 0.
        """
        return (self.groups[rank], 1 / len(self.groups)) if rank < len(self.groups) else (self.groups[0], 0.0)


def rounds(batches: Iterable[T], workers: int, size: int) -> Iterator[Round[T]]:
    """Each worker gets every nth batch, and a step takes `size` of them.

    >>> [round.groups for round in rounds(range(5), workers=2, size=1)]
    [[[0], [1]], [[2], [3]], [[4]]]
    >>> [round.groups for round in rounds(range(7), workers=2, size=2)]
    [[[0, 2], [1, 3]], [[4, 5]], [[6], [6]]]
    """
    remaining = iter(batches)
    while dealt := list(itertools.islice(remaining, workers * size)):
        busy = len(dealt) // size
        if busy:
            yield Round([dealt[rank : busy * size : busy] for rank in range(busy)])
        if left_over := dealt[busy * size :]:
            # Too few for a step. They may leave gradients behind, which have to be the same everywhere.
            yield Round([left_over] * workers)


def backend_for(program: Program) -> str:
    return "cpu:gloo,cuda:nccl" if gpu_of(program) else "gloo"


def gpu_of(program: Program) -> torch.device | None:
    return next((v.device for v in program.producer if v.device and v.device.type == "cuda"), None)


def state_of(stepper: Stepper) -> State:
    return State(stepper.program, {stepper.program.own(field.value) for field in stepper.step.fields})


class Replica:
    """Every worker makes one from the same file, once torch.distributed has been started."""

    def __init__(self, program: Program, fetched: Sequence[Value], seed: int, assume: bool) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._workers = Workers()
        self.state = state_of(Stepper(program))
        self.stepper = Stepper(
            averaged(program, self._workers) if dist.is_initialized() else program, fetched, assume=assume
        )
        torch.manual_seed(seed + self.rank)
        for generator in self.state.generators:
            drawn = torch.randint(2**31, (), generator=generator, device=generator.device)
            generator.manual_seed(int(drawn) + self.rank)

    def step(self, batches: Sequence[object], share: float, *observers: Observer) -> Results | None:
        """What is fetched, unless this was no whole step of its own."""
        is_whole = len(batches) == self.stepper.size
        if not (is_whole or self.stepper.can_finish(len(batches))):
            return None
        self._workers.share = share
        own = None if share else self.state.own()
        results = self.stepper.run(batches, *observers)
        if own is not None:
            self.state.restore_own(own)
        return results if share and is_whole else None

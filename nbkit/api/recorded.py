"""Getting a graph or a value: from the recording, from one call, or from a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbkit.api import workspaces
from nbkit.api.graph import Graph
from nbkit.api.targets import Target, pruned
from nbkit.api.tracing import record_one_call
from nbkit.api.training import one_step
from nbkit.graph.node import Value
from nbkit.observe.trace import Recorded
from nbkit.record import modes
from nbkit.record.deferred import realize
from nbkit.record.deferred import tensors as deferred
from nbkit.record.recording import Recording


def get_graph(*targets: Target, cells: int | Iterable[int] | None = None, step: int | None = None) -> Graph:
    """The recording, or the part that `cells` made, pruned to `targets` if there are any.

    With `step`, one training step of the latest loop: -1 is the last. It keeps its updates, and the targets too.
    """
    numbers = None if cells is None else [cells] if isinstance(cells, int) else list(cells)
    if numbers is not None and not (numbers and all(type(number) is int for number in numbers)):
        raise TypeError(
            f"`cells` takes the numbers of cells, like [3, 4] for In[3] and In[4]; got {cells!r}."
        )
    with modes.paused():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        if step is not None:
            return Graph(one_step(step, targets, numbers), recording.trace)
        also = [v for target in targets if numbers is None and (v := _recorded(recording, target))]
        program = recording.program(numbers, also)
        return Graph(pruned(program, targets) if targets else program, recording.trace)


def trace(fn: Callable[..., Any], *inputs: Any, mode: str = "immediate") -> Graph:
    """The graph of one call of a function or module. Call it to replay."""
    __tracebackhide__ = True
    return Graph(*record_one_call(fn, inputs, mode))


def load(path: str | os.PathLike[str]) -> Graph:
    """A graph that `Graph.save` wrote. It owns its state, and loading runs no code from the file."""
    from nbkit.store import saving

    with modes.paused():
        return Graph(saving.load(path), Recorded())


def fetch(name: str) -> torch.Tensor:
    """The recorded value that has this name. One from graph mode is computed, if it can be."""
    with modes.paused():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        if name.endswith(".grad") and name not in recording.tracker.names:
            gradient = fetch(name.removesuffix(".grad")).grad
            return get_graph(name).run(fetch=name, trial=True) if gradient is None else gradient
        value = recording.tracker.names.get(name) or recording.own(recording.program().find(name))
        if value.memory not in recording.unapplied.written:
            tensor = value.tracked.ref() if value.tracked.ref() is not None else recording.trace.tensor(value)
            if tensor is not None and value.placeholder is None:
                deferred.make_real(tensor)
                return tensor
        return realize.evaluate(recording, [value], None)[0]


def _recorded(recording: Recording, target: Target) -> Value | None:
    return recording.tracker.names.get(target) if isinstance(target, str) else recording.tracker.known(target)

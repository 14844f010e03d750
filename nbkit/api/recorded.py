"""Getting a graph or a value: from the recording, from one call, or from a file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbkit.api import workspaces
from nbkit.api.graph import Graph
from nbkit.api.recall import recall
from nbkit.api.targets import Target, from_excerpt, pruned
from nbkit.api.tracing import record_one_call
from nbkit.api.training import one_step
from nbkit.graph.addresses import Address
from nbkit.graph.node import Node, Value
from nbkit.observe.trace import Recorded
from nbkit.record import modes
from nbkit.record.outdated import warn_if_hidden
from nbkit.record.recording import Recording
from nbkit.replay.failing import failing_again
from nbkit.replay.replayer import Replayer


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
        for target in targets:
            warn_if_hidden(recording, target)
        also = [v for target in targets if numbers is None and (v := _recorded(recording, target))]
        if targets and numbers is None and (short := from_excerpt(recording, targets, also)):
            return Graph(short.pruned, recording.trace)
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
        graph = Graph(saving.load(path), Recorded())
    if failing := failing_again(graph._program):
        graph._failing = Replayer(failing)
    return graph


def fetch(name: Address) -> torch.Tensor:
    """The recorded value that has this address. One that was not kept is computed, if it can be.

    >>> import nbkit
    >>> net = torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.ReLU(), torch.nn.Softmax(0))
    >>> with nbkit.workspace("inside"), nbkit.mode("immediate"):
    ...     y = net(torch.tensor([[-1.0, 2.0]]))
    ...     hidden = fetch("net.1")
    >>> hidden
    tensor([0., 2.])
    """
    if not isinstance(name, (str, Node)):
        raise TypeError(f"`fetch` takes an address or a node; got a {type(name).__name__}.")
    with workspaces.own_work():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        warn_if_hidden(recording, name)
        return recall(recording, name)


def _recorded(recording: Recording, target: Target) -> Value | None:
    if isinstance(target, str):
        return recording.tracker.names.get(target)
    return recording.tracker.known(target)

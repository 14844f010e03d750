"""Computing a value of graph mode on demand."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.depend import dependencies
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live
from nbkit.graph.node import Kind, Node, Value, fill, input_node
from nbkit.graph.origin import Site
from nbkit.graph.program import Program, with_inputs
from nbkit.graph.startup import find_state, split
from nbkit.observe.trace import Stopped
from nbkit.record.deferred.tensors import Deferred, first_meta
from nbkit.record.recording import Recording
from nbkit.replay import streams
from nbkit.replay.executable import Executable
from nbkit.replay.initialise import start_waiting
from nbkit.replay.streams import draws

# A draw of more elements than this is not made just to keep the stream in step.
_LARGEST_SKIPPED_DRAW = 1 << 24


def realize(recording: Recording, tensor: Deferred, in_graph_mode: bool) -> None:
    """Make a tensor real, and with it the others that its computation passes through."""
    with _reported(recording):
        _realize(recording, tensor, in_graph_mode)


def _realize(recording: Recording, tensor: Deferred, in_graph_mode: bool) -> None:
    value = tensor.value
    if value.live is not None and value.live.pending and (startup := _whole(recording)).is_state(value):
        with streams.untouched(streams.of_nodes(recording.nodes) if in_graph_mode else ()):
            start_waiting(startup, [value])
    else:
        job = _Evaluation(recording, [value], None)
        # Together, so that they share memory and autograd history as they would have.
        memories = {v.memory for node in job.nodes for v in node.outputs}
        related = [
            other
            for other in recording.tracker.table.values()
            if other.memory in memories
            and isinstance(other.tracked.ref(), Deferred)
            and not other.placeholder
            if other.live is None or other.memory not in job.startup.state
        ]
        with contextlib.suppress(Refusal):
            job = _Evaluation(recording, [value, *(v for v in related if v is not value)], None)
        for made, real in zip(job.values, job.run(in_graph_mode)):
            handle = tensor if made is value else made.tracked.ref()
            if isinstance(handle, Deferred):
                owned = recording.tracker.known(real) is not None or isinstance(real, torch.nn.Parameter)
                handle.become(real.view_as(real) if owned else real)
                recording.tracker.bind(handle, made)
                if made.live is not None:
                    made.live.pending = False
    if value.tracked.examples is not None and len(value.tracked.examples) == 1:
        value.tracked.examples = None


def evaluate(recording: Recording, values: Sequence[Value], site: Site | None) -> tuple[Any, ...]:
    """What Python needs at `site`, leaving every tensor and random stream as it is."""
    with _reported(recording):
        return _Evaluation(recording, values, site).run(in_graph_mode=True)


@contextlib.contextmanager
def _reported(recording: Recording) -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        raise recording.reporter.error_for(stop.failure) from stop.__cause__


def _whole(recording: Recording) -> Program:
    state = find_state(recording.nodes)
    first, _, silent = split(recording.nodes, state)
    return Program(with_inputs(first), state=state, silent=frozenset(silent))


class _Evaluation:
    def __init__(self, recording: Recording, values: Sequence[Value], site: Site | None) -> None:
        self.recording, self.values = recording, values
        asked = f"Python needs a value at {site.quote()}\nbut it" if site else None
        subject = asked or f"The graph-mode tensor made at {values[0].site.quote()}\nhas no value, and it"
        if name := next((value.placeholder for value in values if value.placeholder), None):
            raise Refusal(
                f"{subject} depends on the placeholder `{name}`.\n"
                f"Use `%mode off` for plain torch, and get the value with `graph.run({{{name!r}: ...}})`."
            )
        recorded = [node for node in recording.nodes if not node.error]
        self.startup = _whole(recording)
        state = self.startup.state
        unapplied = {memory for node in recorded if node.deferred for memory in node.writes}
        # What is already real is used as it is.
        real = {
            value: tensor
            for node in recorded
            for value in node.outputs
            if value.live is None and value.memory not in unapplied and (tensor := _real(value)) is not None
        }
        needed = dependencies(recorded, values, state=state, given=real)
        sources = {value: input_node(value, Live("input", tensor)) for value, tensor in real.items()}
        alone = [Node("", None, (tuple(values),), {}, None, values[0].site)]
        self.nodes = with_inputs([*needed, *alone], sources)[:-1]
        if update := self._update_before(recorded, needed):
            raise Refusal(
                f"{subject} follows the update recorded at {update.site.quote()}\n"
                "which graph mode has not applied. Use `%mode off` and run the graph to get the value."
            )

        for node in needed:
            for value in node.inputs if node.deferred else ():
                if _changed_since(node, value):
                    raise Refusal(
                        f"{subject} needs {f'`{value.name}`' if value.name else 'a tensor'} as it was at "
                        f"{node.source}, which has changed since.\nRun that line again after `%mode off`."
                    )

    def _update_before(self, recorded: list[Node], needed: list[Node]) -> Node | None:
        """A recorded write to state, before a node that reads that state."""
        state, initialising, reading = self.startup.state, set(self.startup.nodes), set(needed)
        updates: dict[int, Node] = {}
        for node in recorded:
            if node in reading:
                if found := next((updates[v.memory] for v in node.inputs if v.memory in updates), None):
                    return found
            elif node.deferred and node not in initialising:
                updates.update((memory, node) for memory in node.writes if memory in state)
        return next((updates[value.memory] for value in self.values if value.memory in updates), None)

    def run(self, in_graph_mode: bool) -> tuple[Any, ...]:
        with streams.untouched(streams.of_nodes(self.recording.nodes) if in_graph_mode else ()):
            start_waiting(self.startup, [node.result for node in self.nodes if node.kind is Kind.INPUT])
            if waiting := [node for node in self.nodes if draws(node) and not node.draws]:
                _settle_draws(self.recording.nodes, waiting, in_graph_mode)
        return Executable(Program(self.nodes, state=self.startup.state), (), self.values).trial(())


def _real(value: Value) -> torch.Tensor | None:
    """The user's own tensor if it is unchanged, since a kept copy has no autograd history."""
    tensor = value.tracked.unchanged()
    return value.tracked.ref() if tensor is not None and value.requires_grad else tensor


def _changed_since(node: Node, operand: Value) -> bool:
    """Only inputs and state: a computed operand that has changed is computed again."""
    if operand.live is None:
        return False
    tensor, then = operand.live.get(), (node.versions or {}).get(operand.tracked, operand.live.first_version)
    return then is not None and tensor is not None and compat.version(tensor) != then


def _settle_draws(recorded: list[Node], waiting: list[Node], in_graph_mode: bool) -> None:
    """Decide where in the random stream each node draws, by going through all draws in their order.

    Only sizes move a stream, so ones can stand in for the operands.
    """
    nodes = [node for node in recorded[: recorded.index(waiting[-1]) + 1] if node.random and not node.error]
    seeds = [i for i, node in enumerate(nodes) if node.kind is Kind.SETTING and node.deferred]
    # With no seed in play and no promise to leave the stream alone, these are simply its next draws.
    apart = in_graph_mode or bool(seeds)
    with streams.untouched(streams.of_nodes(nodes)) if apart else contextlib.nullcontext():
        for node in nodes:
            shapes = [value.shape for value in node.outputs]
            known = all(isinstance(size, int) for shape in shapes for size in shape)
            cheap = known and not node.opaque and sum(map(math.prod, shapes)) <= _LARGEST_SKIPPED_DRAW  # type: ignore
            if not node.deferred or (node.draws and not apart) or not (cheap or node in waiting):
                continue
            if draws(node):
                streams.repeat(node)
            with contextlib.suppress(Exception), torch.no_grad():
                node.func(*fill(node.args, _stand_in), **fill(node.kwargs, _stand_in))


def _stand_in(value: Value) -> Any:
    if value.dtype is None:
        return first_meta(value)
    shape: Any = first_meta(value).shape if value.tracked.examples else value.shape
    return torch.ones(shape, dtype=value.dtype, device=value.device)

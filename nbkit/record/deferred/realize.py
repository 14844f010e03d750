"""Computing a value of graph mode on demand."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.depend import dependencies
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live
from nbkit.graph.node import Kind, Node, Value, input_node
from nbkit.graph.ops import with_arguments
from nbkit.graph.origin import Site
from nbkit.graph.program import Program, with_inputs
from nbkit.graph.startup import find_state, split
from nbkit.observe.trace import Stopped
from nbkit.record.deferred.draws import go_on_from_settled, settle
from nbkit.record.deferred.tensors import Deferred
from nbkit.record.holders import size_of
from nbkit.record.recording import Recording
from nbkit.replay import streams
from nbkit.replay.executable import Executable
from nbkit.replay.initialise import start_waiting

# What Python's latest reads computed, so that the next read need not start from the beginning.
Computed = dict[Value, torch.Tensor]
_REMEMBERED = 256
# A value that the code has only just let go of may still be behind one that it has yet to read.
_JUST_LET_GO = 8


def realize(recording: Recording, tensor: Deferred, in_graph_mode: bool) -> None:
    """Make a tensor real, and with it the others that its computation passes through."""
    with _reported(recording):
        _realize(recording, tensor, in_graph_mode)


def _realize(recording: Recording, tensor: Deferred, in_graph_mode: bool) -> None:
    value, index = tensor.value, recording.unapplied.index
    index.update(recording.nodes)
    if value.live is not None and value.live.pending and value.memory in index.state:
        with streams.untouched(index.draws if in_graph_mode else ()):
            _start(recording, [value], in_graph_mode)
    else:
        job = _Evaluation(recording, [value], None)
        # Together, so that they share memory and autograd history as they would have.
        memories = {v.memory: None for node in job.nodes for v in node.outputs}
        related = [
            other
            for other in dict.fromkeys(index.sharing(memories))
            if isinstance(handle := other.tracked.ref(), Deferred)
            and recording.tracker.known(handle) is other
            and not other.placeholder
            if other.live is None or other.memory not in index.state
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


def evaluate(
    recording: Recording, values: Sequence[Value], site: Site | None, computed: Computed | None = None
) -> tuple[Any, ...]:
    """What Python needs at `site`, leaving every tensor and random stream as it is."""
    index = recording.unapplied.index
    index.update(recording.nodes)
    with _reported(recording):
        job = _Evaluation(recording, values, site, computed)
        if computed is None:
            return job.run(in_graph_mode=True)
        made = [value for node in job.nodes if node.kind is Kind.OP for value in node.outputs]
        held = [v for v in made if _is_held(v) and v.live is None and not index.later_writers(v)][
            -_REMEMBERED:
        ]
        results = job.run(in_graph_mode=True, also=held)
    # A copy, since Python is handed the result itself; and with no history, which would grow without end.
    with torch.inference_mode(False), torch.enable_grad():
        for value, tensor in zip(held, results[len(values) :]):
            computed[value] = tensor.detach().requires_grad_(tensor.requires_grad).clone()
    for age, value in enumerate(list(reversed(computed))):
        if age >= _REMEMBERED or (age >= _JUST_LET_GO and not _is_held(value)):
            del computed[value]
    return results[: len(values)]


def _is_held(value: Value) -> bool:
    """Only what the user's code still holds can be read or used again."""
    return isinstance(handle := value.tracked.ref(), Deferred) and handle.value is value


@contextlib.contextmanager
def _reported(recording: Recording) -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        raise recording.reporter.error_for(stop.failure) from stop.__cause__


def _start(recording: Recording, needed: Sequence[Value], in_graph_mode: bool) -> None:
    """Make state real. From now on it takes memory, which is freed once the user drops it."""
    state = find_state(recording.nodes)
    first, _, silent = split(recording.nodes, state)
    if in_graph_mode:
        go_on_from_settled(recording.unapplied.index, first)
    pending = {v.live for node in first for v in node.outputs if v.live and v.live.pending}
    start_waiting(Program(with_inputs(first), state=state, silent=frozenset(silent)), needed)
    recording.tracker.state_made += sum(size_of(live.get()) for live in pending)


class _Evaluation:
    def __init__(
        self,
        recording: Recording,
        values: Sequence[Value],
        site: Site | None,
        computed: Computed | None = None,
    ) -> None:
        self.recording, self.values, self.index = recording, values, recording.unapplied.index
        asked = f"Python needs a value at {site.quote()}\nbut it" if site else None
        subject = asked or f"The graph-mode tensor made at {values[0].site.quote()}\nhas no value, and it"
        if name := next((value.placeholder for value in values if value.placeholder), None):
            raise Refusal(
                f"{subject} depends on the placeholder `{name}`.\n"
                f"Use `%mode off` for plain torch, and get the value with `graph.run({{{name!r}: ...}})`."
            )
        self.needed, given = self._plan(computed or {}, with_history=True)
        if any(node.kind is Kind.BACKWARD for node in self.needed):
            # A backward pass would free, and leave gradients on, the history of the user's own tensors.
            self.needed, given = self._plan({}, with_history=False)
        needed = list(self.needed)
        sources = {value: input_node(value, Live("input", tensor)) for value, tensor in given.items()}
        alone = [Node("", None, (tuple(values),), {}, None, values[0].site)]
        self.nodes = with_inputs([*map(_repeatable, needed), *alone], sources)[:-1]
        if update := self._update_before():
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

    def _plan(self, computed: Computed, with_history: bool) -> tuple[dict[Node, int], Computed]:
        """The nodes to run, with their positions; and the tensors that are used as they are."""
        index, given = self.index, {}

        def is_given(value: Value) -> bool:
            if value.live is not None or (value.requires_grad and not with_history):
                return False
            tensor = None if value.memory in index.put_off else _real(value)
            # A later write would not reach the views of a remembered tensor.
            if tensor is None and (
                len(index.makers.get(value.memory, ())) == 1 or not index.later_writers(value)
            ):
                tensor = computed.get(value)
            if tensor is not None:
                given[value] = tensor
            return tensor is not None

        positions = {index.nodes[position]: position for position in index.behind(self.values, is_given)}
        needed = dependencies(list(positions), self.values, state=index.state, given=given)
        return {node: positions[node] for node in needed}, given

    def _update_before(self) -> Node | None:
        """A recorded write to state, before a node that reads that state."""
        index = self.index
        reads = [(value, position) for node, position in self.needed.items() for value in node.inputs]
        for value, position in [*reads, *((value, len(index.nodes)) for value in self.values)]:
            for at in reversed(index.put_off.get(value.memory, ())) if value.memory in index.state else ():
                if at < position and at not in index.startup and index.nodes[at] not in self.needed:
                    return index.nodes[at]
        return None

    def run(self, in_graph_mode: bool, also: Sequence[Value] = ()) -> tuple[Any, ...]:
        index = self.index
        with streams.untouched(index.draws if in_graph_mode else ()):
            inputs = [node.result for node in self.nodes if node.kind is Kind.INPUT]
            if any(value.live and value.live.pending and value.memory in index.state for value in inputs):
                _start(self.recording, inputs, in_graph_mode)
            if waiting := [at for node, at in self.needed.items() if streams.draws(node) and not node.draws]:
                settle(index, waiting, in_graph_mode)
        return Executable(Program(self.nodes, state=index.state), (), [*self.values, *also]).trial(())


def _repeatable(node: Node) -> Node:
    """A backward pass can go on into the history of an input, which the next one will need again."""
    return with_arguments(node, retain_graph=True) if node.kind is Kind.BACKWARD else node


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

"""Where a step gets the values that it does not make: from before its loop, or from its own last run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import torch

from nbkit.graph.depend import dependencies
from nbkit.graph.live import Live
from nbkit.graph.node import Kind, Node, Value, input_node, lost_node
from nbkit.graph.step import carry, resume
from nbkit.record.loops.compare import Comparison
from nbkit.record.recording import Recording


class Outside:
    def __init__(self, recording: Recording, comparison: Comparison) -> None:
        self.recording, self.comparison = recording, comparison
        self.whole = comparison.step.training.program
        # The memories of the carried values.
        self.state: frozenset[int] = frozenset()
        # Nodes from before the loop, whose results are gone.
        self.recomputed: list[Node] = []

    def carrying(self, carried: Mapping[Value, Value]) -> tuple[list[Node], list[Node]]:
        """The nodes to begin and to end with. A carried value lives in the tensor that the loop left."""
        first: list[Node] = []
        states, news = [], []
        for old, new in carried.items():
            tensor = self._left_by_loop(new)
            if tensor is None:
                reason = "what the loop's last pass handed on is gone. Keep it in a variable, or feed it"
                first.append(lost_node(old, new.site, reason))
                continue
            read = Value(new.shape, new.dtype, new.device, False, new.site)
            read.name, read.live = new.name or old.name, Live("buffer", tensor)
            # Apart from the one that is read, so that feeding that one does not hand the result to what is fed.
            state = Value(new.shape, new.dtype, new.device, False, new.site)
            state.memory, state.live = read.memory, Live("buffer", tensor)
            source, start = (
                input_node(state, state.live),
                Node("carried", resume, (read, old.requires_grad), {}, old, new.site),
            )
            source.quiet = True
            first += [source, input_node(read, read.live), start]
            states.append(state)
            news.append(new)
        self.state = frozenset(state.memory for state in states)
        if not states:
            return first, []
        end = Node("carry", carry, (states, news), {}, None, news[-1].site)
        end.writes = tuple(state.memory for state in states)
        return first, [end]

    def is_left(self, value: Value) -> bool:
        """Whether what the loop last had in this value's place is still there to carry on from."""
        return self._left_by_loop(value) is not None

    def _left_by_loop(self, value: Value) -> torch.Tensor | None:
        latest = self.comparison.latest(value)
        held = self.recording.carried
        if latest.tracked not in held and (tensor := self._tensor(latest)) is not None:
            # A batch is the data set's, and stays as it is.
            is_own = any(value in node.outputs for node in self.comparison.step.body)
            held[latest.tracked] = tensor if is_own else tensor.detach()
        return held.get(latest.tracked)

    def sources(self, values: Iterable[Value], batch: Collection[Value]) -> dict[Value, Node]:
        """An input node for each value that has a tensor, or that is going to be given one."""
        found = {}
        body = {node.site for node in self.comparison.step.body}
        for value in values:
            known = self.whole.producer[value]
            if known.kind is Kind.INPUT and known.live and (not known.live.constant or value.site in body):
                found[value] = known
            elif value.live is not None and self.whole.is_state(value):
                found[value] = input_node(value, value.live)
            elif (tensor := self._tensor(value)) is not None or value in batch:
                found[value] = input_node(value, Live("input", tensor))
            elif nodes := self._makers(value):
                self.recomputed += [node for node in nodes if node not in self.recomputed]
            else:
                reason = (
                    "it was made before the loop, and no longer exists. Keep it in a variable, or feed it"
                )
                found[value] = known if known.kind is Kind.LOST else lost_node(value, value.site, reason)
        return found

    def _tensor(self, value: Value) -> torch.Tensor | None:
        trace = self.recording.trace
        tensor = trace.users_tensor(value)
        return trace.tensor(value) if tensor is None else tensor

    def _makers(self, value: Value) -> list[Node]:
        """The nodes behind a value, if running them again is sure to give it again."""
        nodes = dependencies(self.whole.nodes, [value], state=self.whole.state)
        reads_state = any(abs(v.memory) in self.whole.state for node in nodes for v in node.inputs)
        fickle = any(node.random or node.opaque or node.kind is Kind.LOST for node in nodes)
        in_loop = not set(self.comparison.step.body).isdisjoint(nodes)
        return [] if reads_state or fickle or in_loop else nodes

"""A value as the recording saw it: the user's tensor, a kept one, or one that is computed again."""

from __future__ import annotations

from typing import NoReturn

import torch

from nbkit import compat
from nbkit.api.targets import from_excerpt
from nbkit.graph.addresses import Address, Located
from nbkit.graph.depend import dependencies, descendants
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import facts
from nbkit.graph.program import Program, with_inputs
from nbkit.graph.reach import keeps_its_gradient, passes_reaching, reach
from nbkit.observe.trace import Recorded
from nbkit.record.deferred import realize
from nbkit.record.deferred import tensors as deferred
from nbkit.record.recording import Recording
from nbkit.replay.initialise import prepared


def recall(recording: Recording, address: Address) -> torch.Tensor:
    names = recording.tracker.names
    if isinstance(address, str):
        # A variable that still has its tensor needs no program.
        if address in names and (tensor := _variable(recording, names[address])) is not None:
            return tensor
        owner = names.get(address.removesuffix(".grad"))
        gradient = recording.trace.own_gradient(owner) if owner and owner.live else None
        if gradient is not None and address not in names:
            return gradient
    also = [names[address]] if address in names else []
    short = from_excerpt(recording, [address], also)
    if (
        short
        and (tensor := _still_there(recording, short.program, short.program.locate(address))) is not None
    ):
        return tensor
    program = recording.program(also=also)
    located = program.locate(address)
    value, text = located.value, address if isinstance(address, str) else program.addresses.of(located.value)
    if (tensor := _still_there(recording, program, located)) is not None:
        return tensor
    reached, (wanted,), _ = reach(program, [address])
    if wanted is value and (program.producer[value].deferred or value.memory in recording.unapplied.written):
        return realize.evaluate(recording, [recording.own(value)], None)[0]
    return _Again(reached, wanted, located, text).compute()


def _still_there(recording: Recording, program: Program, located: Located) -> torch.Tensor | None:
    if located.gradient:
        return _kept_gradient(recording, program, located)
    if located.moment is None or located.value.live is not None:
        return _variable(recording, located.value)
    return _kept(program, located.value, located.moment)


def _variable(recording: Recording, value: Value) -> torch.Tensor | None:
    if value.memory in recording.unapplied.written or value.placeholder is not None:
        return None
    tensor = recording.trace.tensor(value) if value.tracked.ref() is None else value.tracked.ref()
    if tensor is not None:
        deferred.make_real(tensor)
    return tensor


def at_hand(program: Program, located: Located) -> torch.Tensor | None:
    """Without computing anything. State is given as it is now."""
    if located.moment is None or located.value.live is not None:
        return Recorded().tensor(located.value)
    return _kept(program, located.value, located.moment)


def _kept(program: Program, value: Value, moment: int) -> torch.Tensor | None:
    """What the value held after the node at `moment`, if that is still at hand."""
    index = program.addresses.index
    writes = [at for at in index.writes.get(value.memory, ()) if at > index.position[value]]
    # The recorder copies a kept value before an op overwrites it, but not before one writes to a view of it.
    copied = value.tracked.kept is not None and value.tracked.kept is not value.tracked.ref()
    if not writes or (copied and writes[0] > moment and value in index.nodes[writes[0]].inputs):
        return value.tracked.unchanged()
    return None


def _kept_gradient(recording: Recording, program: Program, located: Located) -> torch.Tensor | None:
    value = located.value
    if keeps_its_gradient(program, value):
        return recording.trace.own_gradient(value)
    # The recorder keeps what the last pass brought, and autograd knows a tensor by the op that first made it.
    if len(passes_reaching(program.nodes, value)) != 1:
        return None
    while value.tracked.gradient is None and value.tracked.passed and not program.producer[value].writes:
        value = next(v for v in program.producer[value].inputs if v.memory == value.memory)
    return value.tracked.gradient


class _Again:
    """One trial of the nodes behind a value. It counts only if they read what they read the first time."""

    def __init__(self, program: Program, wanted: Value, located: Located, address: str) -> None:
        self.program, self.wanted, self.located, self.address = program, wanted, located, address
        self.index = program.addresses.index

    def compute(self) -> torch.Tensor:
        nodes = self._behind([self.wanted])
        if update := self._recorded_update(nodes):
            self._refuse(f"`{update[0].name}` was changed afterwards, at {update[1].site.quote()}")
        suspects = self._out_of_sight(nodes)
        witness = self._witness(nodes)
        if suspects and witness is None:
            self._refuse(f"`{suspects[0].name}` has changed since")
        values = [self.wanted, *([witness] if witness else [])]
        program = self.program.keeping(self._behind(values), flags=(), incomplete=None)
        missing = [self.program.producer[value] for value in values if value not in program.producer]
        program = program.but(nodes=with_inputs([*program.nodes, *missing]))
        result, *seen = prepared(program, (), values).trial(())
        if witness and not _is_same(seen[0], witness.tracked.unchanged()):
            if suspects:
                self._refuse(f"`{suspects[0].name}` has changed since")
            # A change on the way from the value to the witness explains it, and does no harm.
            if not self._out_of_sight(self._behind([witness])):
                self._refuse("a weight or an input behind it has changed since")
        return result.detach() if isinstance(result, torch.Tensor) else result

    def _behind(self, values: list[Value]) -> list[Node]:
        """No guards: with the same tensors they would hold."""
        return dependencies(self.program.nodes, values, state=self.program.state)

    def _read(self, nodes: list[Node]) -> dict[Value, Node]:
        """The state and inputs that these nodes depend on, each with its first reader."""
        read: dict[Value, Node] = {}
        for node in nodes:
            # In training, batch norm writes its running statistics and its result does not depend on them.
            ignored = node.writes if facts(node).evaluation else ()
            for value in node.inputs:
                if value.live is not None and value.memory not in ignored:
                    read.setdefault(value, node)
        return read

    def _recorded_update(self, nodes: list[Node]) -> tuple[Value, Node] | None:
        position = {node: at for at, node in enumerate(self.program.nodes)}
        for value, reader in self._read(nodes).items():
            writes = [self.program.nodes[at] for at in self.index.writes.get(value.memory, ())]
            # A replay writes an input again, from what it holds now.
            since = position[reader] if value.memory in self.program.state else 0
            for node in writes if not (value.live and value.live.constant) else ():
                if position[node] >= since and not node.deferred:
                    return value, node
        return None

    def _out_of_sight(self, nodes: list[Node]) -> list[Value]:
        """What has been written or replaced since the recorder last looked at it closely."""
        return [
            value
            for value, reader in self._read(nodes).items()
            if value.live and not (value.live.constant or reader.deferred)
            if (tensor := value.live.get()) is not None
            if tensor is not value.tracked.ref() or compat.version(tensor) != value.tracked.version
        ]

    def _witness(self, nodes: list[Node]) -> Value | None:
        """The nearest kept result of this value. Only it can show a change through `.data` or numpy."""
        source = self.located.value
        passes = [node for node in nodes if node.kind is Kind.BACKWARD and self.located.gradient]
        later = passes[-1].inputs[:1] if passes else descendants(self.program.nodes, [source])
        for value in later:
            floating = value.dtype is not None and value.dtype.is_floating_point
            if (
                floating
                and not value.live
                and _kept(self.program, value, self.index.position[value]) is not None
            ):
                behind = self._behind([value])
                # The user's own functions must not run more often than they have to.
                risky = any(node.opaque or node.kind is Kind.LOST for node in set(behind).difference(nodes))
                return None if risky or self._recorded_update(behind) else value
        return None

    def _refuse(self, reason: str) -> NoReturn:
        raise Refusal(
            f"`{self.address}` was not kept, and cannot be computed as it was: {reason}\n"
            f"`%replay {self.address}`, or `get_graph({self.address!r}).run(fetch={self.address!r}, trial=True)`, "
            "computes it from what is there now."
        )


def _is_same(again: torch.Tensor, first: torch.Tensor | None) -> bool:
    """Up to rounding, since a GPU adds up in no fixed order."""
    if first is None or (again.shape, again.dtype) != (first.shape, first.dtype):
        return False
    tolerance = 8 * torch.finfo(first.dtype).eps
    largest = float(first.detach().nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0
    return torch.allclose(again, first, rtol=tolerance, atol=tolerance * largest, equal_nan=True)

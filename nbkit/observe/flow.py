"""The observer that takes the fingerprint of every value and gradient, and notes what each was made from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from nbkit.graph.depend import dependencies
from nbkit.graph.node import HOOKS, Kind, Node, Value, paired
from nbkit.graph.ops import Family, is_a
from nbkit.graph.program import Program
from nbkit.observe.fingerprint import Fingerprint, fingerprint
from nbkit.observe.observer import Observer


@dataclass(eq=False, repr=False)
class Seen:
    """A value's contents at one moment. After a write to its memory, the value is seen again."""

    value: Value
    # The node that made it, or wrote to it.
    node: Node
    # Which of that node's results it is; None if it was written to.
    output: int | None
    contents: Fingerprint
    sources: tuple[Seen, ...]
    position: int
    requires_grad: bool
    # The first gradient that reached it, and a node that put a hook on it.
    gradient: Fingerprint | None = None
    hook: Node | None = None
    users: list[Seen] = field(default_factory=list)

    def __post_init__(self) -> None:
        for source in dict.fromkeys(self.sources):
            source.users.append(self)
        # The first value with just these contents, behind any views and copies.
        same = (source.root for source in self.sources if source.contents.error(self.contents) == 0)
        self.root: Seen = next(same, self)
        # The least exact float dtype that went into it.
        floats = filter(None, [*(source.coarsest for source in self.sources), _as_float(self.contents.dtype)])
        self.coarsest: torch.dtype | None = max(floats, key=lambda d: torch.finfo(d).eps, default=None)
        # Whether it is a weight, or is made from weights alone.
        self.of_weights: bool = self.value.is_weight or (
            bool(self.sources) and all(source.of_weights for source in self.sources)
        )
        # Whether it carries the data along, unlike a weight, a mask or a table of positions.
        mixes = not self.of_weights and any(source.of_weights for source in self.sources)
        enters = (self.is_given and not self.of_weights) or self.node.random or mixes
        self.is_signal: bool = _as_float(self.contents.dtype) is not None and (
            enters or any(source.is_signal for source in self.sources)
        )

    @property
    def is_given(self) -> bool:
        """Whether it is an input or a weight, as the run found it."""
        return self.node.kind is Kind.INPUT


class Flow(Observer):
    """With `probes`, it differentiates the results at the end, for a graph that has no backward pass."""

    def __init__(self, program: Program, results: Sequence[Value], probes: bool) -> None:
        self.seen: list[Seen] = []
        # Each value as it was last seen. For results and state, that is at the end of the run.
        self.latest: dict[Value, Seen] = {}
        # What each backward pass began with.
        self.losses: list[Seen] = []
        # Why the results could not be differentiated.
        self.obstacle: str | None = None
        self._results, self._probes = results, probes
        # A value that only a guard reads is no part of the computation, and must not be paired with one that is.
        effects = {node for node in program.nodes if node.writes or node.kind in (Kind.BACKWARD, Kind.UPDATE)}
        self._wanted = {n for n in dependencies(program.nodes, results, effects) if n not in program.silent}
        self._held: dict[Value, torch.Tensor] = {}
        self._operands: tuple[Seen, ...] = ()
        # By memory: its last writer, how much had been seen by then, and what was written.
        self._writes: dict[int, tuple[Node, int, tuple[Seen, ...]]] = {}
        self._hooks: list[RemovableHandle] = []

    def wants(self, node: Node) -> bool:
        return node in self._wanted

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        given = [(value, real) for value, real in zip(node.inputs, operands) if value in self.latest]
        self._operands = tuple(self._current(value, real) for value, real in given)
        if node.kind is Kind.BACKWARD:
            self.losses += self._operands[:1]
        if HOOKS in node.writes and node.opaque and self._operands:
            self._operands[0].hook = node

    def after(self, node: Node, result: Any) -> Any:
        start, sources = len(self.seen), self._operands
        if gradient := next((v.memory for v in node.outputs if v.memory < 0 and v.memory in self._writes), 0):
            # A gradient comes from what its backward pass began with.
            sources += self._writes[gradient][2]
        for output, (value, tensor) in enumerate(paired(node.result, result)):
            if not isinstance(tensor, torch.Tensor):
                continue
            if is_a(node, Family.UNINITIALISED) and node.kind is Kind.OP and not node.writes:
                # Whatever was in that memory would pass for a difference.
                tensor.data.zero_()
            self._see(value, tensor, node, output, sources)
            if node.kind is Kind.INPUT or value in self._results:
                self._held[value] = tensor
        # An optimizer's operands are all of its weights, and each is updated on its own.
        written = tuple(self.seen[start:]) or (() if node.kind is Kind.UPDATE else sources)
        self._writes.update(dict.fromkeys(node.writes, (node, start, written)))
        return result

    def close(self) -> None:
        try:
            for value, tensor in self._held.items():
                self._current(value, tensor)
            if self._probes and all(value in self._held for value in self._results):
                self._differentiate()
        finally:
            self._held.clear()
            for hook in self._hooks:
                hook.remove()

    def _current(self, value: Value, tensor: torch.Tensor) -> Seen:
        seen = self.latest[value]
        if value.memory in self._writes:
            writer, start, written = self._writes[value.memory]
            if seen.position < start:
                return self._see(value, tensor, writer, None, (seen, *written))
        return seen

    def _see(
        self, value: Value, tensor: torch.Tensor, node: Node, output: int | None, sources: Iterable[Seen]
    ) -> Seen:
        contents = fingerprint(tensor)
        seen = Seen(value, node, output, contents, tuple(sources), len(self.seen), tensor.requires_grad)
        self.seen.append(seen)
        self.latest[value] = seen
        if tensor.requires_grad and not tensor.is_inference():
            self._hooks.append(tensor.register_hook(partial(_note_gradient, seen)))
        return seen

    def _differentiate(self) -> None:
        given = [t for value, t in self._held.items() if value.live is not None and t.requires_grad]
        results = {
            index: t for index, value in enumerate(self._results) if (t := self._held[value]).requires_grad
        }
        if not (given and results):
            return
        try:
            directions = [_direction(index, tensor) for index, tensor in results.items()]
            # Retained, since an input may belong to a graph that the user has yet to differentiate.
            torch.autograd.grad(
                list(results.values()), given, directions, retain_graph=True, allow_unused=True
            )
        except Exception as error:
            self.obstacle = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _direction(seed: int, result: torch.Tensor) -> torch.Tensor:
    """Random, since the plain sum of a softmax or of a norm has no gradient, and would hide any mistake."""
    if result.numel() == 1:
        return torch.ones_like(result)
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(result.shape, generator=generator, dtype=torch.float32, device="cpu").to(result)


def _note_gradient(seen: Seen, gradient: torch.Tensor | None) -> None:
    if gradient is not None and seen.gradient is None:
        seen.gradient = fingerprint(gradient)


def _as_float(dtype: torch.dtype) -> torch.dtype | None:
    return dtype.to_real() if dtype.is_floating_point or dtype.is_complex else None

"""All that training changes, as plain data that one process can hand to another with the same program."""

from __future__ import annotations

from typing import Any, TypedDict, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbkit.graph import primitives
from nbkit.graph.live import Live
from nbkit.graph.node import Kind, Value
from nbkit.graph.program import Program

T = TypeVar("T")
Tensors = list[torch.Tensor | None]


class Snapshot(TypedDict):
    """Each list is in the order of the nodes, which a saved program keeps."""

    tensors: Tensors
    gradients: Tensors
    optimizers: list[dict[str, Any]]
    schedulers: list[dict[str, Any]]
    generators: list[torch.Tensor]


class State:
    """A snapshot shares memory with the live tensors, so it has to be written out before the next step."""

    def __init__(self, program: Program, fed: set[Value]) -> None:
        nodes = program.nodes
        written = {abs(memory) for node in nodes for memory in node.writes}
        assigned = {node.args[:2] for node in nodes if node.func is primitives.set_attribute}
        held = {
            node.live: node.result
            for node in nodes
            if node.live is not None and node.result not in fed and not node.live.constant
        }
        self._lives = [
            live for live, value in held.items() if value.memory in written or live.slot in assigned
        ]
        memories, slots = _made_from_own_batches(program, fed)
        self._own = [live for live in self._lives if held[live].memory in memories or live.slot in slots]
        arguments = [item for node in nodes for item in (*node.args, *node.kwargs.values())]
        self._schedulers = _distinct(arguments, LRScheduler)
        self._optimizers = _distinct([*arguments, *(s.optimizer for s in self._schedulers)], Optimizer)
        self.generators = _distinct(arguments, torch.Generator)

    def snapshot(self) -> Snapshot:
        tensors = [live.get() for live in self._lives]
        return {
            "tensors": [_plain(tensor) for tensor in tensors],
            "gradients": [_plain(t.grad) if t is not None and t.is_leaf else None for t in tensors],
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "generators": [generator.get_state() for generator in self.generators],
        }

    def restore(self, snapshot: Snapshot) -> None:
        for live, tensor, gradient in zip(
            self._lives, snapshot["tensors"], snapshot["gradients"], strict=True
        ):
            if (target := _put(live, tensor)) is not None and target.is_leaf:
                target.grad = None if gradient is None else gradient.to(target.device)
        for optimizer, state in zip(self._optimizers, snapshot["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        for scheduler, state in zip(self._schedulers, snapshot["schedulers"], strict=True):
            scheduler.load_state_dict(state)
        for generator, drawn in zip(self.generators, snapshot["generators"], strict=True):
            generator.set_state(drawn)

    def own(self) -> Tensors:
        """Copies of what differs between workers: a hidden state or batch norm's statistics, but no weight."""
        return [None if (t := live.get()) is None else t.detach().clone() for live in self._own]

    def restore_own(self, tensors: Tensors) -> None:
        for live, tensor in zip(self._own, tensors, strict=True):
            _put(live, tensor)


def _made_from_own_batches(program: Program, fed: set[Value]) -> tuple[set[int], set[object]]:
    """The memories and module attributes that a batch or a draw reaches, other than through a gradient."""
    memories, slots = {value.memory for value in fed}, set[object]()
    for node in program.nodes:
        reached = node.random or any(value.memory in memories for value in node.inputs)
        if reached and node.kind is not Kind.BACKWARD:
            memories.update(node.writes, (value.memory for value in node.outputs))
            if node.func is primitives.set_attribute:
                slots.add(node.args[:2])
    return memories, slots


def _distinct(items: list[object], kind: type[T]) -> list[T]:
    return list(dict.fromkeys(item for item in items if isinstance(item, kind)))


def _plain(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach()


def _put(live: Live, contents: torch.Tensor | None) -> torch.Tensor | None:
    if (target := live.get()) is None or contents is None:
        return None
    with torch.no_grad():
        if target.shape == contents.shape and live.role in ("parameter", "leaf"):
            target.copy_(contents)
        else:
            # What a step hands on may be a view of a batch, which must not be written to.
            target.data = contents.to(target.device)
            torch.autograd.graph.increment_version(target)
    return target

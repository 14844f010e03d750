"""The blocks of memory that a run uses, each with when it was allocated and freed, and their peak."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

import torch

from nbkit.graph.node import Node


class Use(StrEnum):
    WEIGHT = "weights"
    INPUT = "inputs"
    RESULT = "results"
    SAVED = "saved for backward"
    GRADIENT = "gradients"
    STATE = "optimizer state"
    SCRATCH = "the optimizer's scratch"


@dataclass(eq=False)
class Block:
    """One storage, which any number of tensors may view."""

    size: int
    device: torch.device
    use: Use
    # The node that made it or brought it in.
    node: Node
    # On the ledger's own clock, which is 0 for what was there before the run.
    allocated: int
    freed: float = math.inf


@dataclass(frozen=True)
class Peak:
    """The moment at which tensors took the most memory, on the device where that was most."""

    device: torch.device
    # The node that was running; None if nothing was allocated.
    node: Node | None
    blocks: tuple[Block, ...]

    @property
    def bytes(self) -> int:
        return sum(block.size for block in self.blocks)

    @property
    def alive(self) -> dict[str, int]:
        """Bytes by what they are used for, most first."""
        sizes: Counter[str] = Counter()
        for block in self.blocks:
            sizes[block.use.value] += block.size
        return dict(sizes.most_common())


class Ledger:
    """It holds no tensor, so each is freed when it would have been anyway."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._alive: dict[int, tuple[Block, weakref.ref[torch.UntypedStorage]]] = {}
        self._tick = itertools.count(1).__next__

    def find(self, tensor: torch.Tensor) -> Block | None:
        if tensor.layout is not torch.strided:
            return None
        known = self._alive.get(id(tensor.untyped_storage()))
        return known[0] if known else None

    def enter(self, tensor: torch.Tensor, use: Use, node: Node, old: bool = False) -> None:
        """Note a tensor's storage, unless that is known. One that is `old` was there before the run."""
        if tensor.layout is not torch.strided or self.find(tensor) is not None:
            return
        storage = tensor.untyped_storage()
        block, key = (
            Block(storage.nbytes(), tensor.device, use, node, 0 if old else self._tick()),
            id(storage),
        )

        def freed(_: object) -> None:
            block.freed = self._tick()
            del self._alive[key]

        self._blocks.append(block)
        self._alive[key] = block, weakref.ref(storage, freed)

    def close(self) -> None:
        self._alive.clear()

    def peak(self) -> Peak:
        devices = dict.fromkeys(block.device for block in self._blocks) or [torch.device("cpu")]
        return max(map(self._peak_on, devices), key=lambda peak: peak.bytes)

    def _peak_on(self, device: torch.device) -> Peak:
        blocks = [block for block in self._blocks if block.device == device]
        changes: Counter[float] = Counter()
        for block in blocks:
            changes[block.allocated] += block.size
            changes[block.freed] -= block.size
        moments = sorted(changes)
        levels = list(itertools.accumulate(changes[moment] for moment in moments))
        moment = moments[levels.index(max(levels))] if moments else 0
        alive = tuple(block for block in blocks if block.allocated <= moment < block.freed)
        return Peak(
            device, next((block.node for block in alive if block.allocated == moment > 0), None), alive
        )

"""What a recording alone keeps alive is counted here, and let go when the budget is spent, oldest first."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from itertools import islice
from sys import getrefcount

from nbkit.graph.live import Live
from nbkit.graph.node import Value

# Results, an input, or a function that lets go of something else.
Holding = list[Value] | Live | Callable[[], None]

# What a kept tensor costs besides its elements.
_OVERHEAD = 400
# How many results of a loop's later passes are kept.
RECENT = 384
# How many inputs wait for the user to drop them, so that they can be packed.
_IN_USE = 32


class Budget:
    def __init__(self, size: int) -> None:
        self.size = size
        # The results that were kept since the last `settle`: of a first pass, and of later ones.
        self.first: list[Value] = []
        self.later: deque[Value] = deque()
        # Models that the user has dropped, and that are small enough to stay.
        self.reserved = 0
        self._held: deque[tuple[int, Holding]] = deque()
        self._spent = 0
        # How many of the newest holdings have not been packed, and the inputs that could not be yet.
        self._unpacked = 0
        self._in_use: list[Live] = []

    def hold(self, size: int, holding: Holding) -> None:
        self._held.append((size + _OVERHEAD, holding))
        self._spent += size + _OVERHEAD
        self._unpacked += 1
        self.enforce()

    def enforce(self) -> None:
        while self._held and self._spent + self.reserved > self.size:
            size, holding = self._held.popleft()
            self._spent -= size
            if isinstance(holding, list):
                for value in holding:
                    let_go(value)
            elif isinstance(holding, Live):
                holding.release()
            else:
                holding()

    def settle(self, end_of_run: bool = False) -> None:
        """Count the new results. Of a loop's later passes only the last ever count; the rest go early.

        That way their memory is used again while it is warm.
        """
        while len(self.later) > RECENT:
            let_go(self.later.popleft())
        for values in (self.first, self.later) if end_of_run else (self.first,):
            if values:
                # A gradient is as large as its value, and is counted and let go with it.
                size = sum(_size(value) * (1 + value.requires_grad) + _OVERHEAD for value in values)
                self.hold(size, list(values))
                values.clear()

    def forget(self, values: Collection[Value]) -> None:
        """Stop counting these. A result that became a parameter would keep that alive."""
        for held in (self.first, self.later, *(holding for _, holding in self._held)):
            if isinstance(held, (list, deque)):
                staying = [value for value in held if value not in values]
                held.clear()
                held.extend(staying)

    def pack(self) -> None:
        """Turn the small tensors that are kept into plain bytes.

        glibc puts a tensor's small records into the gaps that aligning a large tensor leaves. Kept,
        they stop the large block beside them from being used again: 512 scalars can hold gigabytes.
        """
        newest = [holding for _, holding in islice(reversed(self._held), self._unpacked)]
        self._unpacked = 0
        for values in (self.first, self.later, *(held for held in newest if isinstance(held, list))):
            for value in values:
                value.tracked.pack()
        inputs = [*(held for held in newest if isinstance(held, Live)), *self._in_use]
        self._in_use = [live for live in inputs if not live.pack()][:_IN_USE]


def _size(value: Value) -> int:
    tracked = value.tracked
    return tracked.kept.nbytes if tracked.kept is not None else tracked.packed.size if tracked.packed else 0


def let_go(value: Value) -> None:
    tracked = value.tracked
    # More references than ours and the call's mean that the user still has the tensor.
    if tracked.weak is None and getrefcount(tracked.kept) > 2:
        tracked.keep(None)
    tracked.kept = None
    if value.requires_grad or tracked.packed is not None:
        tracked.packed = tracked.kept_gradient = None

"""What happens to recorded tensors out of the recorder's sight: in mode `off`, in a loader, or in a replay."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from nbkit import compat
from nbkit.graph.live import Tracked, has_no_value
from nbkit.graph.node import Node, Shape, Value
from nbkit.graph.origin import Run, Site
from nbkit.graph.past import change_mark


class Exposed:
    """The values that a loader, a pickler or a replay read, and may hand back as new tensors."""

    def __init__(self) -> None:
        self._order: Order = weakref.WeakKeyDictionary()
        self._count = self._before_this_cell = 0
        # By id, what variables held when the recorder last set to work, with the count when each was first seen.
        self._held: dict[int, int] = {}

    def begin(self, objects: Iterable[object]) -> None:
        self._held = {id(item): self._held.get(id(item), self._count) for item in objects}
        self._before_this_cell = self._count

    def is_new(self, tensor: torch.Tensor) -> bool:
        return id(tensor) not in self._held

    def add(self, value: Value) -> None:
        seen = self._order.get(value.tracked)
        if seen is None or seen.last < self._before_this_cell:
            first = self._count if seen is None else seen.first
            self._order[value.tracked] = _Seen(first, self._count, tuple(value.shape), value.dtype)
            self._count += 1

    def behind(self, tensor: torch.Tensor, value: Value) -> Earlier | tuple[()]:
        count = self._held.get(id(tensor), self._count)
        if not count:
            return ()
        recent = range(self._before_this_cell, count)
        return Earlier(self._order, count, recent, tuple(value.shape), value.dtype)


class _Seen(NamedTuple):
    first: int
    last: int
    shape: Shape
    dtype: torch.dtype | None


Order = weakref.WeakKeyDictionary[Tracked, _Seen]


class Earlier(NamedTuple):
    """The values that one new tensor may have been made from. Every batch of a loop has one, so it is no copy.

    Those are all that its own cell exposed, and of earlier cells' the ones that it looks like a copy or a batch of.
    """

    order: Order
    size: int
    recent: range
    shape: Shape
    dtype: torch.dtype | None

    def __contains__(self, value: object) -> bool:
        seen = self.order.get(value) if isinstance(value, Tracked) else None
        if seen is None or seen.first >= self.size:
            return False
        alike = seen.dtype == self.dtype and self.shape[1:] in (seen.shape[1:], seen.shape)
        return alike or (bool(self.recent) and seen.last >= self.recent.start)


class Updates:
    """Notices that weights changed while nothing was recorded, so that pruning does not reach back across that."""

    def __init__(self) -> None:
        self._versions: weakref.WeakKeyDictionary[Value, int | None] = weakref.WeakKeyDictionary()

    def watch(self, state: Value) -> None:
        self._versions[state] = None

    def leave(self) -> None:
        for value in list(self._versions):
            self._versions[value] = _version(value)

    def enter(self, run: Run) -> Node | None:
        """A node that marks the change, if there was one."""
        seen = list(self._versions.items())
        changed = tuple(
            value for value, old in seen if old is not None and _version(value) not in (old, None)
        )
        return change_mark(changed, Site((), run)) if changed else None


def _version(value: Value) -> int | None:
    tensor = value.tracked.ref()
    return None if tensor is None or has_no_value(tensor) else compat.version(tensor)


def catch_up(values: Iterable[Value], written: set[int]) -> None:
    """Note torch's count of the recorded writes. Any that comes after this was not recorded."""
    for value in values if written else ():
        if value.memory in written and (version := _version(value)) not in (None, value.tracked.version):
            value.tracked.version = version
            value.tracked.keep(None)
    written.clear()

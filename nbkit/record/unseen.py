"""What happens to recorded tensors out of the recorder's sight: in mode `off`, in a loader, or in a replay."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nbkit import compat
from nbkit.graph.live import Tracked, has_no_value
from nbkit.graph.node import Node, Shape, Value
from nbkit.graph.origin import Run, Site
from nbkit.graph.past import change_mark

# How many bytes of a tensor are compared.
_SAMPLE = 1024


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

    def behind(self, tensor: torch.Tensor, value: Value) -> Container[Tracked]:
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


@dataclass(slots=True)
class Earlier:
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
    """Notices what changed while nothing was recorded.

    Pruning must not reach back across a change of weights, and no node makes what a changed result holds.
    """

    def __init__(self) -> None:
        self._state: weakref.WeakSet[Value] = weakref.WeakSet()
        self._looks: list[tuple[weakref.ref[Value], object]] = []

    def watch(self, state: Value) -> None:
        self._state.add(state)

    def leave(self, variables: Iterable[Value]) -> None:
        results = (value for value in variables if value.live is None and value.memory > 0)
        values = sorted({*self._state, *results}, key=lambda value: value.memory)
        self._looks = [(weakref.ref(value), look) for value in values if (look := _look(value))]

    def enter(self, run: Run, written: set[int]) -> Node | None:
        """A node that marks a change of state, if there was one."""
        looks, self._looks = self._looks, []
        changed = [value for ref, old in looks if (value := ref()) and _look(value) not in (old, None)]
        for value in changed:
            if value.live is None:
                # No tensor has this version, so its next use makes it an input.
                value.tracked.version = -1
                written.discard(value.memory)
        state = tuple(value for value in changed if value.live is not None)
        return change_mark(state, Site((), run)) if state else None


def _look(value: Value) -> tuple[int | None, bytes] | None:
    """Torch does not count a write through `.data` or numpy, so some of the contents go with its count."""
    tensor = value.live.get() if value.live and value.live.slot else value.tracked.ref()
    if not isinstance(tensor, torch.Tensor) or has_no_value(tensor):
        return None
    with compat.without_overrides():
        plain = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and compat.is_dense(tensor)
        )
        if not plain or compat.is_transformed(tensor) or not (storage := tensor.untyped_storage()).data_ptr():
            return compat.version(tensor), b""
        return compat.version(tensor), ctypes.string_at(storage.data_ptr(), min(storage.nbytes(), _SAMPLE))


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

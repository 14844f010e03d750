"""What happens to recorded tensors out of the recorder's sight: in mode `off`, in a loader, or in a replay."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import NamedTuple

from nbkit import compat
from nbkit.graph.live import Tracked, has_no_value
from nbkit.graph.node import Node, Value
from nbkit.graph.origin import Run, Site
from nbkit.graph.past import change_mark


class Exposed:
    """The values that a loader, a pickler or a replay read, and may hand back as new tensors."""

    def __init__(self) -> None:
        self._order: weakref.WeakKeyDictionary[Tracked, int] = weakref.WeakKeyDictionary()
        self._so_far: Earlier | tuple[()] = ()

    def add(self, value: Value) -> None:
        if value.tracked not in self._order:
            self._order[value.tracked] = count = self._so_far.size if self._so_far else 0
            self._so_far = Earlier(self._order, count + 1)

    def so_far(self) -> Earlier | tuple[()]:
        return self._so_far


class Earlier(NamedTuple):
    """The first `size` of them. Every batch of a loop has one, so it is no copy."""

    order: weakref.WeakKeyDictionary[Tracked, int]
    size: int

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Tracked) and self.order.get(value, self.size) < self.size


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

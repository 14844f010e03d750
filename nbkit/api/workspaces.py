"""Named recordings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from nbkit.api.incidents import Incidents
from nbkit.observe.trace import Stopped
from nbkit.record import modes, naming
from nbkit.record.recording import Recording

LIMIT = 65_000
BUDGET = 64 << 20

# By the id of its recording.
_spaces: WeakValueDictionary[int, Workspace] = WeakValueDictionary()


class Workspace:
    """A recording. `with` switches to it and back.

    >>> import torch, nbkit
    >>> with nbkit.workspace("scratch") as scratch, nbkit.mode("immediate"):
    ...     y = torch.ones(2) * 2
    >>> scratch.names()
    ['y']
    >>> scratch.reset()
    """

    def __init__(self, name: str, incidents: Incidents | None = None) -> None:
        self.name = name
        self._incidents = incidents or Incidents()
        self._recording = Recording(LIMIT, BUDGET, self._incidents)
        self._exits: list[contextlib.ExitStack] = []
        _spaces[id(self._recording)] = self

    @property
    def limit(self) -> int:
        """How many nodes are kept. Past it, the oldest are forgotten."""
        return self._recording.limit

    @limit.setter
    def limit(self, nodes: int) -> None:
        self._recording.limit = _at_least("limit", nodes, 1)

    @property
    def budget(self) -> int:
        """How many bytes the recording alone may keep alive. Past it, the oldest are let go."""
        return self._recording.budget.size

    @budget.setter
    def budget(self, size: int) -> None:
        self._recording.budget.size = _at_least("budget", size, 0)
        self._recording.budget.enforce()

    def names(self) -> list[str]:
        """The variables that hold recorded values."""
        with modes.paused():
            if self is current():
                read_variables()
            return list(self._recording.named())

    def reset(self) -> None:
        """Forget everything that was recorded."""
        in_use = self is current()
        del _spaces[id(self._recording)]
        self._incidents = Incidents()
        self._recording = Recording(self.limit, self.budget, self._incidents)
        _spaces[id(self._recording)] = self
        if in_use:
            modes.record_into(self._recording)

    def __enter__(self) -> Workspace:
        self._exits.append(undo := contextlib.ExitStack())
        if modes.current().is_elsewhere():
            undo.enter_context(modes.apart(self._recording))
        else:
            undo.callback(switch, current())
            switch(self)
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.pop().close()

    def __repr__(self) -> str:
        return f"<Workspace {self.name!r}: {len(self._recording.nodes)} nodes>"


def _at_least(name: str, number: Any, least: int) -> int:
    if isinstance(number, bool) or not isinstance(number, int) or number < least:
        raise ValueError(f"A workspace's {name} is a whole number, at least {least}; got {number!r}.")
    return number


named = {"default": Workspace("default")}
_current = [named["default"]]


def current() -> Workspace:
    if modes.is_apart():
        return _spaces.get(id(modes.current().recording), _current[0])
    return _current[0]


def all_recordings() -> list[Recording]:
    return [space._recording for space in _spaces.values()]


def recording_of(space: Workspace | None = None) -> Recording:
    return (space or current())._recording


def switch(space: Workspace) -> None:
    if not modes.is_apart():
        _current[0] = space
    modes.record_into(space._recording)


def workspace(name: str | None = None) -> Workspace:
    """The current recording, or the one with this name, which is made if it is new."""
    if name is None:
        return current()
    if not isinstance(name, str) or not name:
        raise TypeError(f"A workspace's name is a string that is not empty; got {name!r}.")
    if name not in named:
        named[name] = Workspace(name)
    return named[name]


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """For what nbkit does on request: it is not recorded, and a node that fails in it gets its report."""
    __tracebackhide__ = True
    with modes.paused():
        try:
            yield
        except Stopped as stop:
            raise current()._incidents.error_for(stop.failure) from stop.__cause__


def read_variables() -> None:
    recording_of().tracker.read_variables(naming.namespaces())


switch(current())

"""Patches for what a torch function mode cannot see. They exist only while a recorder is at work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from nbkit import compat
from nbkit.record.recorder import active

_ABSENT = object()


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: object
    replacement: object

    def lift(self) -> bool:
        """Put the original back, unless another library's patch lies on top. Says whether ours is gone."""
        found = vars(self.owner).get(self.name, _ABSENT)
        if found is not self.replacement:
            return found is self.original
        if self.original is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)
        return True

    def lift_or_wait(self) -> None:
        if not self.lift():
            _covered.append(self)


# The patches that another library has covered. It hands them back when it removes its own.
_covered: list[_Patch] = []


def lift_uncovered() -> None:
    _covered[:] = [patch for patch in reversed(_covered) if not patch.lift()][::-1]


class Patches:
    """Each change is noted before it is made, and forgotten only once it is undone.

    So wherever an interrupt falls, calling `close` again leaves torch as it was.
    """

    def __init__(self) -> None:
        self.closed = False
        self._undo: list[Callable[[], object]] = []
        self._made: list[_Patch] = []

    def set(self, owner: Any, name: str, replacement: object) -> None:
        patch = _Patch(owner, name, vars(owner).get(name, _ABSENT), replacement)
        self.callback(patch.lift_or_wait)
        self._made.append(patch)
        setattr(owner, name, replacement)

    def without(self, call: Callable[[], Any]) -> Any:
        """Make a call with the patches lifted."""
        __tracebackhide__ = True
        try:
            for patch in reversed(self._made):
                patch.lift()
            return call()
        finally:
            for owner, name, original, replacement in () if self.closed else self._made:
                if vars(owner).get(name, _ABSENT) is original:
                    setattr(owner, name, replacement)

    def callback(self, undo: Callable[[], object]) -> None:
        """`undo` may be called twice, or before the change that it undoes."""
        self._undo.append(undo)

    def close(self) -> None:
        self.closed = True
        while self._undo:
            self._undo[-1]()
            self._undo.pop()

    def wrap(self, owner: Any, name: str, handler: Callable[..., Any], static: bool = False) -> None:
        """Send calls to `handler(recorder, site, original, *args, **kwargs)`."""
        if not hasattr(owner, name):
            # A newer torch has renamed it, which `record/selfcheck.py` notices.
            return
        wrapper = routed(getattr(owner, name), handler)
        self.set(owner, name, staticmethod(wrapper) if static else wrapper)


def routed(original: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    # `from torch import manual_seed` can keep a wrapper for good, so it must work with no recorder.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = active()
        if recorder is None or (site := recorder.site()).hidden:
            return original(*args, **kwargs)
        modes = compat.active_modes()
        try:
            return handler(recorder, site, original, *args, **kwargs)
        except KeyboardInterrupt:
            # It may have come while the handler was setting the recorder aside, or putting it back.
            for _ in range(compat.mode_count()):
                compat.pop_mode()
            for mode in modes:
                compat.push_mode(mode)
            raise

    return wrapper

"""Patches for what a torch function mode cannot see. They exist only while a recorder is at work."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from nbkit.record.recorder import active

_ABSENT = object()


class Patches(contextlib.ExitStack):
    def set(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, replacement)
        if original is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    def wrap(self, owner: Any, name: str, handler: Callable[..., Any], static: bool = False) -> None:
        """Send calls to `handler(recorder, place, original, *args, **kwargs)`."""
        wrapper = routed(getattr(owner, name), handler)
        self.set(owner, name, staticmethod(wrapper) if static else wrapper)


def routed(original: Any, handler: Callable[..., Any]) -> Callable[..., Any]:
    # `from torch import manual_seed` can keep a wrapper for good, so it must work with no recorder.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = active()
        if recorder is None or (place := recorder.place()).hidden:
            return original(*args, **kwargs)
        return handler(recorder, place, original, *args, **kwargs)

    return wrapper

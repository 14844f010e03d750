"""The one set of patches that all threads share. It is in place while any of them records."""

from __future__ import annotations

import gc
import threading

from nbkit.record.patches import modules, optimizers, tensors, warned
from nbkit.record.patches.patching import Patches, lift_uncovered

_YOUNG_OBJECTS = 10_000

_lock = threading.RLock()
_users: set[object] = set()
_patches: list[Patches] = []


def acquire(user: object) -> None:
    """Have the patches in place. If this is interrupted, call `release`."""
    with _lock:
        if not _users:
            release(user)
        _users.add(user)
        if not _patches:
            _patches.append(patches := Patches())
            for part in (tensors, modules, optimizers, warned):
                part.install(patches)
            _collect_less_often(patches)


def release(user: object) -> None:
    with _lock:
        _users.discard(user)
        if not _users:
            for patches in _patches:
                patches.close()
            _patches.clear()
            lift_uncovered()


def _collect_less_often(patches: Patches) -> None:
    """Nodes form no cycles, yet making them would start the garbage collector every 200 ops."""

    def undo() -> None:
        # A threshold that the user has set since is theirs to keep.
        if gc.get_threshold()[0] == _YOUNG_OBJECTS:
            gc.set_threshold(young)

    young = gc.get_threshold()[0]
    if 0 < young < _YOUNG_OBJECTS:
        patches.callback(undo)
        gc.set_threshold(_YOUNG_OBJECTS)

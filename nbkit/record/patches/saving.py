"""`torch.save` and `np.save` empty their file before they look at a tensor. A refusal must come first."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from nbkit import compat
from nbkit.graph.structure import replace
from nbkit.record.deferred.tensors import Deferred, make_real
from nbkit.record.patches.patching import Patches
from nbkit.record.recorder import Recorder, active
from nbkit.source.stack import CodeSite


def install(patches: Patches) -> None:
    # Inside `torch.save`, which also serves `from torch import save`.
    if check := getattr(torch.serialization, compat.BEFORE_SAVING, None):
        patches.set(torch.serialization, compat.BEFORE_SAVING, partial(_before_saving, check))
    for name in ("save", "savez", "savez_compressed", "savetxt"):
        patches.wrap(np, name, _save_arrays)


class _Finder(pickle.Pickler):
    """Finds the tensors that pickling would meet, and writes none of them."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.found: list[torch.Tensor] = []

    def persistent_id(self, item: object) -> int | None:
        if isinstance(item, Deferred):
            self.found.append(item)
        return 0 if isinstance(item, (torch.Tensor, np.ndarray)) else None


def _before_saving(check: Callable[[object], None], file: object) -> None:
    __tracebackhide__ = True
    check(file)
    if (recorder := active()) is not None and recorder.recording.unapplied.any_tensors:
        finder = _Finder()
        # What cannot be pickled is for `torch.save` to report.
        with compat.set_aside(recorder), contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
            finder.dump(sys._getframe(1).f_locals.get("obj"))
        make_real(finder.found)


def _save_arrays(recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    if recorder.recording.unapplied.any_tensors:
        args, kwargs = replace((args, kwargs), torch.Tensor, np.asanyarray)
    original(*args, **kwargs)

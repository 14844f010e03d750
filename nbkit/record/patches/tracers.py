"""Torch's own tracers and compilers read torch's source and run a model on stand-ins, so they get plain torch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.structure import leaves
from nbkit.record.deferred.tensors import make_real
from nbkit.record.patches.patching import Patches
from nbkit.record.recorder import Recorder
from nbkit.source.stack import CodeSite

# The patch, `plainly` and `without`. TorchScript counts frames to find the variables that a class uses.
_OWN_FRAMES = 3


def install(patches: Patches) -> None:
    def plainly(recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with compat.set_aside(recorder):
            modules = leaves((args, kwargs), torch.nn.Module)
            make_real([args, kwargs, [[*module.parameters(), *module.buffers()] for module in modules]])
            return patches.without(partial(original, *args, **compat.called_through(_OWN_FRAMES, kwargs)))

    for owner, name in compat.tracer_entries():
        patches.wrap(owner, name, plainly)

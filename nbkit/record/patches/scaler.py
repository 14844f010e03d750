"""A `GradScaler` makes its scale on first use. That is state, which a replay must carry on and not reset."""

from __future__ import annotations

from typing import Any

import torch

from nbkit import compat
from nbkit.graph.structure import leaves
from nbkit.record.patches.patching import Patches
from nbkit.record.recorder import Recorder
from nbkit.record.tracker import rename
from nbkit.source.stack import CodeSite


def install(patches: Patches) -> None:
    patches.wrap(torch.amp.GradScaler, "scale", _scale)


def _scale(
    recorder: Recorder, site: CodeSite, original: Any, scaler: torch.amp.GradScaler, outputs: Any
) -> Any:
    __tracebackhide__ = True
    if scaler.is_enabled() and (tensors := leaves(outputs, torch.Tensor)):
        state = compat.scaler_state(scaler, tensors[0])
        with compat.set_aside(recorder):
            for name, tensor in state.items():
                if (value := recorder.tracker.known(tensor)) is None:
                    recorder.tracker.add_input(tensor, site, "buffer", name)
                elif value.live is None:
                    rename(recorder.tracker.promote(tensor, value), name)
    return original(scaler, outputs)

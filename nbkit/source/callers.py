"""A stretch of call stack, and what its code says about the call at its end. Worked out once for each."""

from __future__ import annotations

from functools import cached_property
from types import FrameType
from typing import Any

from nbkit.source import syntax
from nbkit.source.files import Spot, is_ours, spot_of

# Tensors are handled here too, but that is no part of the user's computation.
_HIDDEN = (
    "importlib.",
    "_frozen_importlib",
    "torch.utils.data.dataloader",
    "torch.utils.data.sampler",
    "torch.utils.data._utils.worker",
    "torch.serialization",
    "torch.nn.modules.lazy",
    "torch._tensor_str",
    "safetensors",
    "matplotlib",
    "nbkit.data",
    "IPython.core.formatters",
)
# (package, function or None for any) -> the tag of everything that runs inside it.
_TAGS = {
    ("torch.nn.modules.module", "state_dict"): "state_dict",
    ("torch.optim", "step"): "step",
    ("torch.utils.checkpoint", "checkpoint"): "checkpoint",
    ("torch._functorch.functional_call", None): "functional_call",
    ("torch.nn.utils.stateless", None): "functional_call",
    ("torch.utils.data.dataloader", None): "loader",
    ("torch.distributions", None): "distributions",
}
# Python wrappers that an op passes through on its way to the recorder.
_DISPATCH = (
    "torch.overrides",
    "torch._tensor",
    "torch.nn.functional",
    "torch.functional",
    "torch._jit_internal",
)
_CLOSURES = "nbkit.record.patches.closure_steps"
_CACHED = 50_000


class Stretch:
    def __init__(self, spots: tuple[Spot, ...]) -> None:
        # All of them, since holding a code object keeps its id from being reused.
        self._every_spot = spots
        self.tags = frozenset(tag for spot in spots for tag in _tags(spot))
        if any(spot.package == _CLOSURES for spot in spots):
            # These ops are the closure's, and none of the optimizer's own.
            self.tags -= {"step"}
        shown = [spot for spot in spots if not is_ours(spot.source.file)]
        while shown and shown[-1].package in _DISPATCH:
            shown.pop()
        self.spots = tuple(shown)
        # The code that made the call.
        self.caller = shown[-1] if shown else None
        self.by_user = self.caller is not None and not self.caller.source.library
        # The variable that takes the result, and whether it is a cell's or the outermost function's.
        self.target, self.in_cell, self.in_first = None, False, False
        for spot in reversed(shown):
            if spot.source.library:
                break
            if (found := syntax.target(spot)) != syntax.RETURNED:
                self.target, self.in_cell, self.in_first = (
                    found,
                    spot.function == "<module>",
                    spot is spots[0],
                )
                break

    @property
    def from_trace(self) -> bool:
        """Whether it starts at the function that `nbkit.trace` was given."""
        return bool(self._every_spot) and self._every_spot[0].package == "nbkit.api.tracing"

    @cached_property
    def dims(self) -> tuple[int, ...] | None:
        return syntax.dims_used(self.caller) if self.caller else None

    @cached_property
    def clears_gradient(self) -> str | None:
        return syntax.clears_gradient(self.caller) if self.caller else None

    @cached_property
    def branches_on_training(self) -> bool:
        """For a read of `training`. Torch's own layers use it only in ways that `for_eval` knows."""
        if self.caller is None or self.caller.package.startswith("torch.nn.modules"):
            return False
        return not (syntax.is_shown(self.caller) or syntax.switches_dropout(self.caller))


_by_offsets: dict[tuple[int, ...], Stretch] = {}
_by_spots: dict[tuple[Spot, ...], Stretch] = {}


def stretch_between(frame: Any, end: FrameType | None, offsets: tuple[int, ...]) -> Stretch:
    if offsets not in _by_offsets:
        if len(_by_offsets) > _CACHED:
            _by_offsets.clear()
            _by_spots.clear()
        walked = []
        while frame is not end:
            walked.append(spot_of(frame))
            frame = frame.f_back
        spots = tuple(reversed(walked))
        _by_offsets[offsets] = _by_spots[spots] = _by_spots.get(spots) or Stretch(spots)
    return _by_offsets[offsets]


def _tags(spot: Spot) -> list[str]:
    package, function = spot.package, spot.function
    tags = [
        tag for (start, name), tag in _TAGS.items() if package.startswith(start) and name in (None, function)
    ]
    return [*tags, "hidden"] if _hides(spot) else tags


def _hides(spot: Spot) -> bool:
    package, function = spot.package, spot.code.co_qualname
    if package.startswith("torch.optim") and not package.endswith("swa_utils"):
        return function.endswith(("__init__", "add_param_group", "state_dict"))
    if package == "torch.utils.data.dataset":
        return not function.endswith("__getitem__")
    if package == "torch._utils":
        return function.startswith("_rebuild")
    if package == "torch.nn.parameter":
        return function.startswith("Uninitialized")
    return package.startswith(_HIDDEN) or (spot.source.library and function.endswith("from_pretrained"))

"""The tail of a call stack, below its last module call, and what its code says. Worked out once for each."""

from __future__ import annotations

from functools import cached_property
from types import FrameType
from typing import Any

from nbkit.source import syntax
from nbkit.source.files import CodeFrame, code_frame_of, is_ours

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


class Tail:
    def __init__(self, code_frames: tuple[CodeFrame, ...]) -> None:
        # All of them, since holding a code object keeps its id from being reused.
        self._every_frame = code_frames
        self.tags = frozenset(tag for frame in code_frames for tag in _tags(frame))
        if any(frame.package == _CLOSURES for frame in code_frames):
            # These ops are the closure's, and none of the optimizer's own.
            self.tags -= {"step"}
        shown = [frame for frame in code_frames if not is_ours(frame.source.file)]
        while shown and shown[-1].package in _DISPATCH:
            shown.pop()
        self.code_frames = tuple(shown)
        # The code that made the call.
        self.caller = shown[-1] if shown else None
        self.by_user = self.caller is not None and not self.caller.source.library
        # The variable that takes the result, and whether it is a cell's or the outermost function's.
        self.target, self.in_cell, self.in_first = None, False, False
        for frame in reversed(shown):
            if frame.source.library:
                break
            if (found := syntax.target(frame)) != syntax.RETURNED:
                self.target, self.in_cell, self.in_first = (
                    found,
                    frame.function == "<module>",
                    frame is code_frames[0],
                )
                break

    @property
    def from_trace(self) -> bool:
        """Whether it starts at the function that `nbkit.trace` was given."""
        return bool(self._every_frame) and self._every_frame[0].package == "nbkit.api.tracing"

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


_by_offsets: dict[tuple[int, ...], Tail] = {}
_by_frames: dict[tuple[CodeFrame, ...], Tail] = {}


def tail_between(frame: Any, end: FrameType | None, offsets: tuple[int, ...]) -> Tail:
    if offsets not in _by_offsets:
        if len(_by_offsets) > _CACHED:
            _by_offsets.clear()
            _by_frames.clear()
        walked = []
        while frame is not end:
            walked.append(code_frame_of(frame))
            frame = frame.f_back
        code_frames = tuple(reversed(walked))
        _by_offsets[offsets] = _by_frames[code_frames] = _by_frames.get(code_frames) or Tail(code_frames)
    return _by_offsets[offsets]


def _tags(frame: CodeFrame) -> list[str]:
    package, function = frame.package, frame.function
    tags = [
        tag for (start, name), tag in _TAGS.items() if package.startswith(start) and name in (None, function)
    ]
    return [*tags, "hidden"] if _hides(frame) else tags


def _hides(frame: CodeFrame) -> bool:
    package, function = frame.package, frame.code.co_qualname
    if package.startswith("torch.optim") and not package.endswith("swa_utils"):
        return function.endswith(("__init__", "add_param_group", "state_dict"))
    if package == "torch.utils.data.dataset":
        return not function.endswith("__getitem__")
    if package == "torch._utils":
        return function.startswith("_rebuild")
    if package == "torch.nn.parameter":
        return function.startswith("Uninitialized")
    return package.startswith(_HIDDEN) or (frame.source.library and function.endswith("from_pretrained"))

"""Giving a warning the place that it has in plain torch.

Torch blames a warning on whoever called the op, and while recording that is nbkit. Python would
then show one line of ours, and take each later warning with that text for a repeat.
"""

from __future__ import annotations

import sys
import warnings
from types import FrameType

from nbkit.record.patches.patching import Patches
from nbkit.source.files import is_ours

# Python calls this for each warning that its filters let through, also within `catch_warnings`.
_SHOW = "_showwarnmsg"
_REGISTRY = "__warningregistry__"


def install(patches: Patches) -> None:
    original = getattr(warnings, _SHOW)

    def show(warning: warnings.WarningMessage) -> None:
        blamed = _frame_at(warning.filename, warning.lineno)
        if blamed is None or (caller := _caller(blamed)) is None or caller is blamed:
            original(warning)
            return
        blamed.f_globals.pop(_REGISTRY, None)
        warnings.warn_explicit(
            warning.message,
            warning.category,
            caller.f_code.co_filename,
            caller.f_lineno,
            caller.f_globals.get("__name__", "<string>"),
            caller.f_globals.setdefault(_REGISTRY, {}),
            source=warning.source,
        )

    patches.set(warnings, _SHOW, show)


def _frame_at(filename: str, line: int) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != (filename, line):
        frame = frame.f_back
    return frame


def _is_detour(frame: FrameType) -> bool:
    return is_ours(frame.f_code.co_filename) or frame.f_globals.get("__name__") == "torch.overrides"


def _caller(blamed: FrameType) -> FrameType | None:
    """The first frame, from `blamed` up, that is not part of the way through nbkit."""
    inside: set[object] = set()
    detoured = False
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame is not blamed:
        inside.add(frame.f_code)
        detoured = _is_detour(frame) and frame.f_globals is not globals()
        frame = frame.f_back
    if not detoured and not _is_detour(blamed):
        return blamed
    # A function such as `F.softmax` is on the stack twice: it hands itself to the recorder, which calls it.
    while frame is not None and (_is_detour(frame) or _is_torchs_first_call(frame, inside)):
        frame = frame.f_back
    return frame


def _is_torchs_first_call(frame: FrameType, inside: set[object]) -> bool:
    return frame.f_code in inside and str(frame.f_globals.get("__name__")).startswith("torch.")

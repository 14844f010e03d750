"""Every private IPython name that nbkit uses, and what differs between IPython 7.34 and 9."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any


def cell_runner(shell: Any) -> CodeType:
    """The function that executes a cell's statements."""
    return type(shell).run_code.__code__


def inside_a_cell(shell: Any) -> bool:
    """Whether a cell is running this: a magic such as `%%capture` runs its body as a cell of its own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not cell_runner(shell):
        frame = frame.f_back
    return frame is not None


def cell_number(shell: Any, filename: str) -> int | None:
    """The last execution of the source that was compiled under this file name."""
    known = getattr(shell.compile, "_filename_map", {})
    return known.get(filename)


def timed_source(frame: FrameType) -> str | None:
    """The code that `%time` or `%%time` is running, which is in no file."""
    caller = frame.f_back
    while caller is not None:
        if caller.f_code.co_name == "time" and "expr" in caller.f_code.co_varnames:
            return caller.f_locals.get("expr")
        caller = caller.f_back
    return None

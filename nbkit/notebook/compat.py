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


def running_cell(shell: Any) -> Any:
    """What `pre_run_cell` was told about the cell that is running this; None outside a cell."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "run_cell_async" and frame.f_locals.get("self") is shell:
            found = frame.f_locals.get("info", found)
        frame = frame.f_back
    return found


def cell_id(shell: Any, info: Any) -> str | None:
    """The front end's name for a cell, which stays the same when the cell is edited."""
    return getattr(info, "cell_id", None) or _metadata(shell).get("colab", {}).get("cell_id")


def deleted_cells(shell: Any) -> list[str]:
    """The ids of the cells that were deleted since the front end last ran one."""
    return _metadata(shell).get("deletedCells") or []


def _metadata(shell: Any) -> dict[str, Any]:
    """Of the request that is being served. A terminal has none."""
    return (getattr(shell, "parent_header", None) or {}).get("metadata") or {}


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

"""An exception's traceback as frames, so that a report can show every line of the user's that is in it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from types import TracebackType

from nbkit.graph.origin import Frame
from nbkit.source.files import CodeFrame, code_frame_of, is_ours


def entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def frame_of(entry: TracebackType) -> Frame:
    # The frame itself has gone on since, through a `finally` say.
    positions = entry.tb_frame.f_code.co_positions()
    position = next(islice(positions, max(entry.tb_lasti, 0) // 2, None))
    return CodeFrame(entry.tb_frame, code_frame_of(entry.tb_frame).source, position).frozen


def frames_of(error: BaseException) -> list[Frame]:
    """Outermost first, from the user's first line on, and without nbkit's own."""
    frames = [frame_of(entry) for entry in entries(error) if not is_ours(entry.tb_frame.f_code.co_filename)]
    start = next((at for at, frame in enumerate(frames) if is_users(frame)), len(frames))
    return frames[start:]


def is_users(frame: Frame) -> bool:
    """A magic's line is rewritten before it runs, and code that was generated has no text."""
    return not frame.library and bool(frame.text) and not frame.text.lstrip().startswith("get_ipython().")


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, and the earlier ones that Python prints with it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def left_out(text: str, error: BaseException) -> list[str]:
    """What a plain traceback would show of the user's code, and a report's `text` does not."""
    lines = []
    for link in chain(error):
        missing = [f for f in dict.fromkeys(frames_of(link)) if is_users(f) and f.text.strip() not in text]
        if missing and link is error:
            lines += ["", "The traceback also goes through"]
        elif missing:
            said = str(link).strip().partition("\n")[0]
            lines += ["", f"It followed on {type(link).__name__}: {said}"]
        width = max((len(str(frame)) for frame in missing), default=0)
        lines += [f"  {frame!s:{width}}  {frame.text.strip()}" for frame in missing]
    return lines

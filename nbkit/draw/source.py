"""A node's call stack as HTML, with the expression marked in each line."""

from __future__ import annotations

from html import escape

from nbkit.graph.node import Node
from nbkit.graph.origin import Frame

_MOST_FRAMES = 8
_WIDEST = 400


def stack_html(node: Node) -> str:
    """The user's own frames, and the library line that made the call if there is one."""
    frames = [frame for frame in node.stack if not frame.library or frame is node.stack[-1]]
    hidden = len(frames) - _MOST_FRAMES
    if hidden <= 0:
        return "".join(map(frame_html, frames))
    gap = f'<div class="nbkit-where">… {hidden} more frames</div>'
    return frame_html(frames[0]) + gap + "".join(map(frame_html, frames[hidden + 1 :]))


def frame_html(frame: Frame) -> str:
    line = frame.text.rstrip()[:_WIDEST]
    start, stop = frame.columns or (0, 0)
    before, marked, after = map(escape, (line[:start], line[start:stop], line[stop:]))
    code = f"{before.lstrip()}<mark>{marked}</mark>{after}" if marked else escape(line.strip())
    return f'<div class="nbkit-where">{escape(str(frame))}</div><pre>{code}</pre>'

"""A report: plain text everywhere, and rich in a notebook."""

from __future__ import annotations

import html
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nbkit.explain import tracebacks
from nbkit.explain.explanation import LINES, Explanation, render
from nbkit.explain.history import History
from nbkit.explain.sketch import Sketch, sketch
from nbkit.graph.node import Node
from nbkit.graph.program import Program
from nbkit.observe.trace import Trace, now

# The package's files, and the code that it generates for a replay.
_OURS = (f"{Path(__file__).parent.parent}{os.sep}", "<nbkit ")


class Report:
    """What `why` returns. It holds text and shapes, and keeps no tensor alive.

    >>> report = Report("Nothing is wrong.")
    >>> report, report.node
    (Nothing is wrong., None)
    """

    __module__ = "nbkit"

    def __init__(
        self,
        text: str,
        node: Node | None = None,
        full: str | None = None,
        drawn: Sketch | None = None,
        html: Callable[[], str] | None = None,
    ) -> None:
        """`html` gives what a notebook shows in place of the text."""
        self._text, self._full, self._sketch, self._body = text, full or text, drawn, html
        # The real node holds its operands, so it is only borrowed from its recording or graph.
        self._node = weakref.ref(node) if node else None

    @property
    def node(self) -> Node | None:
        """The blamed node, or None if nothing is wrong."""
        if self._node is None:
            return None
        return self._node() or (self._sketch.node if self._sketch else None)

    @property
    def full(self) -> Report:
        """The same report with library frames unfolded and nothing left out."""
        return Report(self._full, self.node, None, self._sketch)

    def noting(self, above: str = "", below: str = "") -> Report:
        """The same report with a line above it or below."""
        room = LINES - bool(above) - bool(below)
        text, full = ([above, *lines, below] for lines in (self._text.splitlines()[:room], [self._full]))
        return Report("\n".join(text).strip(), self.node, "\n".join(full).strip(), self._sketch)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the full analysis with a listing of the graph: as a page if `path` ends in .html."""
        parts = [self._text]
        if self._full != self._text:
            parts.append(f"In full\n=======\n{self._full}")
        if self._sketch is not None:
            key = (
                "-> is the node in question. #0, #1, ... mark the nodes recorded by those lines of its stack."
            )
            parts.append(f"The graph\n=========\n{key}\n\n{self._sketch.listing()}")
        text = "\n\n".join(parts) + "\n"
        if Path(path).suffix.lower() in (".html", ".htm"):
            body = self._body() if self._body else self._html(text)
            text = f'<!doctype html><meta charset="utf-8"><title>nbkit report</title>{body}'
        Path(path).write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        # A report travels with its exception, which may be sent to another process.
        return Report, (self._text, None, self._full)

    def _repr_html_(self) -> str:
        return self._body() if self._body else self._html(self._text)

    def _html(self, text: str) -> str:
        return boxed(text, self.node is not None, self._picture())

    def _picture(self) -> str:
        if self._sketch is None:
            return ""
        try:
            from nbkit import draw

            drawn = self._sketch
            return draw.neighbourhood(
                drawn.program, drawn.trace, drawn.node, drawn.marks, drawn.shapes or None
            )
        except Exception as error:
            warnings.warn(f"nbkit could not draw the report's picture: {error!r}", stacklevel=1)
            return ""


def boxed(text: str, blames: bool, picture: str = "") -> str:
    """A report's text as HTML: its first line in bold, beside a bar that is red if something is wrong."""
    headline, _, rest = text.partition("\n")
    return (
        f'<div style="border-left:3px solid {"#d33" if blames else "#999"};padding-left:10px">'
        f'<pre style="white-space:pre-wrap;margin:0"><b>{html.escape(headline)}</b></pre>'
        f'<pre style="white-space:pre;overflow-x:auto">{html.escape(rest and chr(10) + rest)}</pre>'
        f"{picture}</div>"
    )


@dataclass
class Incident:
    """A replay that failed, with its report, or that made NaNs, with what was seen of them."""

    program: Program
    trace: Trace
    report: Report | None = None
    time: int = field(default_factory=now)


@dataclass
class Failed:
    """Something that raised while it was being recorded."""

    report: Report
    # Whether it is known to have ended a cell, and the key of that cell.
    escaped: bool = False
    cell: Hashable | None = None
    time: int = field(default_factory=now)


def report_of(
    explanation: Explanation, history: History, blames: bool = True, stopped: bool = False
) -> Report:
    drawn = sketch(history, explanation, stopped)
    return Report(
        render(explanation), explanation.node if blames else None, render(explanation, full=True), drawn
    )


class NodeError(Exception):
    """A node failed in a replay. Torch's own exception is `__cause__`."""

    __module__ = "nbkit"

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report
        self.node = report.node

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeError, (self.report,)

    def _render_traceback_(self) -> list[str]:
        return in_place_of_traceback(str(self.report))


def attach(error: Exception, report: Report) -> None:
    """Show the report with the error: as a note in a script, in place of the traceback in IPython."""
    text = str(report)
    error.add_note(f"\n{text}")
    error.nbkit_report = report  # type: ignore[attr-defined]
    error._render_traceback_ = partial(in_place_of_traceback, text)  # type: ignore[attr-defined]


def in_place_of_traceback(text: str) -> list[str]:
    """The lines that IPython shows for an error. Also lets `%debug` open where it would without nbkit."""
    error = getattr(sys, "last_value", None)
    is_shown = any(text == str(getattr(error, name, "")) for name in ("nbkit_report", "report"))
    more = tracebacks.left_out(text, error) if error is not None and is_shown else []
    entry, last_outside = getattr(sys, "last_traceback", None), None
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_OURS):
            last_outside = entry
        entry = entry.tb_next
    if last_outside is not None:
        last_outside.tb_next = None
    # One piece, because IPython joins several with no line break under `%xmode Plain`.
    return ["\n".join([text, *more])]

"""What a report has to say, and how that is fitted on one screen."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbkit.explain.history import History, has_named_layer, is_from_outside, title
from nbkit.graph.node import Node, Value, type_text
from nbkit.graph.origin import Frame, Site

LINES = 30
QUOTES = 6
_FRAMES = 6
_OPERANDS = 5
WIDTH = 100


@dataclass(frozen=True)
class Clue:
    """An earlier line that had a part in it."""

    site: Site
    note: str
    # It only says "made here", which the table of operands may have said already.
    obvious: bool = False


class Cause(NamedTuple):
    """What lies behind a symptom: the lines, and what to do."""

    clues: Sequence[Clue]
    advice: str


@dataclass(frozen=True)
class Row:
    """One operand. With no `site`, the remark says all that is known of its origin."""

    name: str
    type: str
    site: Site | None
    remark: str = ""


@dataclass
class Explanation:
    headline: str
    node: Node | None = None
    rows: Sequence[Row] = ()
    # The most telling first: the last ones are dropped when space runs out.
    clues: Sequence[Clue] = ()
    # Paragraphs: what else is known, then what to do.
    closing: Sequence[str] = ()
    said: str = ""
    speaker: str = "torch said"
    # For the picture: a label for the node, and the shapes that differ from the recorded ones.
    mark: str = ""
    shapes: dict[Value, str] = field(default_factory=dict)

    def as_one_more(self) -> str:
        """One line, for below another finding."""
        problem = self.headline.partition(": ")[2] or self.headline
        return f"Also, at {self.node.source}: {problem}." if self.node else f"Also: {problem}."


def mistake(problem: str, node: Node, mark: str, clues: Sequence[Clue], *closing: str) -> Explanation:
    return Explanation(f"Likely mistake: {problem}", node, clues=clues, closing=closing, mark=mark)


def mistake_in(node: Node, problem: str, mark: str, clues: Sequence[Clue], *closing: str) -> Explanation:
    """The same, where one op is at fault."""
    return Explanation(
        f"Likely mistake in {title(node)}: {problem}", node, clues=clues, closing=closing, mark=mark
    )


def row_of(history: History, value: Value, remark: str = "") -> Row:
    if is_from_outside(value):
        origin = "not made by a recorded line"
        return Row(
            history.name(value),
            type_text(history.trace.typed(value)),
            None,
            f"{remark}; {origin}" if remark else origin,
        )
    return Row(history.name(value), type_text(history.trace.typed(value)), value.site, remark)


def render(explanation: Explanation, full: bool = False) -> str:
    """The text. Unless it is `full`, it keeps to `LINES` lines and `QUOTES` lines of source."""
    clues = _distinct(explanation)
    while True:
        lines = _Page(explanation, clues, full).lines()
        if full or len(lines) <= LINES or not clues:
            return "\n".join(lines if full else lines[:LINES])
        clues = clues[:-1]


def numbered(node: Node, full: bool = False) -> list[tuple[int, Frame]]:
    """The frames of a node's stack under the numbers that reports give them."""
    frames = node.stack if full else [frame for frame in node.stack if not frame.library]
    return list(enumerate(frames or [node.source]))


def line_of(frame: Frame) -> tuple[str, int]:
    return frame.unit, frame.line


def _distinct(explanation: Explanation) -> list[Clue]:
    """One clue for each line, and none that only repeats the table of operands."""
    shown = {line_of(row.site.source) for row in explanation.rows[:_OPERANDS] if row.site}
    if explanation.node:
        shown.update(line_of(frame) for frame in explanation.node.stack)
    found: dict[tuple[str, int], Clue] = {}
    for clue in explanation.clues:
        line = line_of(clue.site.source)
        known = found.get(line)
        if known is None or (known.obvious and not clue.obvious):
            found[line] = clue
        elif not clue.obvious and clue.note != known.note and ";" not in known.note:
            found[line] = Clue(known.site, f"{known.note}; {clue.note}")
    # An obvious clue with no note is not printed, but still has its claim to be quoted.
    return [Clue(clue.site, "") if clue.obvious and line in shown else clue for line, clue in found.items()]


class _Page:
    def __init__(self, explanation: Explanation, clues: list[Clue], full: bool) -> None:
        self.explanation, self.full = explanation, full
        self.frames = numbered(explanation.node, full) if explanation.node else []
        self.rows = explanation.rows if full else explanation.rows[:_OPERANDS]
        self.quoted = self._choose_quotes(clues)
        self.clues = [clue for clue in clues if clue.note and line_of(clue.site.source) in self.quoted]

    def _choose_quotes(self, clues: list[Clue]) -> set[tuple[str, int]]:
        stack = [frame for _, frame in self.frames]
        causes = [clue.site.source for clue in clues]
        origins = [row.site.source for row in self.rows if row.site]
        by_worth = [*stack[-1:], *causes[:3], *stack[:1], *stack[-2:], *origins, *causes, *stack[::-1]]
        lines = list(dict.fromkeys(map(line_of, by_worth)))
        return set(lines if self.full else lines[:QUOTES])

    def lines(self) -> list[str]:
        explanation = self.explanation
        parts = [[explanation.headline]]
        if explanation.node:
            parts.append(["Recorded at", *self._stack(explanation.node), *self._operands(explanation.node)])
        if self.clues:
            parts.append(["Traced back to", *self._clues()])
        closing = [line for paragraph in explanation.closing if paragraph for line in wrap(paragraph)]
        parts.append([*closing, *self._said()])
        return [line for part in parts if part for line in ("", *part)][1:]

    def _stack(self, node: Node) -> Iterable[str]:
        frames = self.frames
        folded = 0 if self.full or len(frames) <= _FRAMES else len(frames) - _FRAMES + 1
        frames = frames[:1] + frames[1 + folded :]
        places = [f"  #{number} {frame}" for number, frame in frames]
        width = max(map(len, places)) + 2
        for place, (number, frame) in zip(places, frames):
            text = frame.text.strip() if line_of(frame) in self.quoted else ""
            yield f"{place:{width}}{text}".rstrip()
            if frame is node.source and (carets := _carets(frame)):
                yield " " * width + carets
            if number == 0 and folded:
                yield f"     ... {folded} more calls; `%why --full` shows them"
        if context := _context(node):
            yield f"     {context}"

    def _operands(self, node: Node) -> Iterable[str]:
        name_width = max((len(row.name) for row in self.rows), default=0)
        type_width = max((len(row.type) for row in self.rows), default=0)
        told = {line_of(clue.site.source) for clue in self.clues}
        for row in self.rows:
            origin = ""
            if row.site is not None:
                frame = row.site.source
                line = line_of(frame)
                origin = f"from {frame.unit}, line {frame.line}"
                if line == line_of(node.source):
                    origin = "from this line"
                elif line in self.quoted and line not in told:
                    origin += f": {frame.text.strip()}"
                    told.add(line)
            remarks = "; ".join(filter(None, (row.remark, origin)))
            yield f"  {row.name:{name_width}}  {row.type:{type_width}}  {remarks}".rstrip()
        if more := len(self.explanation.rows) - len(self.rows):
            yield f"  ... and {more} more"

    def _clues(self) -> Iterable[str]:
        places = [f"  {clue.site.source}" for clue in self.clues]
        width = max(map(len, places)) + 2
        for place, clue in zip(places, self.clues):
            yield f"{place:{width}}{clue.site.source.text.strip()}"
            yield from note_lines(clue.note, width)

    def _said(self) -> list[str]:
        said = self.explanation.said.strip()
        if not said:
            return []
        if self.full:
            return f"{self.explanation.speaker}: {said}".splitlines()
        return textwrap.wrap(
            f"{self.explanation.speaker}: {said}", WIDTH + 20, max_lines=2, placeholder=" ..."
        )


def note_lines(note: str, indent: int) -> list[str]:
    lines = wrap(note, max(WIDTH + 10 - indent, WIDTH // 2))
    return [f"{'':{indent}}{' ' if at else '-'} {line}" for at, line in enumerate(lines)]


def wrap(paragraph: str, width: int = WIDTH) -> list[str]:
    """Code between backticks stays on one line, so that it can be copied."""
    whole = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), paragraph)
    lines = textwrap.wrap(whole, width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _carets(frame: Frame) -> str:
    """Nothing, if they would underline the whole line."""
    if frame.columns is None:
        return ""
    start, end = frame.columns
    indent = len(frame.text) - len(frame.text.lstrip())
    if end - start >= len(frame.text.strip()):
        return ""
    return " " * (start - indent) + "^" * (end - start)


def _context(node: Node) -> str:
    parts = []
    if node.scope is not None and has_named_layer(node) and node.stack and node.stack[-1].library:
        parts.append(f"inside `{node.scope.module.path}` ({node.scope.module.kind})")
    loops = [(frame, line) for frame in node.stack for line in frame.loops]
    if loops:
        frame, line = loops[0]
        earlier = f"after {node.repeat} earlier pass{'' if node.repeat == 1 else 'es'}"
        when = f"{earlier} through this line" if node.repeat else "on the first pass"
        parts.append(f"in the loop at {frame.unit}, line {line}, {when}")
    return ", ".join(parts)

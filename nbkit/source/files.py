"""From a running frame to its source text and syntax."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import site
import sysconfig
import warnings
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nbkit.graph.origin import Frame

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib", "scripts")),
    site.getusersitepackages() + os.sep,
    "<frozen ",
    "<nbkit ",
    "<decorator-gen",
)


@dataclass
class Notebook:
    """What the notebook layer tells the recorder. In a script it stays as it is here."""

    # The cell number and source lines behind a frame, if it is a cell's.
    cell_of: Callable[[FrameType], tuple[int | None, Sequence[str]] | None] = lambda frame: None
    # The function that executes cells: stacks stop there.
    runner: CodeType | None = None
    # The source of every cell that has run: as Python, and as it was typed.
    history: Sequence[str] = ()
    typed: Sequence[str] = ()
    variables: dict[str, Any] = field(default_factory=dict)


notebook = Notebook()


class Span(NamedTuple):
    start: tuple[int, int]
    end: tuple[int, int]

    def contains(self, other: Span) -> bool:
        return self.start <= other.start and other.end <= self.end


def span_of(node: Any) -> Span:
    return Span((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))


def function_name(code: CodeType) -> str:
    """IPython 7 renames the code of a cell's statements."""
    return "<module>" if code.co_name.startswith("<cell line:") else code.co_name


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def is_library(filename: str) -> bool:
    return filename.startswith(_INSTALLED) or "site-packages" in filename or "dist-packages" in filename


class Source:
    """The text of one cell or file."""

    def __init__(self, file: str, cell: int | None, lines: Sequence[str], library: bool) -> None:
        self.file, self.cell, self.lines, self.library = file, cell, lines, library

    @cached_property
    def tree(self) -> ast.Module:
        return parsed("".join(self.lines).rstrip())


@functools.lru_cache(maxsize=4096)
def parsed(text: str) -> ast.Module:
    """The same text gives the same tree, so what is worked out about it is worked out once."""
    try:
        # Python has already warned of whatever is odd in it.
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


class CodeFrame:
    """A frame that still has its code: one instruction of one function, and the syntax around it."""

    def __init__(self, frame: FrameType, source: Source, position: tuple[Any, ...]) -> None:
        self.code, self.source = frame.f_code, source
        self.function = function_name(self.code)
        self.package = str(frame.f_globals.get("__name__"))
        line, end_line, start, end = position
        self.line = line or frame.f_lineno or 0
        self.span = Span((self.line, start or 0), (end_line or self.line, end or 0))

    @cached_property
    def frozen(self) -> Frame:
        source, (start, end) = self.source, self.span
        text = source.lines[self.line - 1].rstrip("\r\n") if 0 < self.line <= len(source.lines) else ""
        # Python counts columns in UTF-8 bytes.
        first, last = (
            len(text.encode()[:column].decode(errors="ignore"))
            for column in (start[1], end[1] if end[0] == start[0] else len(text.encode()))
        )
        around = () if source.library else self.path[:-1]
        scope = max((i for i, node in enumerate(around) if isinstance(node, FUNCTIONS)), default=-1)
        loops = tuple(node.lineno for node in around[scope + 1 :] if isinstance(node, LOOPS))
        columns = (first, last) if last > first else None
        return Frame(source.file, self.line, text, source.cell, self.function, columns, source.library, loops)

    @cached_property
    def path(self) -> list[Any]:
        """The syntax nodes that contain the instruction, from the whole cell inwards."""
        path: list[Any] = [self.source.tree]
        while inner := _child_around(path[-1], self.span):
            path.append(inner)
        return path


FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.AsyncFor, ast.While)


_CACHED = 10_000
_sources: dict[str, Source] = {}
# By the id of a code object, which the entry keeps alive: its source, positions and frames.
_functions: dict[int, tuple[CodeType, Source, list[Any], dict[Any, CodeFrame]]] = {}


def code_frame_of(frame: FrameType) -> CodeFrame:
    """A function's source is read the first time that it runs, so a later edit does not change it."""
    code = frame.f_code
    if id(code) not in _functions:
        if len(_functions) > _CACHED:
            _functions.clear()
            _sources.clear()
        _functions[id(code)] = (code, _source_of(frame), list(code.co_positions()), {})
    _, source, positions, code_frames = _functions[id(code)]
    position = positions[max(frame.f_lasti, 0) // 2]
    if position not in code_frames:
        code_frames[position] = CodeFrame(frame, source, position)
    return code_frames[position]


def _source_of(frame: FrameType) -> Source:
    file, found = frame.f_code.co_filename, notebook.cell_of(frame)
    library = found is None and (is_library(file) or is_ours(file))
    if found is None and not library:
        linecache.checkcache(file)
    cell, lines = found or (None, linecache.getlines(file, frame.f_globals))
    known = _sources.get(file)
    if known is None or (known.cell, known.lines) != (cell, lines):
        _sources[file] = Source(file, cell, lines, library)
    return _sources[file]


def _child_around(node: ast.AST, span: Span) -> ast.AST | None:
    # Going through all of a long cell for each of its lines would take quadratic time.
    body = getattr(node, "body", None)
    at = bisect_right(body, span.start, key=lambda line: span_of(line).start) if type(body) is list else 0
    candidates = chain(body[at - 1 : at] if body and at else (), _children(node))
    return next((child for child in candidates if span_of(child).contains(span)), None)


def _children(node: ast.AST) -> Any:
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno"):
            yield child
        else:
            yield from _children(child)

"""Capturing call stacks.

The stack of every op is walked, but only as far as the last module call, and only to form a key of
(code, offset) pairs. Source text and syntax are looked up the first time that a key is seen.
"""

from __future__ import annotations

from collections.abc import Container
from functools import cached_property
from types import FrameType
from typing import Any

from nbkit.graph.origin import Frame, ModuleInfo, Run, Scope, Site, Variable, innermost
from nbkit.source import syntax
from nbkit.source.files import CodeFrame, notebook
from nbkit.source.tail import Tail, tail_between
from nbkit.source.variables import frames_of, variables_of


class CodeSite(Site):
    """A site as the recorder sees it, with its code: the site of a module call, and the tail below that."""

    # The top of a `with nbkit.mode(...)` block. What called it is shown, and has no other bearing.
    is_root = False
    # Every op reads these, and slots are found fastest.
    __slots__ = ("count", "hidden", "last_read", "tags", "target", "target_is_top")

    def __init__(self, base: CodeSite | None, tail: Tail, run: Run) -> None:
        self.base, self.tail, self.run = base, tail, run
        self.count = 0
        # For the recorder's shortcut: what Python last read here, and the makings of its guard.
        self.last_read: tuple[object, tuple[Any, ...] | None] | None = None
        self.tags: frozenset[str] = tail.tags | base.tags if base and base.tags else tail.tags
        self.hidden = "hidden" in self.tags
        self.target = tail.target
        self.target_is_top = tail.in_cell or (tail.in_first and base is not None and base.is_root)

    @cached_property
    def code_frames(self) -> tuple[CodeFrame, ...]:
        return (*self.base.code_frames, *self.tail.code_frames) if self.base else self.tail.code_frames

    @cached_property
    def own(self) -> list[CodeFrame]:
        return [frame for frame in self.code_frames if not frame.source.library]

    @cached_property
    def frames(self) -> tuple[Frame, ...]:  # type: ignore[override]
        # What started the program may be code with no text, as under a test runner's `python -c`.
        own = [frame for frame in self.own if frame.source.lines] or self.own
        start = self.code_frames.index(own[0]) if own else 0
        return frames_of(self.code_frames[start:])

    @cached_property
    def variables(self) -> tuple[Variable, ...]:  # type: ignore[override]
        return variables_of(self.tail.code_frames, len(self.frames) - 1)

    @cached_property
    def source(self) -> Frame:  # type: ignore[override]
        return innermost(self.frames)

    @cached_property
    def names_default_generator(self) -> bool:
        return syntax.names_default_generator(self.own)


class Stack:
    """Finds the site of each call in one run."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # The walk ends at the running module's call or else at the frame `stop`. Its stack is `base`.
        self.stop: FrameType | None = None
        self.base: CodeSite | None = None
        self.scope: Scope | None = None
        # The code of the patch that calls each module.
        self.module_call: Any = None
        self._by_offsets: dict[tuple[Any, ...], CodeSite] = {}
        self._sites: dict[tuple[Any, ...], CodeSite] = {}
        self._roots: dict[Tail, CodeSite] = {}

    def site(self, frame: Any, module: ModuleInfo | None = None) -> CodeSite:
        """The layers of a `Sequential` are called from one line, so `module` tells them apart."""
        # The commonest stack by far is one line of a `forward`.
        if (
            self.scope is not None
            and (above := frame.f_back) is not None
            and above.f_code is self.module_call
        ):
            short = (self.base, module, id(frame.f_code), frame.f_lasti)
            return self._by_offsets.get(short) or self._first_visit(short, frame, above)
        first, stop = frame, self.stop
        end = notebook.runner if self.scope is None else self.module_call
        key: tuple[Any, ...] = (self.base, module)
        while frame is not stop and frame is not None and (code := frame.f_code) is not end:
            key += (id(code), frame.f_lasti)
            frame = frame.f_back
        return self._by_offsets.get(key) or self._first_visit(key, first, frame)

    def start_at(self, frame: FrameType) -> None:
        """Treat `frame` as the top level, and what is above it as fixed, for as long as it runs."""
        self.stop = self.base = None
        if frame.f_back is not None and frame.f_back.f_code is not notebook.runner:
            above = self.site(frame.f_back).tail
            if above not in self._roots:
                root = self._roots[above] = CodeSite(None, above, self.run)
                root.is_root, root.tags = True, frozenset()
            self.stop, self.base = frame.f_back, self._roots[above]

    def forget(self) -> None:
        """Code that makes a new module in each pass of a loop makes new sites without end."""
        if len(self._sites) > 100_000:
            self._by_offsets.clear()
            self._sites.clear()

    def forget_modules(self, dropped: Container[int]) -> None:
        """Let go of the modules that have these ids."""
        for table in (self._by_offsets, self._sites):
            for key in [key for key in table if key[1] is not None and id(key[1].get()) in dropped]:
                del table[key]

    def _first_visit(self, key: tuple[Any, ...], first: FrameType, end: FrameType | None) -> CodeSite:
        base = self.base if end is self.stop or (end and self.scope) else None
        tail = tail_between(first, end, key[2:])
        # Python moves a call to another offset once it has run a few times; its tail stays the same.
        if (site := self._sites.get((base, key[1], tail))) is None:
            site = self._sites[base, key[1], tail] = CodeSite(base, tail, self.run)
        self._by_offsets[key] = site
        return site

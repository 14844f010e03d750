"""The loops around a call, in the user's code or a library's, and the order of the calls in one pass."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nbkit.graph.origin import Run
from nbkit.source.files import FUNCTIONS, LOOPS, CodeFrame, Span, span_of
from nbkit.source.stack import CodeSite

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Loop:
    """A loop as one chain of calls reached it. With no syntax it is a whole cell or script."""

    run: Run
    # The calls that led to the function that it is in.
    callers: tuple[CodeFrame, ...] = ()
    syntax: ast.AST | None = None
    file: str = ""

    def holds(self, site: CodeSite) -> bool:
        if site.run is not self.run or self.syntax is None:
            return site.run is self.run
        depth, code_frames = len(self.callers), site.code_frames
        if (
            len(code_frames) <= depth
            or code_frames[:depth] != self.callers
            or code_frames[depth].source.file != self.file
        ):
            return False
        after = getattr(self.syntax, "orelse", None)
        span = code_frames[depth].span
        return span_of(self.syntax).contains(span) and not (after and span.start >= span_of(after[0]).start)

    def fetches(self, site: CodeSite) -> bool:
        """Whether a call that it holds is its iterator's work, which makes the batch and is not the step."""
        return self._body is not None and not self._body.contains(site.code_frames[len(self.callers)].span)

    @cached_property
    def _body(self) -> Span | None:
        if isinstance(self.syntax, _COMPREHENSIONS):
            return span_of(self.syntax.elt)
        if isinstance(self.syntax, ast.For):
            return Span(span_of(self.syntax.body[0]).start, span_of(self.syntax.body[-1]).end)
        return None


def loops_around(site: CodeSite) -> list[Loop]:
    """From the whole cell inwards."""
    found: dict[ast.AST | None, Loop] = {None: Loop(site.run)}
    # A script may be run by a test runner or a launcher, whose loops are none of its own.
    start = site.code_frames.index(site.own[0]) if site.own else 0
    for depth, frame in list(enumerate(site.code_frames))[start:]:
        for syntax in loops_of(frame):
            loop = Loop(site.run, site.code_frames[:depth], syntax, frame.source.file)
            if syntax not in found and loop.holds(site):
                found[syntax] = loop
    return list(found.values())


def loops_of(frame: CodeFrame) -> list[ast.AST]:
    """The loops around an instruction in its own function, outermost first."""
    around = frame.path[:-1]
    start = max((i for i, node in enumerate(around) if isinstance(node, FUNCTIONS)), default=0)
    return [node for node in around[start:] if isinstance(node, (*LOOPS, *_COMPREHENSIONS))]


def comes_before(first: CodeSite, second: CodeSite) -> bool:
    """Whether a pass that makes both calls is sure to make `first` first."""
    for one, other in zip(first.code_frames, second.code_frames):
        if one is other:
            continue
        if one.source is not other.source or one.function != other.function:
            return False
        statement = next((node for node in reversed(other.path) if isinstance(node, ast.stmt)), None)
        is_argument = isinstance(other.path[-1], ast.Call) and other.span.contains(one.span)
        return is_argument or (statement is not None and one.span.end <= span_of(statement).start)
    # What a call calls is recorded before it is: an optimizer's closure.
    return len(first.code_frames) > len(second.code_frames)


def target_of(loop: ast.AST) -> ast.expr | None:
    """The variables to which a loop gives each of its items."""
    if isinstance(loop, _COMPREHENSIONS):
        return loop.generators[-1].target
    return loop.target if isinstance(loop, ast.For) else None


def unpackings(block: ast.AST) -> Iterator[ast.Tuple]:
    """The targets of statements such as `x, y = next(batches)`."""
    for node in ast.walk(block):
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Tuple):
            yield from (target for target in node.targets if isinstance(target, ast.Tuple))


def reassigned(block: ast.AST, target: ast.expr) -> frozenset[str]:
    """The variables of a target that something else in the block assigns too."""
    own = {node: node.id for node in ast.walk(target) if isinstance(node, ast.Name)}
    names = (node for node in ast.walk(block) if isinstance(node, ast.Name) and node not in own)
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store)).intersection(own.values())


def replaced(block: ast.AST, target: ast.expr) -> frozenset[str]:
    """Those that are given something which is not made from what they held, unlike `x` in `x = x / 255`.

    >>> loop = ast.parse("for x, y in batches: x, y = x + noise, x").body[0]
    >>> replaced(loop, loop.target)
    frozenset({'y'})
    """
    found: set[str] = set()
    for node in (node for node in ast.walk(block) if isinstance(node, ast.Assign)):
        for left in node.targets:
            pairs = [(left, node.value)]
            if isinstance(left, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(left.elts, node.value.elts))
            elif target is not target_of(block) and ast.dump(left) == ast.dump(target):
                # `x, y = next(batches)` is often there twice, to start the loader again.
                continue
            for stored, value in pairs:
                found |= _names(stored, ast.Store) - _names(value, ast.Load)
    return frozenset(found & _names(target, ast.Store))


def _names(syntax: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(syntax) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}

"""Where a node came from: frames, call stacks and module calls. Text only, never live frames."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbkit.graph.live import Tracked


@dataclass(frozen=True)
class Frame:
    """One line of a call stack.

    >>> print(Frame("cell", 2, "    scores = query @ keys", cell=4, function="attend"))
    In[4], line 2, in attend
    """

    file: str
    line: int
    text: str
    cell: int | None = None
    function: str = "<module>"
    # The part of `text` that was being evaluated, in characters.
    columns: tuple[int, int] | None = None
    library: bool = False
    # The first lines of the loops around this line, outermost first.
    loops: tuple[int, ...] = ()

    @property
    def unit(self) -> str:
        """The cell or the file."""
        return os.path.basename(self.file) if self.cell is None else f"In[{self.cell}]"

    def __str__(self) -> str:
        inside = "" if self.function == "<module>" else f", in {self.function}"
        return f"{self.unit}, line {self.line}{inside}"


@dataclass(eq=False)
class Run:
    """One execution of a cell. Outside a notebook, a whole recording is one run."""

    cell: int | None = None
    replaced: bool = False


def innermost(frames: tuple[Frame, ...]) -> Frame:
    """The innermost frame of the user's own code."""
    own = [frame for frame in frames if not frame.library] or frames
    return own[-1] if own else Frame("<unknown>", 0, "")


class Variable(NamedTuple):
    """A variable that takes the result of a call. With no name, it is what the function returns."""

    # The position of its function in the call stack.
    depth: int
    name: str
    # Which of several results it takes.
    part: int | None = None
    # It gets the value through a callee's variable, which may be assigned again before it is returned.
    handed: bool = False
    # Its place in that part, if that is unpacked too: 1 for the `c` of `out, (h, c) = lstm(x)`.
    inner: int | None = None


class Site:
    """A call stack. All the nodes that one run makes at the same stack share a site."""

    variables: tuple[Variable, ...] = ()

    def __init__(self, frames: tuple[Frame, ...], run: Run) -> None:
        self.frames = frames
        self.run = run
        self.source = innermost(frames)

    def quote(self) -> str:
        return f"{self.source}: {self.source.text.strip()}"

    def loop(self) -> str | None:
        """Where the outermost loop around this site starts, if there is one."""
        for frame in self.frames:
            if frame.loops:
                return f"{frame.unit}, line {frame.loops[0]}"
        return None


@dataclass(eq=False)
class ModuleInfo:
    """A module under the name that the user knows it by, such as `model.fc`."""

    path: str
    kind: str
    # Returns the live module, or None if it is gone.
    get: Any = lambda: None
    # Where it was found: its parent, the parent's table of children, and its key there.
    seat: Any = None


@dataclass(eq=False, slots=True)
class Scope:
    """One call of a module. `site.frames` is the stack at that call."""

    module: ModuleInfo
    parent: Scope | None
    site: Site
    training: bool
    # Where its own code branched on `training`, which `for_eval` cannot follow.
    branch: Site | None = None
    # What it returned: a tensor, or the tensors in each of its items.
    result: Tracked | tuple[tuple[Tracked, ...], ...] | None = None
    # Whether that is the tensor that it was given, and the calls inside it that did so: they may have no node.
    passed_on: bool = False
    passing: tuple[Scope, ...] = ()
    # Its caller kept no other hold on that tensor, as in `x = self.drop(x)`.
    taken_over: bool = False

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    @property
    def outermost(self) -> Scope:
        *_, last = self.outward()
        return last

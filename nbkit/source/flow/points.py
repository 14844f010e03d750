"""The parts of a piece's graph: points that hold a value, edges between them, and ways in and out."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple


class Key(Enum):
    ANY = auto()  # some element
    ATTRIBUTE = auto()  # some attribute; which one is followed apart from the object


# The part of a value that depends on the number: () for all of it, (1,) for the second of a tuple.
Part = tuple[Hashable, ...]
WHOLE: Part = ()
DEPTH = 3
# For an attribute whose name is worked out as the code runs.
ANY_NAME = "__dict__"


class Move(Enum):
    COPY = auto()
    MIX = auto()  # computes something new from it
    STORE = auto()  # puts it into a container, under a key
    LOAD = auto()  # takes an element out
    COUNT = auto()  # sees how many elements there are, and not what they are
    MEMBER = auto()  # looks up an attribute

    def apply(self, part: Part, key: Hashable = None) -> Part | None:
        """The part of the result that depends on the number, or None if none does.

        >>> Move.STORE.apply(WHOLE, "acc"), Move.LOAD.apply(("acc",), "acc"), Move.LOAD.apply(("acc",), "loss")
        (('acc',), (), None)
        """
        if self is Move.COPY:
            return part
        if self is Move.STORE:
            return (key,) if key is Key.ATTRIBUTE else (key, *part)[:DEPTH]
        if self is Move.MIX or not part:
            return WHOLE
        if part[0] is Key.ATTRIBUTE:
            return None if self is Move.MEMBER else WHOLE
        if self is Move.LOAD:
            return part[1:] if Key.ANY in (key, part[0]) or key == part[0] else None
        return WHOLE if self is Move.MEMBER else None


class Edge(NamedTuple):
    target: Point
    move: Move
    key: Hashable
    # It leads to a later pass of a loop.
    carried: bool
    # It only decides whether this loop goes on.
    ends: ast.stmt | None


class Point:
    """A value at one place in the code, or the fact that some code runs."""

    __slots__ = ("edges", "events", "result_of")

    def __init__(self, result_of: ast.AST | None = None) -> None:
        self.edges: list[Edge] = []
        self.events: list[Event] = []
        # The expression that computes it. Where that was a torch op, the graph carries it on from here.
        self.result_of = result_of

    def to(
        self,
        target: Point,
        move: Move = Move.COPY,
        key: Hashable = None,
        carried: bool = False,
        ends: ast.stmt | None = None,
    ) -> Point:
        self.edges.append(Edge(target, move, key, carried, ends))
        return target


@dataclass(eq=False)
class Call:
    """What a call does depends on what is called, which only the running code knew."""

    syntax: ast.Call
    result: Point
    # All that it was given, and the same again if the callee does more than show it.
    given: Point
    felt: Point = field(default_factory=Point)
    # That the callee raised, and what the exception held.
    raised: Point = field(default_factory=Point)
    thrown: Point = field(default_factory=Point)
    # For each operand that a callee could change in place, the point of that change.
    changes: dict[ast.expr, Point] = field(default_factory=dict)

    @property
    def receiver(self) -> ast.expr:
        func = self.syntax.func
        return func.value if isinstance(func, ast.Attribute) else func

    @property
    def arguments(self) -> list[ast.expr]:
        return [*self.syntax.args, *(keyword.value for keyword in self.syntax.keywords)]


# Events are what happens, outside the piece's own edges, once a number gets to a point.


class Used(NamedTuple):
    """It is an operand of whatever was recorded at this syntax, or decides whether that runs."""

    syntax: ast.AST


class Passed(NamedTuple):
    """It is an operand of a call; or with None, decides whether the call is made."""

    call: Call
    operand: ast.expr | None


class Assigned(NamedTuple):
    name: str


class Changed(NamedTuple):
    """It got into the object that this variable holds."""

    name: str


class Stored(NamedTuple):
    attribute: ast.Attribute
    # It got into the object that the attribute holds, which others may hold too.
    in_place: bool


class Chose(NamedTuple):
    """It decides whether this target is written, and that may be a tensor."""

    target: ast.expr
    # For `+=`, where the op is recorded.
    statement: ast.AugAssign | None = None


class Aimed(NamedTuple):
    """It decides which tensor `target` is, and what was recorded at `syntax` may write to that."""

    target: ast.expr
    syntax: ast.AST


class Lost(NamedTuple):
    """It got into an object that no variable names."""

    place: ast.expr


class Provided(NamedTuple):
    """It goes on to `point` if this expression stands for such an object."""

    syntax: ast.expr
    kinds: tuple[type, ...]
    point: Point


class Left(NamedTuple):
    """It is in this variable when the cell ends."""

    name: str


class Exit(Enum):
    RETURNED = auto()
    RAISED = auto()
    THROWN = auto()  # inside an exception


Event = Used | Passed | Assigned | Changed | Stored | Chose | Aimed | Lost | Provided | Left | Exit

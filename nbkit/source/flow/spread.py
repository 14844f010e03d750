"""Spreading each read's number along the code. Every point is visited once, so this is linear.

What is visited is a function and its arguments: `(self._at, activation, point)` for a point of a piece,
and others for what lies between pieces, such as a global variable or an attribute.
"""

from __future__ import annotations

import ast
import bisect
from collections import deque
from collections.abc import Callable, Hashable
from functools import cached_property
from types import ModuleType
from typing import Any

import torch

from nbkit.graph.trails import Loop, Reach, Trail, Way
from nbkit.source.files import notebook
from nbkit.source.flow import limits
from nbkit.source.flow.activations import Activation
from nbkit.source.flow.calls import CallTree
from nbkit.source.flow.objects import Group, Holder, shared_holders
from nbkit.source.flow.points import ANY_NAME, DEPTH, WHOLE, Edge, Key, Move, Part, Point

DIRECT, MANY = Way(), Way(many=True)
BOOKKEEPING, IN_LAYER = Way(many=True, bookkeeping=True), Way(many=True, in_layer=True)


class Spread:
    """The walk itself, and the ways from one piece to another that are not calls."""

    def __init__(self, tree: CallTree) -> None:
        self.tree, self.reach = tree, Reach()
        self._trails: dict[Hashable, Trail] = {}
        self._todo: deque[tuple[Trail, Callable[..., None], tuple[Any, ...]]] = deque()
        self._cells_with: dict[str, list[int]] = {}
        self._by_position: dict[str, dict[int, list[Activation]]] = {}
        # The trail that is being extended.
        self.current = Trail()

    def go(self, visit: Callable[..., None], *where: Hashable, way: Way = DIRECT) -> None:
        if (trail := self._trails.get(key := (visit, where))) is None:
            trail = self._trails[key] = Trail()
            self._todo.append((trail, visit, where))
        self.end(trail, way)

    def end(self, trail: Trail, way: Way = DIRECT) -> None:
        trail.sources.append((self.current, way))

    def to(self, activation: Activation, point: Point, part: Part = WHOLE, way: Way = DIRECT) -> None:
        self.go(self._at, activation, point, part, way=way)

    def finish(self) -> None:
        most = limits.STEPS + limits.STEPS_PER_CALL * self.tree.ran
        while self._todo:
            if len(self._trails) > most:
                raise limits.TooMuchCode
            self.current, visit, where = self._todo.popleft()
            visit(*where)

    def _at(self, activation: Activation, point: Point, part: Part, copies: bool = True) -> None:
        for edge in point.edges if copies else (edge for edge in point.edges if edge.move is not Move.COPY):
            if edge.target.result_of is not None and edge.target.result_of in activation.ops:
                continue
            # A library's objects are too entangled to follow but by their attributes.
            if edge.key is Key.ATTRIBUTE and activation.library:
                continue
            if (moved := edge.move.apply(part, edge.key)) is not None:
                self.to(activation, edge.target, moved, _way(activation, edge))
        for event in point.events:
            self.happen(activation, event, part)

    def happen(self, activation: Activation, event: Any, part: Part) -> None:
        raise NotImplementedError

    # Variables that outlive a piece.

    def assigned(self, activation: Activation, name: str, part: Part, in_place: bool) -> None:
        assert activation.definition is not None
        owner = activation.owner_of(name)
        if owner is not None:
            self.go(self._enclosed, owner, name, part, owner is not activation.definition.body)
        elif activation.library:
            return
        elif activation.is_cell:
            self.go(self._during, name, activation.position, part)
        else:
            self.go(self._foreign, name, activation.position, part, way=MANY)
            self.go(self.attribute, name, ModuleType, part, MANY)
        if in_place and owner is None:
            self.shared((name, False), activation.position, part)

    def _enclosed(self, owner: ast.AST, name: str, part: Part, from_inside: bool) -> None:
        for activation in self.tree.mentioning.get(name, ()):
            code = activation.code_frame and activation.code_frame.code
            if activation.library and code and name not in (*code.co_freevars, *code.co_cellvars):
                continue
            if (piece := activation.piece) is None or activation.owner_of(name) is not owner:
                continue
            if piece.body is not owner:
                self.to(activation, piece.initial[name], part, MANY)
            elif from_inside:
                self.to(activation, piece.anytime[name], part, MANY)

    def left(self, name: str, position: int, part: Part) -> None:
        """It is in a global variable as a cell ends, and stays there until the next cell that has that name."""
        positions = self._positions(name)
        index = bisect.bisect_right(positions, position)
        if index < len(positions):
            self.go(self._entered, name, positions[index], part, way=MANY)
        else:
            self.named(name)

    def _entered(self, name: str, position: int, part: Part) -> None:
        cell = self.tree.cells[position]
        assert cell.piece is not None
        self.to(cell, cell.piece.initial[name], part)
        self.go(self._during, name, position, part)
        if name not in cell.piece.assigned:
            self.left(name, position, part)

    def _during(self, name: str, position: int, part: Part) -> None:
        self._positions(name)
        for activation in self._by_position[name].get(position, ()):
            if not activation.is_cell and activation.piece is not None:
                self.to(activation, activation.piece.initial[name], part, MANY)

    def _foreign(self, name: str, position: int, part: Part) -> None:
        """A function set it, at a moment of the cell that is not known."""
        self.go(self._during, name, position, part)
        if position < len(self.tree.cells) and (piece := self.tree.cells[position].piece) is not None:
            self.to(self.tree.cells[position], piece.anytime[name], part)
        self.left(name, position, part)

    def _positions(self, name: str) -> list[int]:
        if name not in self._cells_with:
            users = self._by_position[name] = {}
            for activation in self.tree.mentioning.get(name, ()):
                if not activation.library and activation.piece and activation.owner_of(name) is None:
                    users.setdefault(activation.position, []).append(activation)
            self._cells_with[name] = sorted(position for position in users if position < len(self.tree.cells))
        return self._cells_with[name]

    def named(self, name: str) -> None:
        self.end(self.reach.names.setdefault(name, Trail()))

    # Objects.

    def attribute(self, name: str, kind: type | None, part: Part, way: Way, old: bool = False) -> None:
        """It is in this attribute of some object, so in that of any object that may be the same one.

        What is `old` was there before the code assigned it, and is not seen after that assignment.
        """
        for activation, loads in self.tree.loads_of(name):
            for syntax, point in loads:
                owner = activation.meaning(syntax.value)
                if owner is not None and kind is not None:
                    seen = (owner.get() if owner.is_a(type) else None) or owner.kind
                    possible = kind in seen.__mro__ or seen in kind.__mro__
                else:
                    possible = kind is not ModuleType and not (owner and owner.is_a(torch.Tensor, ModuleType))
                    # With no type to go by, what a tensor has is taken to be a tensor's.
                    possible &= owner is not None or not _is_tensors(activation, syntax)
                if possible and not (old and _is_assigned_before(activation, syntax)):
                    exact = syntax.attr == name != ANY_NAME
                    self.to(activation, point, part if exact else WHOLE, way)

    def shared(self, holder: Holder, position: int, part: Part) -> None:
        """Containers are known by identity: what went into one is in everything else that holds it."""
        for group in self._groups.get(holder, ()) if part[:1] != (Key.ATTRIBUTE,) else ():
            for source in dict.fromkeys(member for member in group if member[0] == holder):
                self.go(self._group, group, source, position, part[source[1] :], way=MANY)

    def _group(self, group: Group, source: tuple[Holder, int], position: int, inside: Part) -> None:
        others = list(group)
        others.remove(source)
        for (name, is_attribute), between in dict.fromkeys(others):
            part = ((Key.ANY,) * between + inside)[:DEPTH]
            if is_attribute:
                self.go(self.attribute, name, None, part, MANY)
            else:
                self.go(self._foreign, name, position, part)

    @cached_property
    def _groups(self) -> dict[Holder, set[Group]]:
        return shared_holders(notebook.variables)


def _way(activation: Activation, edge: Edge) -> Way:
    if edge.ends is not None and activation.definition is not None:
        loop = Loop(activation.definition.file, edge.ends.lineno, edge.ends.end_lineno or edge.ends.lineno)
        return Way(edge.carried, False, loop)
    return DIRECT if not edge.carried else through(activation)


def through(activation: Activation) -> Way:
    """The way through a loop or an object of this activation."""
    return MANY if not activation.library else IN_LAYER if activation.in_module else BOOKKEEPING


def _is_tensors(activation: Activation, syntax: ast.Attribute) -> bool:
    """Whether torch was seen to handle this attribute, or it is called as one of a tensor's methods."""
    assert activation.piece is not None
    is_called = syntax not in activation.piece.read_at
    return syntax in activation.sites_at or (is_called and hasattr(torch.Tensor, syntax.attr))


def _is_assigned_before(activation: Activation, load: ast.Attribute) -> bool:
    assert activation.piece is not None
    body = activation.piece.body.body
    return isinstance(body, list) and any(
        isinstance(statement, ast.Assign)
        and (statement.end_lineno or 0) < load.lineno
        and ast.unparse(load) in map(ast.unparse, statement.targets)
        for statement in body
    )

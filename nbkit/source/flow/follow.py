"""From a recording's guards to where their numbers go: where each starts, and what happens on its way."""

from __future__ import annotations

import ast
import dis
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from nbkit.graph import primitives
from nbkit.graph.node import Guard, Node
from nbkit.graph.origin import Site
from nbkit.graph.trails import EVERYTHING, Followed, Loop, Needs, Trail, Way
from nbkit.source.files import CodeFrame, notebook, span_of
from nbkit.source.flow.activations import Activation
from nbkit.source.flow.callees import Does, may_keep
from nbkit.source.flow.calls import CallTree
from nbkit.source.flow.checks import uses_of
from nbkit.source.flow.leaving import Leaving
from nbkit.source.flow.limits import TooMuchCode
from nbkit.source.flow.objects import Sightings
from nbkit.source.flow.points import (
    WHOLE,
    Aimed,
    Assigned,
    Call,
    Changed,
    Chose,
    Event,
    Exit,
    Key,
    Left,
    Lost,
    Part,
    Passed,
    Provided,
    Stored,
    Used,
)
from nbkit.source.flow.spread import DIRECT, MANY, through
from nbkit.source.loops import loops_of
from nbkit.source.stack import CodeSite


def follow(nodes: Sequence[Node], sightings: Sightings, spaces: Sequence[Mapping[str, object]]) -> list[Node]:
    """The same nodes, but that each guard knows where its number can go. `spaces` are today's variables."""
    reads = {_read_of(node): node for node in nodes if node.guard is not None}
    if not reads:
        return list(nodes)
    try:
        walk = _Follower(CallTree(nodes, sightings))
        trails = {key: walk.start(node) for key, node in reads.items()}
        walk.finish()
    except (RecursionError, TooMuchCode):
        # Code can be nested too deeply to be read, or there can be too much of it. Then any number may go anywhere.
        anywhere = frozenset([EVERYTHING])
        return [n.copy(guard=replace(n.guard, at_stake=anywhere)) if n.guard else n for n in nodes]
    reach = walk.reach
    # After `loss = loss.item()` the graph's `loss` is still the tensor, which no number chose.
    for name in list(reach.names):
        held = [space[name] for space in spaces if name in space]
        if held and not any(issubclass(type(item), torch.Tensor) for item in held):
            del reach.names[name]
    # A file keeps no trails, and only whether a guard matters with no node after it.
    ends = (
        reach.tensors,
        reach.state,
        reach.library_state,
        reach.result,
        *reach.names.values(),
        *reach.written.values(),
    )
    lasting = Needs(()).reaching(*ends)
    felt = Needs(()).reaching(*ends, *reach.sites.values()) if walk.tested else set()

    def followed(node: Node) -> Node:
        assert node.guard is not None
        what, expected, trail = node.guard.what, node.guard.expected, trails[_read_of(node)]
        if trail is None:
            return node.copy(
                guard=Guard(what, expected, frozenset([EVERYTHING] if _may_choose(node) else []))
            )
        at_stake = frozenset([EVERYTHING] if trail in lasting else [])
        guard = Followed(what, expected, at_stake, reach, trail)
        if trail in walk.tested and (tested := walk.tested[trail])[1] not in felt:
            return node.copy(
                guard=guard, func=primitives.tested_item, args=(node.args[0], expected, tested[0])
            )
        return node.copy(guard=guard)

    return [node if node.guard is None else followed(node) for node in nodes]


def _may_choose(node: Node) -> bool:
    """With no source, only bytecode tells whether a last read can still pick a tensor."""
    code_frames = [
        frame
        for frame in getattr(node.site, "code_frames", ())
        if not frame.source.library and not frame.source.lines
    ]
    return node.op == "bool" or any(
        step.opcode in dis.hasjrel
        or "SUBSCR" in step.opname
        or (step.opname == "RETURN_VALUE" and frame.function != "<module>")
        for frame in code_frames
        for step in dis.get_instructions(frame.code)
        if step.positions and (step.positions.lineno or 0) >= frame.line
    )


def _read_of(node: Node) -> tuple[Site, str, str | None]:
    assert node.guard is not None
    is_attribute = node.guard.what == "attribute"
    return (
        node.site,
        node.op if is_attribute or node.guard.what == "value" else "",
        node.args[1] if is_attribute else None,
    )


class _Follower(Leaving):
    def __init__(self, tree: CallTree) -> None:
        super().__init__(tree)
        # A cell that asks for a graph has not got to its end.
        running = any(frame.f_code is notebook.runner for frame, _ in traceback.walk_stack(None))
        self._running = tree.cells[-1] if running and tree.cells else None
        self._peeking: dict[Activation, list[tuple[Activation, Call]]] = {}
        for caller, call in tree.peeking:
            self._peeking.setdefault(caller, []).append((caller, call))
        # For a read that is compared with constants: those tests, and the trail of its other uses.
        self.tested: dict[Trail, tuple[tuple[primitives.Test, ...], Trail]] = {}
        self._reads: dict[tuple[Activation, CodeFrame, str, str | None], Trail] = {}

    def start(self, node: Node) -> Trail | None:
        """The trail of a read, or None if there is code around it whose source is not to be had."""
        position = self.tree.positions.get(node.site) if isinstance(node.site, CodeSite) else None
        if position is None or node.guard is None:
            return None
        activation, frame = position
        syntax = activation.syntax(frame)
        if activation.piece is None or syntax is None:
            return None
        if (key := (activation, frame, *_read_of(node)[1:])) in self._reads:
            return self._reads[key]
        self.current = self._reads[key] = Trail(is_read=True)
        if node.guard.what == "attribute":
            module, name = node.args
            self.go(self.attribute, name, module.__class__, WHOLE, MANY, True, way=MANY)
            return self.current
        way = MANY if _may_repeat(syntax, node.op) else DIRECT
        for point in activation.piece.read_at[syntax]:
            self.to(activation, point, WHOLE, way)
        if node.op != "bool":
            # As in `torch.tensor([a, b])`, or where numpy writes to the array that it was given.
            self.go(self._used, activation, syntax, way=way)
        if activation.library and node.guard.what == "value":
            self._through_library(activation)
        if node.op in ("item", "float") and (uses := uses_of(activation, syntax)):
            self.current = Trail()
            self.tested[self._reads[key]] = (tuple(dict.fromkeys(uses.tests)), self.current)
            for point in uses.others:
                self._at(activation, point, WHOLE, copies=False)
        return self._reads[key]

    def _through_library(self, activation: Activation) -> None:
        """What a library read may be in what it gives the user, by ways that are not followed."""
        way = MANY
        for inner in activation.outward():
            for caller, where in inner.callers[:1]:
                if caller.library and isinstance(where, CodeFrame) and (around := loops_of(where)):
                    # The user gets nothing before this loop is over, so no step inside it depends on that.
                    span = span_of(around[0])
                    way = Way(many=True, ends=Loop(where.source.file, span.start[0], span.end[0]))
                if not caller.library:
                    call = caller.piece.calls.get(caller.syntax(where)) if caller.piece else None  # type: ignore[arg-type]
                    if call is not None and not (does := self._does(caller, call)) & Does.SHOWS:
                        self.to(caller, call.result, WHOLE, way)
                        self.to(caller, call.felt, WHOLE, way)
                        if does & Does.CHANGES_RECEIVER and may_keep(caller.meaning(call.receiver)):
                            self.to(caller, call.changes[call.receiver], WHOLE, way)
                    return

    def happen(self, activation: Activation, event: Event, part: Part) -> None:
        match event:
            case Used(syntax):
                self.go(self._used, activation, syntax)
            case Passed(call, None):
                self._chose_call(activation, call)
            case Passed(call, operand) if operand is not None:
                self._passed(activation, call, operand, part)
            case Assigned(name) | Changed(name):
                self.assigned(activation, name, part, isinstance(event, Changed))
                finished = (
                    activation.is_cell and activation is not self._running and _is_in_notebook(activation)
                )
                if activation.is_top and not activation.library and not finished:
                    self.named(name)
                if isinstance(event, Changed):
                    self._changed(activation, name, part)
                for caller, call in self._peeking.get(activation, ()):
                    self.go(self._given, caller, call, way=MANY)
                if not activation.library and activation.owner_of(name) is None:
                    self.go(self._unreadable, way=MANY)
            case Stored(attribute, in_place):
                self.go(self._unreadable, way=through(activation))
                self._stored(activation, attribute, part, in_place)
            case Chose(target, statement):
                self._chose_write(activation, target, statement)
            case Aimed(target, syntax) if not (part or activation.library):
                self._aimed(activation, target, syntax)
            case Provided(syntax, kinds, point):
                if (item := activation.meaning(syntax)) is not None and item.is_a(*kinds):
                    self.to(activation, point)
            case Left(name) if activation.is_cell:
                self.left(name, activation.position, part)
            case Exit.RETURNED:
                self._returned(activation, part)
            case Exit.RAISED:
                self._raised(activation)
            case Exit.THROWN if not activation.library:
                for caller, _, thrower in self._callers(activation):
                    if thrower is not None:
                        self.to(caller, thrower.thrown)
            # An attribute is followed by its name, whichever object has it.
            case Lost(site) if not activation.library and part[:1] != (Key.ATTRIBUTE,):
                maker = activation.meaning(getattr(site, "func", None))
                if not (maker and maker.is_a(type)):
                    self.end(self.reach.tensors)


def _is_in_notebook(cell: Activation) -> bool:
    return cell.code_frame is None or cell.code_frame.source.cell is not None


def _may_repeat(syntax: ast.AST, op: str) -> bool:
    """Whether one evaluation can read several times, as `max(a, b, c)` and `if a and b:` do."""
    test = getattr(syntax, "test", syntax)
    if isinstance(test, ast.Call):
        direct = getattr(test.func, "id", "len") in ("len", "int", "float", "bool")
        return not direct or (
            op in ("bool", "array", "index") and test is syntax and isinstance(test.func, ast.Attribute)
        )
    if isinstance(test, ast.Compare):
        return len(test.ops) > 1 or isinstance(test.ops[0], (ast.In, ast.NotIn))
    return not isinstance(test, (ast.Attribute, ast.Name, ast.Subscript))

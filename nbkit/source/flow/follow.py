"""From a recording's guards to where their numbers go: into calls and out of them, and to the recorded ops."""

from __future__ import annotations

import ast
import dis
import functools
import io
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType

import numpy as np
import torch

from nbkit.graph import primitives
from nbkit.graph.node import Guard, Node
from nbkit.graph.origin import Site
from nbkit.graph.trails import EVERYTHING, Followed, Loop, Needs, Trail, Way
from nbkit.source.files import Spot, notebook, span_of
from nbkit.source.flow import callees, disk
from nbkit.source.flow.activations import Activation, definitions_of
from nbkit.source.flow.callees import Does, may_be_tensor, may_keep
from nbkit.source.flow.calls import CallTree, attribute_of, bound_to
from nbkit.source.flow.checks import uses_of
from nbkit.source.flow.objects import Known, Sightings
from nbkit.source.flow.points import (
    WHOLE,
    Assigned,
    Call,
    Changed,
    Chose,
    Event,
    Exit,
    Key,
    Left,
    Lost,
    Move,
    Part,
    Passed,
    Provided,
    Stored,
    Used,
)
from nbkit.source.flow.spread import DIRECT, MANY, Spread, through
from nbkit.source.loops import loops_of
from nbkit.source.stack import Place


def follow(nodes: Sequence[Node], sightings: Sightings, spaces: Sequence[Mapping[str, object]]) -> list[Node]:
    """The same nodes, but that each guard knows where its number can go. `spaces` are today's variables."""
    reads = {_read_of(node): node for node in nodes if node.guard is not None}
    if not reads:
        return list(nodes)
    walk = _Follower(CallTree(nodes, sightings))
    trails = {key: walk.start(node) for key, node in reads.items()}
    walk.finish()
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
    spots = [
        spot for spot in getattr(node.site, "spots", ()) if not spot.source.library and not spot.source.lines
    ]
    return node.op == "bool" or any(
        step.opcode in dis.hasjrel
        or "SUBSCR" in step.opname
        or (step.opname == "RETURN_VALUE" and spot.function != "<module>")
        for spot in spots
        for step in dis.get_instructions(spot.code)
        if step.positions and (step.positions.lineno or 0) >= spot.line
    )


def _read_of(node: Node) -> tuple[Site, str, str | None]:
    assert node.guard is not None
    is_attribute = node.guard.what == "attribute"
    return (
        node.site,
        node.op if is_attribute or node.guard.what == "value" else "",
        node.args[1] if is_attribute else None,
    )


class _Follower(Spread):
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
        self._reads: dict[tuple[Activation, Spot, str, str | None], Trail] = {}

    def start(self, node: Node) -> Trail | None:
        """The trail of a read, or None if there is code around it whose source is not to be had."""
        position = self.tree.positions.get(node.site) if isinstance(node.site, Place) else None
        if position is None or node.guard is None:
            return None
        activation, spot = position
        syntax = activation.syntax(spot)
        if activation.piece is None or syntax is None:
            return None
        if (key := (activation, spot, *_read_of(node)[1:])) in self._reads:
            return self._reads[key]
        self.current = self._reads[key] = Trail(is_read=True)
        if node.guard.what == "attribute":
            self.go(self.attribute, node.args[1], type(node.args[0]), WHOLE, MANY, True, way=MANY)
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
                if caller.library and isinstance(where, Spot) and (around := loops_of(where)):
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
            case Lost(place) if not activation.library and part[:1] != (Key.ATTRIBUTE,):
                maker = activation.meaning(getattr(place, "func", None))
                if not (maker and maker.is_a(type)):
                    self.end(self.reach.tensors)

    # Recorded nodes.

    def _used(self, activation: Activation, syntax: ast.AST) -> None:
        for site in activation.sites_at.get(syntax, ()):
            self.reach.sites[site] = self.reach.sites.get(site) or Trail()
            self.end(self.reach.sites[site])
        for child in activation.called_at.get(syntax, ()):
            self.go(self._beneath, child)
            if not isinstance(syntax, ast.Call):
                self.go(self._fed, child)

    def _beneath(self, activation: Activation) -> None:
        for site in (site for sites in activation.sites.values() for site in sites):
            self.end(self.reach.sites.setdefault(site, Trail()))
        for child in _recorded_children(activation):
            self.go(self._beneath, child)

    def _unreadable(self) -> None:
        """Code whose source is not to be had may use any global and any attribute."""
        for caller, call in self.tree.peeking:
            self.go(self._given, caller, call)
        for activation in self.tree.activations:
            # A dataclass's `__init__` has no source either, and uses only its arguments.
            if (spot := activation.spot) and not (
                spot.source.library or spot.source.lines or spot.function == "__init__"
            ):
                self.go(self._beneath, activation)

    def _fed(self, activation: Activation) -> None:
        """Any of its arguments may hold the number."""
        if activation.library or activation.piece is None:
            for child in _recorded_children(activation):
                self.go(self._fed, child)
        else:
            for name in activation.piece.parameters:
                self.to(activation, activation.piece.initial[name])

    # Calls.

    def _is_direct(self, caller: Activation, call: Call, callee: Activation) -> bool:
        """Whether the callee gets the call's own arguments, and its result is the call's."""
        if callee.definition is None or (callee, call.syntax) in self.tree.handed:
            return False
        func = call.syntax.func
        if callee.is_module_call or callee.spot is None or (meant := caller.meaning(func)) is None:
            named = getattr(func, "attr", callee.definition.name) == callee.definition.name
            return callee.is_module_call or callee.spot is None or named
        return meant.code is not None or callee.definition.name in ("__init__", "__call__")

    def _passed(self, caller: Activation, call: Call, operand: ast.expr, part: Part) -> None:
        children = caller.called_at.get(call.syntax, [])
        own = [child for child in children if not child.library and self._is_direct(caller, call, child)]
        # The function itself depends on the number if a branch chose it.
        is_function = operand is call.syntax.func and part[:1] != (Key.ATTRIBUTE,)
        for child in own if operand is call.receiver or not is_function else ():
            assert child.piece is not None and child.definition is not None
            names = bound_to(caller, call, operand, child)
            spread = isinstance(operand, ast.Starred) or any(
                k.value is operand and not k.arg for k in call.syntax.keywords
            )
            for name in names:
                given = Move.STORE.apply(part, Key.ANY) if name in child.definition.packed else part
                self.to(
                    child, child.piece.initial[name], WHOLE if spread or len(names) > 1 else given or WHOLE
                )
        if own and not is_function and (caller, call.syntax) not in self.tree.guessed:
            return
        if not children and self._rearranged(caller, call, operand, part):
            return
        item = caller.meaning(operand)
        if part[:1] == (Key.ATTRIBUTE,) and (
            (item and item.is_a(torch.nn.Module, ModuleType))
            or any(child.is_module_call for child in children)
        ):
            # A module's code is on the stacks, where its attributes are followed one by one.
            return
        callee = caller.meaning(call.syntax.func)
        if callee is not None and callee.get() is len and Move.COUNT.apply(part) is None:
            return
        if operand is not call.receiver and self._kept_apart(caller, call, operand, part):
            return
        if self._does(caller, call) & Does.SHOWS:
            for file in (keyword.value for keyword in call.syntax.keywords if keyword.arg == "file"):
                is_buffer = (buffer := caller.meaning(file)) and buffer.is_a(io.StringIO)
                if file in call.changes and (is_buffer or isinstance(file, ast.Name)):
                    self.to(caller, call.changes[file])
            self._to_files(caller, disk.written_by(caller, call.syntax))
            # A progress bar hands out what it wraps.
            wraps = operand in call.syntax.args[:1] or (operand is call.receiver and not part)
            if wraps and not self._does(caller, call) & Does.RETURNS_NOTHING:
                self.to(caller, call.given)
                self.to(caller, call.result)
            return
        self.go(self._given, caller, call)
        if operand is not call.receiver:
            self.go(self._changes, caller, call, operand, part)

    def _rearranged(self, caller: Activation, call: Call, operand: ast.expr, part: Part) -> bool:
        """`enumerate`, `items` and their like hand on each element as it is."""
        if not part:
            return False
        if part[0] is Key.ATTRIBUTE:
            # That one is followed by its name.
            return attribute_of(caller, call, getattr, hasattr) is not None
        callee, holder, args = caller.meaning(call.syntax.func), caller.meaning(operand), call.syntax.args
        function, method = callee and callee.get(), getattr(call.syntax.func, "attr", None)
        if operand is not call.receiver or not (holder is None or holder.is_a(dict)):
            method = None
        element = part[1:]
        if method == "items" or (function is enumerate and operand in args[:1]):
            element = (1, *part[1:])
        elif function is zip and operand in args and not any(isinstance(arg, ast.Starred) for arg in args):
            element = (args.index(operand), *part[1:])
        elif method != "values" and not any(function is same for same in (list, tuple, reversed)):
            return method == "keys"
        self.to(caller, call.result, Move.STORE.apply(element, Key.ANY) or WHOLE)
        return True

    def _to_files(self, caller: Activation, writes: Iterable[disk.Access]) -> None:
        for write in () if caller.library else writes:
            self.go(self._in_file, write, way=MANY)

    def _in_file(self, write: disk.Access) -> None:
        for caller, call, read in self.tree.file_reads:
            if read.may_see(write):
                self.to(caller, call.result)

    def _kept_apart(self, caller: Activation, call: Call, operand: ast.expr, part: Part) -> bool:
        """`dict(loss=loss, top=number)` and a dataclass keep each argument under its own name."""
        callee, syntax = caller.meaning(call.syntax.func), call.syntax
        name = next((keyword.arg for keyword in syntax.keywords if keyword.value is operand), None)
        if callee is not None and callee.get() is dict and name:
            self.to(caller, call.result, Move.STORE.apply(part, name) or WHOLE)
            return True
        if callee is None or (fields := callees.fields_of(callee)) is None:
            return False
        if operand in syntax.args[: len(fields)] and not any(isinstance(a, ast.Starred) for a in syntax.args):
            name = fields[syntax.args.index(operand)]
        if name:
            self.go(self.attribute, name, callee.get(), part, through(caller), way=through(caller))
            self.to(caller, call.result, (Key.ATTRIBUTE,))
        return bool(name)

    def _given(self, caller: Activation, call: Call) -> None:
        self.to(caller, call.given)
        does = self._does(caller, call)
        if not does & Does.APPENDS:
            self.to(caller, call.felt)
        if call.syntax not in caller.ops and not does & Does.RETURNS_NOTHING:
            self.to(caller, call.result)
        for child in caller.called_at.get(call.syntax, ()):
            self.go(self._fed, child)

    def _changes(self, caller: Activation, call: Call, given: ast.expr | None, part: Part) -> None:
        """The call may keep the number in one of its operands. With none `given`, that it was called at all."""
        does, receiver = self._does(caller, call), caller.meaning(call.receiver)
        if call.syntax in caller.ops:
            return
        if (callee := caller.meaning(call.syntax.func)) and callee.get() is exec:
            self.end(self.reach.tensors)
        self._to_files(caller, disk.written_by(caller, call.syntax))
        if not caller.library and (target := attribute_of(caller, call, setattr)):
            self._stored(caller, target, WHOLE, in_place=False)
            if target.value in call.changes:
                self.to(caller, call.changes[target.value], (Key.ATTRIBUTE,))
            return
        for out in (keyword.value for keyword in call.syntax.keywords if keyword.arg == "out"):
            if out in call.changes:
                self.to(caller, call.changes[out])
        if does & Does.APPENDS:
            stored = Move.STORE.apply(part, Key.ANY) if given else WHOLE
            self.to(caller, call.changes[call.receiver], stored or WHOLE)
        elif does & Does.CHANGES_RECEIVER and not (caller.library and caller.called_at.get(call.syntax)):
            # `random.seed` changes a generator that its module holds.
            hidden = receiver and receiver.is_a(ModuleType) and "random" in callees.package_of(receiver)
            written = does & Does.WRITES_TENSORS and receiver and receiver.is_a(torch.Tensor)
            if hidden or written or may_keep(receiver):
                self.to(caller, call.changes[call.receiver], WHOLE, through(caller))
        for operand in call.arguments if does & Does.CHANGES_ARGUMENTS and not caller.library else ():
            item = caller.meaning(operand)
            written = does & Does.WRITES_TENSORS and given and operand in call.syntax.args[:1]
            if operand in call.changes and operand is not given and (may_keep(item) or written):
                is_module = item is not None and item.is_a(torch.nn.Module)
                self.to(caller, call.changes[operand], (Key.ATTRIBUTE,) if is_module else WHOLE)
        for name, kind in _attributes_set_by(caller, call):
            self.go(self.attribute, name, kind, WHOLE, through(caller), way=through(caller))

    def _chose_call(self, caller: Activation, call: Call) -> None:
        children = caller.called_at.get(call.syntax, [])
        own = [child for child in children if not child.library and child.piece]
        for child in own:
            self.to(child, child.piece.entry)  # type: ignore[union-attr]
        if any(self._is_direct(caller, call, child) and not child.is_module_call for child in own):
            return
        does = self._does(caller, call)
        self.go(self._changes, caller, call, None, WHOLE)
        if any(keyword.arg in ("out", "inplace") for keyword in call.syntax.keywords):
            does |= Does.WRITES_TENSORS
        if caller.library:
            # Only what is known to be torch's: most of a framework's calls are its own business.
            subject = caller.meaning(call.receiver)
            certain = subject is not None and callees.package_of(subject).startswith("torch")
            if certain and does & (Does.WRITES_TENSORS | Does.CHANGES_STATE):
                self.end(self.reach.library_state)
        elif does & Does.WRITES_TENSORS and self._is_update(caller, call.syntax):
            self.end(self.reach.state)
        elif does & Does.WRITES_TENSORS:
            is_method = (receiver := caller.meaning(call.receiver)) and receiver.is_a(torch.Tensor)
            self._writes(caller, call.receiver if is_method and not call.syntax.keywords else None)
        elif does & Does.CHANGES_STATE:
            self.end(self.reach.state)

    def _chose_write(self, activation: Activation, target: ast.expr, statement: ast.AST | None) -> None:
        """`t += 1`, `t[0] = 1` and `t.grad = None` are ops, which the recording lacks if they did not run."""
        item = activation.meaning(target)
        holder = activation.meaning(getattr(target, "value", None))
        if isinstance(target, ast.Name):
            writes = may_be_tensor(item)
        else:
            writes = may_be_tensor(holder) or (item is not None and item.is_a(torch.Tensor))
        if activation.library:
            if any(known and known.is_a(torch.Tensor) for known in (item, holder)):
                self.end(self.reach.library_state)
        elif writes and self._is_update(activation, target, statement):
            self.end(self.reach.state)
        elif writes:
            self._writes(activation, target)
        elif (
            holder is not None
            and holder.is_a(torch.nn.Module)
            and (item is None or item.is_a(torch.nn.Module))
        ):
            self.end(self.reach.state)

    def _is_update(self, activation: Activation, *syntax: ast.AST | None) -> bool:
        sites = [site for part in filter(None, syntax) for site in activation.sites_at.get(part, ())]
        return not self.tree.updating.isdisjoint(sites)

    def _writes(self, activation: Activation, target: ast.expr | None) -> None:
        assert activation.piece is not None
        while (
            isinstance(target, ast.Subscript)
            and (item := activation.meaning(target.value))
            and item.is_a(torch.Tensor)
        ):
            target = target.value
        if activation.is_cell and isinstance(target, ast.Name):
            # The graph knows every tensor that an op gave this name, but not those of `t = other`.
            sources = activation.piece.bindings.get(target.id, ())
            if all(source in activation.ops or isinstance(source, ast.AugAssign) for source in sources):
                return self.end(self.reach.written.setdefault(target.id, Trail()))
        self.end(self.reach.tensors)

    def _does(self, caller: Activation, call: Call) -> Does:
        func = call.syntax.func
        given = [caller.meaning(argument) for argument in call.arguments]
        return callees.does(
            caller.meaning(func), getattr(func, "attr", None), caller.meaning(call.receiver), given
        )

    # Out of a piece.

    def _callers(self, activation: Activation) -> Iterator[tuple[Activation, ast.AST, Call | None]]:
        for caller, where in activation.callers:
            if caller.piece is None or (syntax := caller.syntax(where)) is None:
                self.end(self.reach.tensors)
            else:
                yield caller, syntax, caller.piece.calls.get(syntax)

    def _returned(self, activation: Activation, part: Part) -> None:
        if activation.is_traced:
            self.end(self.reach.result)
            return
        assert activation.definition is not None
        if activation.definition.is_decorated(
            functools.cache, functools.lru_cache, functools.cached_property
        ):
            # Later calls return it without running.
            self.go(
                self._foreign, activation.definition.name, activation.position, WHOLE, way=through(activation)
            )
            self.go(self.attribute, activation.definition.name, None, WHOLE, MANY, way=through(activation))
        if activation.spot and activation.definition.body in self.tree.generators:
            self.go(self._yielded, activation.definition.body, part, way=MANY)
            return
        for caller, syntax, call in self._callers(activation):
            assert caller.piece is not None and activation.piece is not None
            if call is not None and (holder := caller.meaning(call.receiver)) and holder.is_a(list):
                # It is the key of a `sort`.
                self.go(self._changes, caller, call, None, WHOLE, way=MANY)
            if call is not None and (activation, syntax) in self.tree.handed:
                self.go(self._given, caller, call, way=MANY)
                continue
            resumed = activation.piece.yields and activation.spot is not None
            if call is None:
                direct = isinstance(syntax, ast.For) and not isinstance(syntax.iter, ast.Call)
                exact = direct or isinstance(syntax, (ast.Attribute, ast.Subscript))
            else:
                exact = self._is_direct(caller, call, activation) and not resumed
            for point in caller.piece.read_at[syntax]:
                self.to(caller, point, part if exact else WHOLE, DIRECT if exact else MANY)
            if not exact:
                self.go(self._used, caller, syntax, way=MANY)

    def _yielded(self, function: ast.AST, part: Part) -> None:
        """Wherever its items are taken, they are in the generator that a call made."""
        for activation in self.tree.generators[function]:
            self._returned(activation, part)

    def _raised(self, activation: Activation) -> None:
        """A check that fails stops its callers too. A layer's check is taken to spoil just that layer's result."""
        if activation.is_module_call or activation.is_traced:
            self._returned(activation, WHOLE)
        elif not activation.library or activation.in_module or _is_torchs(activation):
            for caller, syntax, call in self._callers(activation):
                if call is not None:
                    self.to(caller, call.raised)
                    self.go(self._used, caller, syntax)

    def _changed(self, activation: Activation, name: str, part: Part) -> None:
        """The object may be the caller's, or one that a callee still has, or an array that a tensor shares."""
        assert activation.piece is not None
        self._changed_argument(activation, name, part)
        if name in _with_defaults(activation) and not activation.library and part[:1] != (Key.ATTRIBUTE,):
            self.go(self._in_default, activation.piece.body, name, part, way=MANY)
        for source in () if activation.library else activation.piece.bindings.get(name, ()):
            self._to_files(activation, disk.opened_by(activation, source))
            if call := activation.piece.calls.get(source):  # type: ignore[arg-type]
                self._changed_original(activation, call, part)
            for child in activation.called_at.get(source, ()):
                if not child.library and child.piece is not None and part[:1] != (Key.ATTRIBUTE,):
                    self.to(child, child.piece.handed_back, part, MANY)
        if (item := activation.meaning(ast.Name(name))) is None or item.is_a(np.ndarray):
            self.go(self._in_arrays, way=through(activation))

    def _changed_original(self, caller: Activation, call: Call, part: Part) -> None:
        """A view of an array is that array, and a copy of a container has the same elements."""
        for operand, change in call.changes.items():
            if (item := caller.meaning(operand)) is None:
                continue
            is_view = operand is call.receiver and item.is_a(np.ndarray) and callees.may_view(call.syntax)
            if is_view or (len(part) > 1 and Key.ATTRIBUTE not in part and item.is_a(list, dict)):
                assert caller.piece is not None
                self.to(caller, change, WHOLE if is_view else part)
                if isinstance(operand, ast.Name):
                    self.to(caller, caller.piece.anytime[operand.id], WHOLE if is_view else part, MANY)

    def _in_default(self, function: ast.AST, name: str, part: Part) -> None:
        for activation in self.tree.mentioning.get(name, ()):
            if not activation.library and activation.piece and activation.piece.body is function:
                self.to(activation, activation.piece.initial[name], part)

    def _in_arrays(self) -> None:
        for site in self.tree.array_writes:
            self.end(self.reach.sites.setdefault(site, Trail()))

    def _changed_argument(self, activation: Activation, name: str, part: Part) -> None:
        if activation.piece is None or name not in activation.piece.parameters or _only_shows(activation):
            return
        for caller, _, call in self._callers(activation):
            if caller.library and part[:1] == (Key.ATTRIBUTE,):
                continue
            for operand, change in call.changes.items() if call else ():
                assert call is not None and activation.definition is not None
                direct = self._is_direct(caller, call, activation)
                if (
                    name in bound_to(caller, call, operand, activation)
                    if direct
                    else operand is not call.receiver
                ):
                    builds = activation.definition.name == "__init__" and operand is call.syntax.func
                    self.to(caller, call.result if builds else change, part, through(activation))

    def _stored(self, activation: Activation, attribute: ast.Attribute, part: Part, in_place: bool) -> None:
        owner = activation.meaning(attribute.value)
        if _only_shows(activation) or (owner is not None and callees.shows(owner)):
            return
        kind = owner.kind if owner and not owner.is_a(type) else None
        self.go(self.attribute, attribute.attr, kind, part, through(activation), way=through(activation))
        if in_place and not activation.library:
            self.shared((attribute.attr, True), activation.position, part)
            if part[:1] != (Key.ATTRIBUTE,):
                self.go(self._in_sources, attribute.attr, part, way=MANY)
        if kind is ModuleType and not activation.library:
            self.go(self._foreign, attribute.attr, activation.position, part, way=MANY)

    def _in_sources(self, attribute: str, part: Part) -> None:
        """After `self.log = log`, what is put into the attribute is in the variable."""
        for activation in self.tree.keeping.get(attribute, ()):
            assert activation.piece is not None
            for name in activation.piece.kept_in[attribute]:
                self.to(activation, activation.piece.changed[name], part)


def _with_defaults(activation: Activation) -> list[str]:
    """The parameters whose default is a list or a dict, which all calls share."""
    args = getattr(activation.piece and activation.piece.body, "args", None)
    if args is None:
        return []
    pairs = [
        *zip((args.posonlyargs + args.args)[::-1], args.defaults[::-1]),
        *zip(args.kwonlyargs, args.kw_defaults),
    ]
    return [arg.arg for arg, default in pairs if isinstance(default, (ast.List, ast.Dict, ast.Call))]


def _recorded_children(activation: Activation) -> Iterator[Activation]:
    return (child for children in activation.children.values() for child in children)


def _is_in_notebook(cell: Activation) -> bool:
    return cell.spot is None or cell.spot.source.cell is not None


def _is_torchs(activation: Activation) -> bool:
    return activation.spot is not None and activation.spot.package.startswith("torch.")


def _only_shows(activation: Activation) -> bool:
    return activation.spot is not None and callees.is_showing(activation.spot.package)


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


def _attributes_set_by(caller: Activation, call: Call) -> Iterator[tuple[str, type]]:
    """The attributes that a library's method assigns on a module, such as a setter for a temperature."""
    callee: Known | None = caller.meaning(call.syntax.func)
    if caller.library or callee is None or callee.code is None or callee.owner is None:
        return
    if callee.owner.is_a(torch.nn.Module):
        for definition in definitions_of(callee.code, callee.code.co_filename):
            for node in ast.walk(definition.body):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    yield node.attr, callee.owner.kind

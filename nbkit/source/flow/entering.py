"""A number on its way into recorded ops, calls and objects."""

from __future__ import annotations

import ast
import io
from collections.abc import Iterable, Iterator
from types import ModuleType

import torch

from nbkit.graph.trails import Trail
from nbkit.source.flow import callees, disk
from nbkit.source.flow.activations import Activation, definitions_of
from nbkit.source.flow.callees import Does, may_be_tensor, may_keep
from nbkit.source.flow.calls import attribute_of, bound_to
from nbkit.source.flow.objects import Known
from nbkit.source.flow.points import (
    WHOLE,
    Call,
    Key,
    Move,
    Part,
)
from nbkit.source.flow.spread import MANY, Spread, through


class Entering(Spread):
    # Recorded nodes.

    def _used(self, activation: Activation, syntax: ast.AST, but: Activation | None = None) -> None:
        for site in activation.sites_at.get(syntax, ()):
            self.reach.sites[site] = self.reach.sites.get(site) or Trail()
            self.end(self.reach.sites[site])
        for child in (child for child in activation.called_at.get(syntax, ()) if child is not but):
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
            if (frame := activation.code_frame) and not (
                frame.source.library or frame.source.lines or frame.function == "__init__"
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
        if callee.is_module_call or callee.code_frame is None or (meant := caller.meaning(func)) is None:
            named = getattr(func, "attr", callee.definition.name) == callee.definition.name
            return callee.is_module_call or callee.code_frame is None or named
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
            is_target = does & Does.WRITES_TENSORS and given and operand in call.syntax.args[:1]
            if operand in call.changes and operand is not given and (may_keep(item) or is_target):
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
            targets = {keyword.arg: keyword.value for keyword in call.syntax.keywords}
            first = (
                call.receiver
                if is_method
                else next(iter(call.syntax.args), None)
                if "inplace" in targets
                else None
            )
            self._writes(caller, targets.get("out", first))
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

    def _aimed(self, activation: Activation, target: ast.expr, syntax: ast.AST) -> None:
        """Another number could send a recorded write to another tensor."""
        if self.tree.writing.isdisjoint(activation.sites_at.get(syntax, ())):
            return
        call = activation.piece.calls.get(syntax) if activation.piece else None
        is_operand = call and target in call.syntax.args and may_be_tensor(activation.meaning(call.receiver))
        if is_operand or not may_be_tensor(activation.meaning(target)):
            return
        if not (isinstance(target, ast.Name) and _is_own(activation, target.id)):
            self._writes(activation, target)
        if activation.is_cell and isinstance(target, ast.Name):
            self.go(self._in_aliases, target.id)

    def _in_aliases(self, name: str) -> None:
        """Any cell may have made this variable another name for any tensor."""
        for cell in self.tree.mentioning.get(name, ()):
            if cell.is_cell and not _holds_results(cell, name):
                self.end(self.reach.tensors)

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
        if not isinstance(target, ast.Name):
            self.end(self.reach.tensors)
        elif activation.is_cell and _holds_results(activation, target.id):
            self.end(self.reach.written.setdefault(target.id, Trail()))
        elif activation.in_module and _is_own(activation, target.id):
            # As in `out += identity`: a layer's write to a result of its own changes just that layer's result.
            self.to(activation, activation.piece.returned)
        else:
            self.end(self.reach.tensors)

    def _does(self, caller: Activation, call: Call) -> Does:
        func = call.syntax.func
        given = [caller.meaning(argument) for argument in call.arguments]
        return callees.does(
            caller.meaning(func), getattr(func, "attr", None), caller.meaning(call.receiver), given
        )

    # Objects.

    def _stored(self, activation: Activation, attribute: ast.Attribute, part: Part, in_place: bool) -> None:
        owner = activation.meaning(attribute.value)
        if only_shows(activation) or (owner is not None and callees.shows(owner)):
            return
        if owner is not None and owner.is_a(torch.optim.Optimizer) and not activation.library:
            # It is the rate of every later step.
            self.end(self.reach.state)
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


def _holds_results(activation: Activation, name: str) -> bool:
    """Whether only ops and layers assign this variable. The graph knows their results, but not `t = other`."""
    sources = activation.piece.bindings.get(name, ()) if activation.piece else ()
    return all(_is_result(activation, source) for source in sources)


def _is_result(activation: Activation, source: ast.AST | None) -> bool:
    if source in activation.ops or isinstance(source, (ast.AugAssign, ast.BinOp, ast.Constant)):
        return True
    while isinstance(source, (ast.Starred, ast.Attribute)):
        source = source.value
    if not isinstance(source, ast.Call):
        return False
    callee = activation.meaning(source.func)
    if callee is None or callee.is_a(torch.nn.Module):
        return callee is not None or any(
            child.is_module_call for child in activation.called_at.get(source, ())
        )
    # Such as `torch.from_numpy`, which leaves an input and no op.
    return callee.owner is None and callees.package_of(callee).startswith(("torch", "nbkit"))


def _is_own(activation: Activation, name: str) -> bool:
    """Whether a function's variable holds only what that function computed."""
    assert activation.piece is not None
    assigned = any(
        not isinstance(source, ast.AugAssign) for source in activation.piece.bindings.get(name, ())
    )
    return (
        assigned and activation.owner_of(name) is activation.piece.body and _holds_results(activation, name)
    )


def _recorded_children(activation: Activation) -> Iterator[Activation]:
    return (child for children in activation.children.values() for child in children)


def only_shows(activation: Activation) -> bool:
    return activation.code_frame is not None and callees.is_showing(activation.code_frame.package)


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

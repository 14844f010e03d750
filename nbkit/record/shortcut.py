"""The commonest calls of immediate mode, with less work.

`Immediate.compute` handles every op, and is the one to read. Once it has seen what a function does,
this makes the same nodes for its next calls, and hands back whatever is unusual about one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from sys import _getframe
from types import EllipsisType, FrameType
from typing import Any
from weakref import ref

import torch
from torch import float32, get_default_dtype, is_grad_enabled

from nbkit.compat import any_autocast, is_alias, is_profiling, is_view, next_sequence, version_counter
from nbkit.graph.live import LiveRole, Tracked
from nbkit.graph.node import USUAL, Kind, Node, Value, new_memory
from nbkit.graph.ops import KNOWN, Family, Op, Role, describe, first_argument
from nbkit.graph.packed import SMALL
from nbkit.graph.structure import leaves
from nbkit.observe.budget import RECENT, let_go
from nbkit.observe.finite import CAN_BE_NAN, is_finite, probe
from nbkit.observe.watch import QUEUE
from nbkit.record.builder import NO_GRAD, PLAIN, Operands, ambient
from nbkit.record.immediate import Immediate
from nbkit.record.recording import Recording
from nbkit.source.stack import CodeSite

Template = tuple[Any, ...]

_new = object.__new__
_CPU = torch.device("cpu")
_NO_OPTIONS: dict[str, Any] = {}
# Options with which a simple op is no longer simple.
_SPECIAL_OPTIONS = frozenset(["requires_grad", "device", "out"])
_UNUSUAL = object()
_GUARD = Kind.GUARD


def _make_room(kind: type, names: str) -> None:
    """Python stores an attribute compactly only if one of the class's first instances had it."""
    item: object = _new(kind)
    for name in names.split():
        setattr(item, name, None)


_make_room(
    Node, "op func args kwargs result site scope ambient repeat kind writes resets optional guard quiet"
)
_make_room(Value, "shape dtype device requires_grad site memory tracked name contiguous live")
_make_room(Tracked, "held weak version kept large examples sequence kept_gradient packed borrowed passed")


@dataclass(slots=True)
class Way:
    """How the calls of one function are recorded."""

    op: Op
    # It writes its first argument.
    writes: bool = False
    # It has been seen to share an operand's memory without being a view, as `detach` does.
    aliases: bool = False
    detaches: bool = False
    casts: bool = False
    # Whether it draws, or what else it writes, depends on its arguments.
    depends: bool = False
    # The method that takes its calls, unless they run an op.
    special: Callable[..., Any] | None = None


# For each function that the full path has seen.
WAYS: dict[Any, Way] = {}


class Shortcut(Immediate):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.watch, self.table, self._later = recording.watch, self.tracker.table, recording.budget.later
        # Set by `_template_of`: whether it met an operand that is too large to keep.
        self._large = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None, depth: int = 1
    ) -> Any:
        __tracebackhide__ = True
        if (way := WAYS.get(func)) is None:
            return self._first_time(func, args, kwargs, _getframe(depth))
        if way.special is not None:
            return way.special(self, func, args, kwargs, _getframe(depth))
        if any_autocast() or get_default_dtype() is not float32:
            return self.dispatch(func, args, kwargs, _getframe(depth))
        items, writes = args, way.writes
        if kwargs:
            if not _SPECIAL_OPTIONS.isdisjoint(kwargs):
                return self.dispatch(func, args, kwargs, _getframe(depth))
            writes = writes or kwargs.get("inplace")
            if not PLAIN.issuperset(map(type, kwargs.values())):
                items = (*args, *kwargs.values())

        # The operands: plain numbers, and known tensors that nothing has changed.
        table = self.table
        template: Template = ()
        large = False
        for item in items:
            if type(item) in PLAIN:
                pass
            elif (
                (value := table.get(id(item))) is not None
                and (slot := value.tracked).examples is None
                and (
                    slot.held is item
                    or (
                        (slot.kept is item or (slot.weak is not None and slot.weak() is item))
                        and slot.version is not None
                        and slot.version == item._version  # type: ignore[union-attr]
                    )
                )
            ):
                item, large = value, large or slot.large
            else:
                self._large = large
                item, large = self._template_of(item), self._large
                if item is _UNUSUAL:
                    return self.dispatch(func, args, kwargs, _getframe(depth))
            template += (item,)
        recording = self.recording
        stack = recording.stack
        site = stack.site(_getframe(depth))
        op = way.op
        if (
            site.tags
            or (way.depends and _has_effects(op, args, kwargs or {}))
            or (writes and not (args and type(template[0]) is Value))
            or (self.reads.waiting and self.reads.watches(template))
        ):
            return self.dispatch(func, args, kwargs, _getframe(depth))

        # Calling the constructors of the node and its value would take a tenth of the time.
        node = _new(Node)
        node.op, node.func, node.site = op.name, func, site
        node.args, node.kwargs, node.result = template, kwargs or _NO_OPTIONS, None
        if items is not args:
            node.args, node.kwargs = template[: len(args)], dict(zip(kwargs, template[len(args) :]))
        node.scope = stack.scope
        node.repeat = repeat = site.count
        site.count = repeat + 1
        node.ambient = USUAL if (grad := is_grad_enabled()) else NO_GRAD
        if writes:
            self.note_writes(node, template[:1])
            self.before_write(node, template)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            self.fail(node, error, self._operands(items))
            raise
        if writes and self._wrote_state(node, args[0], result, site):
            return result

        # The result: one tensor on the CPU, which is new or lies in the first operand's memory.
        watch = self.watch
        try:
            # Sparse, nested and inference tensors raise here, and so does a tuple.
            shape, version, size = result.shape, result._version, result.nbytes
            usual, same = result.is_cpu, False
            for item in items:
                if item is result:
                    same = True
            if view := same or is_view(result) or way.aliases:
                base = template[0]
                if same:
                    usual = usual and result is items[0] and self._is_renewed(node, base, result)
                else:
                    usual = usual and is_alias(items[0], result)
                usual = usual and not (watch.troubled and watch.spoiled(base))
            elif writes:
                usual = False
        except (AttributeError, RuntimeError, TypeError):
            usual = False
        if usual:
            dtype, tracked = result.dtype, (grad or view) and result.requires_grad
            # A view holds nothing that its base did not.
            checked = dtype in CAN_BE_NAN and (writes or not view)
            if (tracked or size > SMALL) and is_profiling():
                usual = False
            elif not checked:
                large = view and base.tracked.large
            elif size > SMALL:
                usual = is_finite(probe(result))
            elif large:
                # Its check cannot wait, since a report would need that operand.
                usual = False
        if not usual:
            return self.record(node, self._operands(items), result, site)
        value = node.result = _new(Value)
        value.shape, value.dtype, value.device, value.requires_grad = shape, dtype, _CPU, tracked
        slot = value.tracked = _new(Tracked)
        slot.held = slot.weak = slot.kept = slot.examples = None
        slot.large = False
        value.site, value.memory, slot.version = site, base.memory if view else new_memory(), version
        if view:
            value.contiguous = base.contiguous if same or way.detaches else result.is_contiguous()
            if same:
                self._renew(node, base, value)
        if type(name := site.target) is str:
            value.name = name
            if site.target_is_top:
                self.tracker.names[name] = value
        recording.nodes.append(node)
        # Only now that it is whole and has its node: an interrupt can come after any call.
        table[id(result)] = value
        if tracked:
            slot.weak, slot.sequence = ref(result), next_sequence()
            if watch.trainings.due:
                watch.trainings.saw(node, value, result)

        # What `Watch.saw` does.
        if size > SMALL or large:
            slot.weak, slot.large = ref(result), True
            watch.churn(0 if view else size)
        else:
            if view and base.tracked.kept is None and base.tracked.packed is None:
                slot.weak, slot.borrowed = ref(result), True
                watch.at_hand.append(result)
                if checked:
                    watch.unchecked[shape].append(result.detach() if tracked else result)
                    watch.waiting.append(node)
                elif len(watch.at_hand) >= QUEUE:
                    watch.check()
            else:
                slot.kept = kept = result.detach() if tracked else result
                if repeat:
                    later = self._later
                    later.append(value)
                    if len(later) > RECENT:
                        let_go(later.popleft())
                else:
                    watch.budget.first.append(value)
                if checked:
                    watch.unchecked[shape].append(kept)
                watch.waiting.append(node)
            if len(watch.waiting) >= QUEUE:
                watch.check()
        if len(recording.nodes) > recording.limit:
            recording.forget()
        return result

    def _template_of(self, item: Any) -> Any:
        """What stands for an argument in a node, or `_UNUSUAL`."""
        kind = type(item)
        if kind in PLAIN or kind is EllipsisType:
            return item
        if kind is tuple or kind is list or kind is torch.Size:
            if PLAIN.issuperset(map(type, item)):
                return item if kind is not list else item.copy() if len(item) < QUEUE else _UNUSUAL
            inner = [*map(self._template_of, item)]
            return _UNUSUAL if _UNUSUAL in inner else kind(inner)
        if kind is slice:
            return item if PLAIN.issuperset(map(type, (item.start, item.stop, item.step))) else _UNUSUAL
        if (value := self.table.get(id(item))) is None:
            return _UNUSUAL
        slot = value.tracked
        if slot.ref() is not item or slot.examples is not None:
            return _UNUSUAL
        if slot.held is None and (slot.version is None or slot.version != version_counter(item)):
            if slot.version is None or not value.is_weight:
                return _UNUSUAL
            slot.version = version_counter(item)
        self._large = self._large or slot.large
        return value

    def _operands(self, items: Any) -> Operands:
        return {self.table[id(tensor)]: tensor for tensor in leaves(items, torch.Tensor)}

    # Results that are an operand. `NodeBuilder.adopt` has the rules.

    def _wrote_state(self, node: Node, tensor: torch.Tensor, result: Any, site: CodeSite) -> bool:
        """Add the node, if it wrote a weight or set its gradient: that makes no new value."""
        state = node.args[0]
        if (result is not None and result is not tensor) or not state.is_weight:
            return False
        if node.writes[0] == state.memory:
            was = state.shape, state.dtype, state.device, state.requires_grad
            if state.tracked.version is None or was != (
                tensor.shape,
                tensor.dtype,
                tensor.device,
                tensor.requires_grad,
            ):
                return False
            state.tracked.version = version_counter(tensor)
        if node.ambient is NO_GRAD:
            node.ambient = ambient()
        self.tracker.written.add(node.writes[0])
        self.recording.append(node)
        if site.target is not None:
            self.tracker.name_result(site.target, result, site.target_is_top)
        return True

    def _is_renewed(self, node: Node, operand: Value, tensor: torch.Tensor) -> bool:
        """Whether an op that returned its operand plainly makes a new value of it."""
        if operand.live is not None or (node.ambient is NO_GRAD and torch.is_inference_mode_enabled()):
            return False
        slot = operand.tracked
        if node.writes:
            return (
                slot.borrowed or slot.kept is not None or slot.large
            ) and operand.requires_grad == tensor.requires_grad
        return node.func not in slot.passed and not WAYS[node.func].casts

    def _renew(self, node: Node, old: Value, new: Value) -> None:
        if node.writes:
            self.tracker.written.add(old.memory)
        else:
            new.tracked.passed = (*old.tracked.passed, node.func)
        self.tracker.inherit_name(old, new)

    # Calls that run no op.

    def _ignore(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        __tracebackhide__ = True
        return func(*args, **kwargs) if kwargs else func(*args)

    def _read(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """A read of sizes or of a type. If its line has read the same before, it gets that guard again."""
        __tracebackhide__ = True
        if kwargs or not args or type(value := self._template_of(tensor := args[0])) is not Value:
            return self.dispatch(func, args, kwargs, caller)
        recording = self.recording
        stack = recording.stack
        site, nodes = stack.site(caller), recording.nodes
        try:
            result = func(*args)
            read = func, args[1:], result, tensor.shape, value.live and value.live.role
        except Exception:
            read = None
        if read is None or site.tags or (len(args) > 1 and type(args[1]) is not int):
            return self.dispatch(func, args, kwargs, caller)
        if (last := site.last_read) is None or last[0] != read:
            newest = nodes[-1] if nodes else None
            result = self.dispatch(func, args, kwargs, caller)
            if not nodes or (made := nodes[-1]) is newest:
                site.last_read = read, None
            elif made.kind is Kind.GUARD and made.args[0] is value:
                site.last_read = read, (made.op, made.func, made.args[1:], made.guard, made.quiet)
        elif last[1] is not None:
            node = _new(Node)
            node.op, node.func, rest, node.guard, node.quiet = last[1]
            node.args, node.kwargs, node.result, node.site = (value, *rest), _NO_OPTIONS, None, site
            node.kind, node.scope, node.ambient, node.repeat = _GUARD, stack.scope, USUAL, 0
            nodes.append(node)
            if len(nodes) > recording.limit:
                recording.forget()
        return result

    def _gradient(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """`tensor.grad`, where there is one. `Autograd.gradient` has the other cases."""
        __tracebackhide__ = True
        if type(of := self._template_of(tensor := args[0])) is not Value or not of.is_weight:
            return self.dispatch(func, args, kwargs, caller)
        stack = self.recording.stack
        site = stack.site(caller)
        if site.tags or site.tail.clears_gradient or not tensor.is_leaf or tensor.grad is None:
            return self.dispatch(func, args, kwargs, caller)
        node = Node("grad", func, (of,), _NO_OPTIONS, None, site)
        node.ambient, node.scope, node.repeat = ambient(), stack.scope, site.count
        site.count += 1
        gradient = self.gradient(node, tensor, of)
        self.autograd.add_gradient(node, gradient, site)
        return gradient

    # Learning from the full path.

    def _first_time(self, func: Any, args: Any, kwargs: Any, caller: FrameType) -> Any:
        __tracebackhide__ = True
        op = describe(func)
        if op.role is not Role.COMPUTE:
            WAYS[func] = Way(op, special=_SPECIAL.get(op.role, Shortcut.dispatch))
        return self.dispatch(func, args, kwargs, caller)

    def record(
        self, node: Node, operands: Operands, result: Any, site: CodeSite, role: LiveRole | None = None
    ) -> Any:
        node.ambient = ambient() if node.ambient is NO_GRAD else node.ambient
        super().record(node, operands, result, site, role)
        if (way := WAYS.get(node.func)) is None and role is None and (way := _way_for(node)) is not None:
            WAYS[node.func] = way
        if way is not None and type(value := node.result) is Value and not node.writes:
            for operand, real in operands.items():
                if operand.memory == value.memory and real is not result and not is_view(result):
                    way.aliases = True
        return result


_SPECIAL = {
    Role.IGNORE: Shortcut._ignore,
    Role.SIZE: Shortcut._read,
    Role.LAYOUT: Shortcut._read,
    Role.GRADIENT: Shortcut._gradient,
}


def _way_for(node: Node) -> Way | None:
    op = KNOWN.get(node.func)
    if op is None or op.role is not Role.COMPUTE or node.opaque or op.name != node.op:
        return None
    if op.writes is first_argument:
        return Way(op, writes=True, depends=op.draws is not None)
    if Family.FROM_DATA in op.family or not node.outputs or node.op == "_make_dual":
        return None
    depends = op.draws is not None or op.writes is not None
    return Way(op, detaches=Family.DETACH in op.family, casts=Family.CAST in op.family, depends=depends)


def _has_effects(op: Op, args: Any, kwargs: Any) -> bool:
    if op.draws is not None and op.draws(args, kwargs):
        return True
    return op.writes not in (None, first_argument) and op.written(args, kwargs) is not None

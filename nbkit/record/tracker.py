"""Which value each real tensor is. A tensor that no node made becomes an input."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.live import Live, LiveRole, has_no_value
from nbkit.graph.node import Node, Value, input_node, lost_node
from nbkit.graph.origin import ModuleInfo, Run, Site
from nbkit.observe.budget import Budget
from nbkit.record import naming
from nbkit.record.holders import size_of
from nbkit.record.unseen import Exposed, Updates
from nbkit.source import syntax
from nbkit.source.stack import CodeSite


def new_value(tensor: torch.Tensor, site: Site) -> Value:
    shape: Any = (None,) * tensor.dim() if tensor.is_nested else tensor.shape
    return Value(shape, tensor.dtype, tensor.device, tensor.requires_grad, site)


def name_of(value: Value) -> str | None:
    return value.tracked.name or value.name


def rename(value: Value, name: str) -> None:
    if value.tracked.sealed:
        value.tracked.name = name
    else:
        value.name = name


class Tracker:
    def __init__(self, append: Callable[[Node], None], budget: Budget) -> None:
        self.append, self.budget = append, budget
        # By id, checked against `Value.ref`: Python reuses the id of a tensor that died.
        self.table: dict[int, Value] = {}
        self.names: dict[str, Value] = {}
        self.modules = naming.Modules()
        # The memories that recorded nodes wrote, to tell those writes from ones made out of sight.
        self.written: set[int] = set()
        # By memory: the tensors made from Python data that nothing has written yet.
        self.constants: dict[int, Live] = {}
        # Tensors that a hook or custom Function made and stored somewhere, with the site of that call.
        self.escaped: dict[int, tuple[weakref.ref[torch.Tensor], Site]] = {}
        # The bytes of all the state that has been seen.
        self.state_made = 0
        self._storages: dict[int, Value] = {}
        self._exposed = Exposed()
        self.updates = Updates()

    def begin(self, spaces: list[Mapping[str, Any]]) -> None:
        self._exposed.begin(item for space in spaces for item in list(space.values()))

    def expose(self, tensors: Any) -> None:
        for tensor in tensors:
            if (value := self.known(tensor)) is not None:
                self._exposed.add(value)

    def known(self, tensor: Any) -> Value | None:
        value = self.table.get(id(tensor))
        return value if value is not None and value.tracked.ref() is tensor else None

    def bind(self, tensor: torch.Tensor, value: Value) -> None:
        self.table[id(tensor)] = value
        if value.live is not None and value.live.role in ("parameter", "buffer"):
            # Held anyway, and a weak reference would make `torch.utils.swap_tensors` refuse it.
            value.tracked.held, value.tracked.weak = tensor, None
        else:
            value.tracked.weak = weakref.ref(tensor)
        value.tracked.version = compat.version(tensor)

    def rebind(self, tensor: torch.Tensor, old: Value, new: Value) -> None:
        """An op returned the tensor that it was given, which is a new value from now on."""
        new.memory, new.tracked.large = old.memory, old.tracked.large
        self.inherit_name(old, new)
        self.bind(tensor, new)

    def inherit_name(self, old: Value, new: Value) -> None:
        new.name = name = name_of(old)
        if name and self.names.get(name) is old:
            self.names[name] = new

    def restore_inputs(self, replaced: Run) -> None:
        """An input that this run wrote last is that input again, so that the next run needs no old node."""
        for first in self._storages.values():
            if first.live is None or first.live.role != "input" or first.live.constant:
                continue
            last = self.known(tensor := first.tracked.ref())
            if last is None or last.site.run is not replaced or last.memory != first.memory:
                continue
            types = [(v.shape, v.dtype, v.device, v.requires_grad) for v in (first, last)]
            if last is not first and types[0] == types[1]:
                self.names.update({name: first for name, value in self.names.items() if value is last})
                self.bind(tensor, first)

    def unbind(self, tensor: Any) -> None:
        if self.known(tensor):
            del self.table[id(tensor)]

    def value_of(self, tensor: torch.Tensor, site: CodeSite, module: ModuleInfo | None = None) -> Value:
        value = self.known(tensor)
        if value is None:
            return self.first_sight(tensor, site, module)
        if value.tracked.version is not None and (version := compat.version(tensor)) != value.tracked.version:
            if value.live is None and value.memory > 0 and value.memory not in self.written:
                # Changed while nothing was recorded, so no node makes what it holds now.
                now = self.first_sight(tensor, site, module)
                if now.live is not None:
                    now.live.behind = (value.tracked,)
                return now
            value.tracked.version = version
            value.tracked.keep(None)
        return value

    def first_sight(self, tensor: torch.Tensor, site: CodeSite, module: ModuleInfo | None = None) -> Value:
        if isinstance(tensor, compat.FakeTensor) and not hasattr(tensor, "has_no_value"):
            return self.lose(tensor, site, "it uses a tensor that escaped from a function run in graph mode")
        if compat.is_transformed(tensor):
            return self.lose(tensor, site, "it runs inside a function transform that was not recorded whole")
        if (escape := self.escaped.pop(id(tensor), None)) and escape[0]() is tensor:
            reason = (
                f"it uses a tensor that the call at {escape[1].source} made and stored, but did not return"
            )
            return self.lose(tensor, site, reason)
        if self._exposed.is_new(tensor) and (value := self._unseen_view(tensor, site)) is not None:
            return value
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        owner, name = self._whose(tensor, site, module, is_parameter)
        role: LiveRole
        if owner is not None or is_parameter:
            role = "parameter" if is_parameter else "buffer"
        else:
            role = "leaf" if tensor.requires_grad and tensor.is_leaf else "input"
        value = self.add_input(tensor, site, role, name)
        assert value.live is not None
        if owner is not None:
            self.seat(value, *owner[:2])
        elif role == "input" and syntax.built_unseen(site.own, name):
            self.mark_constant(value)
        elif role == "input":
            value.live.behind = self._exposed.behind(tensor, value)
        return value

    def _unseen_view(self, tensor: torch.Tensor, site: CodeSite) -> Value | None:
        """`torch.Tensor(t)` and `t.as_subclass(...)` make a view of `t` without any mode seeing it."""
        whole = None if hasattr(tensor, "has_no_value") else compat.base_of(tensor)
        if self.known(tensor) or whole is None:
            return None
        if (base := self.known(whole)) is None:
            if self._exposed.is_new(whole) or not tensor.is_set_to(whole):
                return None
            base = self.first_sight(whole, site)
        if (base.live and base.live.role != "input") or not tensor.is_set_to(whole):
            return None
        value = new_value(tensor, site)
        value.memory = base.memory
        self.bind(tensor, value)
        self.append(Node("as_subclass", torch.Tensor.as_subclass, (base, type(tensor)), {}, value, site))
        return value

    def _whose(
        self, tensor: torch.Tensor, site: CodeSite, module: ModuleInfo | None, is_parameter: bool
    ) -> tuple[tuple[ModuleInfo, str, str] | None, str | None]:
        """The module attribute that holds a tensor, or else the variable."""
        # `functional_call` puts the caller's tensors into the module for a moment.
        swapped = "functional_call" in site.tags
        owner = self.modules.owner_of(tensor, module) if module and not swapped else None
        if owner is not None and owner[2] != "attribute":
            return owner, None
        spaces = naming.namespaces()
        outside = [space for space in spaces if not isinstance(space.get("self"), torch.nn.Module)]
        name = naming.variable_of(tensor, outside, [frame.frozen.text for frame in site.own])
        if not swapped and (name is None or is_parameter):
            self.meet_modules(spaces)
            if owner := self.modules.owner_of(tensor, module):
                return owner, None
        return None, name or naming.variable_of(tensor, spaces)

    def mark_constant(self, value: Value) -> None:
        assert value.live is not None
        value.live.constant = True
        self.constants[value.memory] = value.live

    def preserve(self, memory: int, contents: torch.Tensor | None = None) -> None:
        """A constant is about to be written. Replays must start from what it holds now."""
        if (live := self.constants.pop(memory, None)) and (tensor := live.get()) is not None:
            live.tensor = tensor.detach().clone() if contents is None else contents
            self.budget.hold(live.tensor.nbytes, live)

    def add_input(self, tensor: torch.Tensor, site: Site, role: LiveRole, name: str | None) -> Value:
        if origin := getattr(tensor, "has_no_value", False) and tensor.value:  # type: ignore[attr-defined]
            value = Value(origin.shape, origin.dtype, origin.device, origin.requires_grad, site)
            value.tracked.examples, value.placeholder, value.tracked.vague = (
                origin.tracked.examples,
                origin.placeholder,
                origin.tracked.vague,
            )
        else:
            value = new_value(tensor, site)
        value.name = name
        self.make_live(tensor, value, role)
        self._share_memory(tensor, value)
        if origin and origin.placeholder:
            value.live = Live("placeholder", None)
        self.append(input_node(value, value.live))  # type: ignore[arg-type]
        return value

    def make_live(self, tensor: torch.Tensor, value: Value, role: LiveRole) -> Live:
        value.live = Live(role, tensor)
        self.bind(tensor, value)
        if role != "input":
            self.updates.watch(value)
            self.state_made += size_of(tensor)
        if role in ("input", "leaf") and not has_no_value(tensor):
            self.budget.hold(size_of(tensor), value.live)
        return value.live

    def lose(self, tensor: torch.Tensor, site: Site, reason: str) -> Value:
        value = new_value(tensor, site)
        self.bind(tensor, value)
        self.append(lost_node(value, site, reason))
        return value

    def promote(self, tensor: torch.Tensor, value: Value) -> Value:
        """Make a computed tensor state, because a module now keeps it as a buffer."""
        state = Value(value.shape, value.dtype, value.device, value.requires_grad, value.site)
        state.memory, state.tracked.examples, state.placeholder = (
            value.memory,
            value.tracked.examples,
            value.placeholder,
        )
        live = self.make_live(tensor, state, "buffer")
        live.created = True
        self.preserve(value.memory)
        node = Node("buffer", primitives.buffer, (value,), {}, state, value.site)
        if getattr(tensor, "has_no_value", False):
            tensor.value, live.pending, node.deferred = state, True, True  # type: ignore[attr-defined]
        self.append(node)
        return state

    def meet_modules(self, spaces: list[Mapping[str, Any]]) -> None:
        for space in spaces:
            for name, item in naming.variables(space):
                if issubclass(type(item), torch.nn.Module) and name != "self":
                    self.meet(item, name, by_user=True)

    def meet(self, root: torch.nn.Module, name: str, by_user: bool) -> None:
        """Name a module's state by its path."""
        for module, info in self.modules.add(root, name, by_user):
            for role, attribute, tensor in naming.tensors_of(module):
                value = self.known(tensor)
                # `deepcopy` fills in a module's buffers without assigning them.
                if value is not None and value.live is None and role == "buffer" and value.tracked.copied:
                    value = self.promote(tensor, value)
                if value is not None:
                    self.seat(value, info, attribute)

    def read_variables(self, spaces: list[Mapping[str, Any]]) -> None:
        """Give each recorded tensor the names of the variables that hold it now."""
        self.meet_modules(spaces)
        for space in spaces:
            found = [(n, v) for n, item in naming.variables(space) if (v := self.known(item)) is not None]
            held = {(name, value) for name, value in found}
            for name, value in found:
                # An input keeps the name that feeds it; a result trades a function's name for this one.
                if name_of(value) is None or (value.live is None and (name_of(value), value) not in held):
                    rename(value, name)
                    held.add((name, value))
                self.names[name] = value

    def name_result(self, target: Any, result: Any, top: bool) -> None:
        """Name a result after the variable that it is about to be assigned to."""
        if type(target) is str:
            if (value := self.known(result)) is not None:
                if value.live is None or name_of(value) is None:
                    rename(value, target)
                if top:
                    self.names[target] = value
        elif isinstance(result, (tuple, list)) and target is not None and len(target) == len(result):
            for inner, item in zip(target, result):
                self.name_result(inner, item, top)

    def forget(self, values: Collection[Value]) -> None:
        """Their nodes are gone. If such a tensor is used again after all, it is a new input."""
        for table in (self.table, self._storages):
            for key in [key for key, value in table.items() if value in values]:
                del table[key]

    def forget_dead(self) -> None:
        """Let go of the values whose tensor died, and of the state and inputs that no node uses."""
        entries = [
            (key, weakref.ref(v), None if v.live else v)
            for key, v in self.table.items()
            if v.tracked.ref() is not None
        ]
        storages = [(address, weakref.ref(value)) for address, value in self._storages.items()]
        self.table.clear()
        self._storages.clear()
        self.table.update((key, value) for key, ref, _ in entries if (value := ref()) is not None)
        self._storages.update((address, value) for address, ref in storages if (value := ref()) is not None)
        memories = {value.memory for value in self.table.values()}
        self.written &= memories
        self.constants = {memory: live for memory, live in self.constants.items() if memory in memories}
        self.escaped = {key: escape for key, escape in self.escaped.items() if escape[0]() is not None}
        self.modules.forget_dead()

    def seat(self, value: Value, info: ModuleInfo, attribute: str) -> None:
        """Read a piece of state through its module from now on."""
        if value.live is None or value.live.role not in ("parameter", "buffer"):
            return
        # Tied weights keep their first place.
        if value.live.slot is None or value.live.slot[0] is info.get() or value.live.get() is None:
            value.live.slot = (info.get(), attribute)
            rename(value, f"{info.path}.{attribute}")

    def _share_memory(self, tensor: torch.Tensor, value: Value) -> None:
        """Two inputs can be views of one tensor, and then a write to one is a write to both."""
        if (
            tensor.layout is not torch.strided
            or isinstance(tensor, compat.FakeTensor)
            or has_no_value(tensor)
        ):
            return
        try:
            address = compat.storage_address(tensor)
        except (RuntimeError, NotImplementedError):
            return
        other = self._storages.get(address)
        if (
            other is not None
            and (alive := other.tracked.ref()) is not None
            and compat.is_alias(alive, tensor)
        ):
            value.memory = other.memory
            other.live.aliased = value.live.aliased = True  # type: ignore[union-attr]
        else:
            self._storages[address] = value

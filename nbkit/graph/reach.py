"""Adding to a program the few nodes that it takes to reach an address.

Most addresses need none. A value that is overwritten later needs a copy, and a gradient that torch
would not keep needs `retain_grad`. These are ordinary nodes, so they prune, draw and save like the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from nbkit.graph.addresses import SNAPSHOT, Address, Located
from nbkit.graph.errors import Refusal
from nbkit.graph.node import HOOKS, Ambient, Kind, Node, Value, new_memory, values_in
from nbkit.graph.origin import Scope
from nbkit.graph.program import Program
from nbkit.graph.structure import replace


class Reached(NamedTuple):
    program: Program
    fetched: list[Value]
    fed: list[tuple[Address, Value]]


def reach(program: Program, fetch: Sequence[Address], feed: Sequence[Address] = ()) -> Reached:
    """The program in which these addresses are plain values, and those values."""
    wanted = [(address, program.locate(address), False) for address in fetch]
    wanted += [(address, located, True) for address in feed for located in program.locate_fed(address)]
    rewrite, values = _Rewrite(program), {}
    # From the end, so that no new node moves a position that is still needed.
    for number in sorted(range(len(wanted)), key=lambda number: -rewrite.moment(wanted[number][1])):
        address, located, fed = wanted[number]
        method = rewrite.replaceable if fed else rewrite.gradient if located.gradient else rewrite.as_it_was
        values[number] = method(
            address if isinstance(address, str) else program.addresses.of(located.value), located
        )
    pairs = [(address, values[number]) for number, (address, _, _) in enumerate(wanted)]
    return Reached(rewrite.result(), [value for _, value in pairs[: len(fetch)]], pairs[len(fetch) :])


def passes_reaching(nodes: Sequence[Node], value: Value) -> list[Node]:
    """The backward passes that start from something computed from this value."""
    reached, memories, found = {value}, set[int](), []
    for node in nodes:
        if node.error or not any(v in reached or v.memory in memories for v in node.inputs):
            continue
        if node.kind is Kind.BACKWARD:
            found.append(node)
        if node.ambient.grad and node.kind in (Kind.OP, Kind.BACKWARD):
            # Behind a value that requires no grad, the recording cannot show where autograd would stop.
            made = [v for v in node.outputs if v.requires_grad or not value.requires_grad]
            reached.update(made)
            memories.update(v.memory for v in made if v.memory in node.writes)
    return found


def keeps_its_gradient(program: Program, value: Value) -> bool:
    """Whether torch itself puts this value's gradient into `.grad`, if it has one."""
    if value.live is not None and (value.requires_grad or program.is_state(value)):
        return True
    hooks = (program.nodes[position] for position in program.addresses.index.writes.get(HOOKS, ()))
    return any(node.result is None and node.inputs[:1] == (value,) for node in hooks)


class _Rewrite:
    def __init__(self, program: Program) -> None:
        self.program, self.index = program, program.addresses.index
        self.nodes, self.names, self.silent = list(program.nodes), dict(program.names), set(program.silent)
        self._done: dict[tuple[Value, int | None], Value] = {}

    def result(self) -> Program:
        if len(self.nodes) == len(self.program.nodes):
            return self.program
        return self.program.but(nodes=tuple(self.nodes), names=self.names, silent=frozenset(self.silent))

    def moment(self, located: Located) -> int:
        return self.index.position[located.value] if located.moment is None else located.moment

    def as_it_was(self, address: str, located: Located) -> Value:
        if not self._is_overwritten(located):
            return located.value
        if address in self.program.names:
            return self.program.names[address]
        copy = _like(located.value, name=address)
        moment = self.moment(located)
        snapshot = self._insert(moment, SNAPSHOT, torch.Tensor.clone, located.value, copy)
        snapshot.ambient = self.nodes[moment].ambient
        return copy

    def replaceable(self, address: str, located: Located) -> Value:
        """What a module returned is replaced for its caller, as by a hook, and not for the module itself."""
        value, call, moment = located.value, located.call, self.moment(located)
        if call is None:
            return value
        made = self.index.position[value]
        users = [
            i for i, node in enumerate(self.index.nodes) if value in node.inputs and node.kind is Kind.OP
        ]
        if call.scope.passed_on and made not in self.index.writes.get(value.memory, ()):
            if self._uses(value, users) > 1 and not self._is_sole_holder(call.scope, value):
                label = self.program.addresses.labels[value]
                raise Refusal(
                    f"`{address}` returned the very tensor that it was given, at {call.scope.site.quote()}\n"
                    f"so a replay cannot tell the uses of one from the other's. Feed `{label}` to replace both."
                )
            return value
        inside = any(made < i <= moment for i in (*users, *self.index.writes.get(value.memory, ())))
        return self._fork(address, value, moment) if inside or self.program.is_state(value) else value

    def _uses(self, value: Value, users: Sequence[int]) -> int:
        """As an operand, as a traced call's result, and as a second variable."""
        count = sum(self.index.nodes[at].inputs.count(value) for at in users)
        if self.program.signature is not None:
            return count + values_in(self.program.signature[1]).count(value)
        return count + max([*self.program.names.values()].count(value) - 1, 0)

    def _is_sole_holder(self, scope: Scope, value: Value) -> bool:
        """A tensor from outside the caller may be held by any code further out."""
        if not scope.taken_over or scope.parent is None:
            return False
        start = self.index.call_of[scope.parent].start
        return not any(
            v.memory == value.memory and (v.live or at < start) for v, at in self.index.position.items()
        )

    def gradient(self, address: str, located: Located) -> Value:
        value, moment = located.value, self.moment(located)
        if value.dtype is None or keeps_its_gradient(self.program, value):
            return self._read_gradient(address, value, -value.memory)
        if (value, located.moment) in self._done:
            return self._done[value, located.moment]
        differentiable = value.dtype.is_floating_point or value.dtype.is_complex
        if not differentiable or not passes_reaching(self.index.nodes, value):
            if value.live is not None:
                return self._read_gradient(address, value, -value.memory)
            raise Refusal(_no_gradient(address, value, differentiable, self.program))
        # In place, torch would give the gradient of the new contents.
        if self._is_overwritten(located):
            self._fork(address, value, moment)
        memory = -new_memory()
        if value.requires_grad:
            self._insert(moment, "retain_grad", torch.Tensor.retain_grad, value, None).writes = (memory,)
        else:
            detached, leaf = _like(value), _like(value, requires_grad=True)
            self._rewire(moment, value, leaf)
            self._insert(moment, "detach", torch.Tensor.detach, value, detached)
            self._insert(moment + 1, "requires_grad_", torch.Tensor.requires_grad_, detached, leaf)
            value = leaf
        for node in passes_reaching(self.nodes, located.value):
            self._change(self.nodes.index(node), writes=(*node.writes, memory))
        return self._done.setdefault(
            (located.value, located.moment), self._read_gradient(address, value, memory)
        )

    def _read_gradient(self, address: str, of: Value, memory: int) -> Value:
        gradient = _like(of, name=address, memory=memory, requires_grad=False)
        self.nodes.append(Node("grad", torch.Tensor.grad.__get__, (of,), {}, gradient, of.site))  # type: ignore[union-attr, misc]
        return gradient

    def _is_overwritten(self, located: Located) -> bool:
        if located.moment is None or self.program.is_state(located.value):
            return False
        return self.index.writes.get(located.value.memory, [-1])[-1] > located.moment

    def _fork(self, address: str, value: Value, moment: int) -> Value:
        """Let all that follows work on a copy. It keeps the memory's number, which later writes carry."""
        if self._is_overwritten(Located(value, moment)):
            for node in self.index.nodes[moment + 1 :]:
                aliases = (v for v in node.inputs if v.memory == value.memory and v is not value)
                if any(self.index.position[alias] <= moment for alias in aliases):
                    raise Refusal(
                        f"`{address}` cannot be told apart: its tensor is overwritten later, and shares its "
                        f"memory with one that is used at {node.site.quote()}\nUse an op that is not in place."
                    )
        copy = _like(value, memory=value.memory)
        self._rewire(moment, value, copy)
        self._insert(moment, "clone", torch.Tensor.clone, value, copy)
        self.names.update({name: copy for name, named in self.names.items() if named is value})
        return copy

    def _rewire(self, moment: int, old: Value, new: Value) -> None:
        for position in range(moment + 1, len(self.nodes)):
            if old in (node := self.nodes[position]).inputs:
                parts = replace(
                    (node.args, node.kwargs, node.touches), Value, lambda v: new if v is old else v
                )
                self._change(position, **dict(zip(("args", "kwargs", "touches"), parts)))

    def _change(self, position: int, **changes: object) -> None:
        old = self.nodes[position]
        self.nodes[position] = old.copy(**changes)
        if old in self.silent:
            self.silent.add(self.nodes[position])

    def _insert(
        self, moment: int, op: str, func: Callable[..., object], operand: Value, result: Value | None
    ) -> Node:
        before = self.nodes[moment]
        node = Node(op, func, (operand,), {}, result, before.site)
        node.scope = before.scope
        node.ambient = Ambient(autocast=before.ambient.autocast, default_dtype=before.ambient.default_dtype)
        self.nodes.insert(moment + 1, node)
        return node


def _like(value: Value, **changes: object) -> Value:
    return Value(value.shape, value.dtype, value.device, value.requires_grad, value.site).copy(**changes)


def _no_gradient(address: str, value: Value, differentiable: bool, program: Program) -> str:
    start = f"There is no `{address}`: the value made at {value.site.quote()}\n"
    if not differentiable:
        return f"{start}holds whole numbers, which have no gradient."
    if program.targets and not any(node.kind is Kind.BACKWARD for node in program.nodes):
        return f"{start}is in a graph that was pruned of its backward pass. Add `{address}` to the targets."
    return f"{start}is reached by no backward pass. Call `backward()` on a result that depends on it."

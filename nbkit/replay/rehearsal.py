"""A program rewritten to run on tensors that have a shape and no data, so that a model of any size can run.

Nothing that the user owns takes part: inputs, state and optimizers all have stand-ins.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Live, has_no_value
from nbkit.graph.node import Kind, Node, Value, type_text
from nbkit.graph.program import Program
from nbkit.graph.structure import replace
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Stopped
from nbkit.replay.executable import Executable

# The guards that can be checked without values.
SHAPE_GUARDS = ("size", "layout")


def has_values(program: Program, fed: Mapping[Value, torch.Tensor]) -> bool:
    """Whether to run it for real. What graph mode recorded is run only if it is fed and its state exists."""
    unfed = [node.live for node in program.nodes if node.live and node.result not in fed]
    if any(live.pending or live.role == "placeholder" for live in unfed):
        return False
    if any(tensor.is_meta or has_no_value(tensor) for tensor in fed.values()):
        return False
    return bool(fed) or not any(node.deferred and node.kind is Kind.OP for node in program.nodes)


class Rehearsal(TorchFunctionMode):
    """As a mode, it swaps in the stand-ins where a hook or a custom function reaches a tensor on its own."""

    def __init__(self, program: Program, fed: Mapping[Value, torch.Tensor]) -> None:
        self._no_data = compat.fake_mode()
        # By the id of the user's tensor or optimizer, which the program keeps alive.
        self._tensors: dict[int, torch.Tensor] = {}
        self._optimizers: dict[int, torch.optim.Optimizer] = {}
        self._fed: dict[Value, torch.Tensor] = {}
        # The user's node for each one that runs.
        self.originals: dict[Node, Node] = {}
        for value, tensor in fed.items():
            self._fed[value] = self._stand_in(value, tensor)
        for node in program.nodes:
            if (rehearsed := self._rehearsed(node)) is not None:
                self.originals[rehearsed] = node
        self._leave_gradients(program.nodes)
        silent = frozenset(node for node, original in self.originals.items() if original in program.silent)
        self.program = program.but(nodes=tuple(self.originals), silent=silent, flags=())

    def run(self, fetched: Sequence[Value], *observers: Observer) -> None:
        executable = Executable(self.program, list(self._fed), fetched)
        try:
            with self._no_data, self:
                executable.run(list(self._fed.values()), *observers)
        except Stopped as stop:
            if not isinstance(stop.__cause__, compat.NO_RULE):
                raise
            node = stop.failure.node
            raise Refusal(
                f"The cost of `{node.op}` depends on values, and this graph has none.\n{node.site.quote()}\n"
                "Record it with `%immediate_on`, or ask for the cost of something before this line."
            ) from None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = replace((args, kwargs or {}), torch.Tensor, lambda t: self._tensors.get(id(t), t))
        return func(*args, **kwargs)

    def _rehearsed(self, node: Node) -> Node | None:
        if node.kind in (Kind.INPUT, Kind.LOST):
            return self._source(node)
        if node.guard is not None:
            return node if node.guard.what in SHAPE_GUARDS else None
        if node.kind is Kind.SETTING:
            return None
        if node.kind is not Kind.UPDATE or isinstance(node.args[0], Value):
            return node
        if isinstance(node.args[0], torch.optim.Optimizer):
            return node.copy(args=(self._optimizer(node.args[0]), *node.args[1:]))
        # What is left is a module's `zero_grad`, or a scheduler.
        return node.copy(func=_clear, args=(node.touches,), kwargs={}) if node.resets else None

    def _source(self, node: Node) -> Node | None:
        value = node.result
        if value is None or value in self._fed:
            return value and node
        tensor = node.live.get() if node.live else None
        live = Live("input", self._stand_in(value, tensor))
        return node.copy(kind=Kind.INPUT, op="input", live=live)

    def _stand_in(self, value: Value, tensor: torch.Tensor | None) -> torch.Tensor:
        if id(tensor) in self._tensors:
            return self._tensors[id(tensor)]
        known = value if tensor is None or has_no_value(tensor) else tensor
        sizes = [size for size in known.shape if isinstance(size, int)]
        if len(sizes) < len(known.shape):
            example = ", ".join(str(size if isinstance(size, int) else 8) for size in known.shape)
            raise Refusal(
                f"The cost depends on the size of `{value.name}`, which is {type_text(value)}.\n"
                "Feed a tensor of the size that you mean. It needs no data: "
                f'torch.empty({example}, dtype={value.dtype}, device="meta")'
            )
        device = value.device if tensor is not None and tensor.is_meta else known.device
        with self._no_data, torch.inference_mode(False):
            stand_in = torch.empty(sizes, dtype=known.dtype, device=device)
            stand_in.requires_grad_(value.requires_grad)
        if tensor is not None:
            self._tensors[id(tensor)] = stand_in
        return stand_in

    def _optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """One of the same kind and options, over the stand-ins."""
        if id(optimizer) not in self._optimizers:
            twin = self._optimizers[id(optimizer)] = object.__new__(type(optimizer))
            # A scheduler gives an optimizer a `step` of its own, which leads back to the original.
            vars(twin).update({name: item for name, item in vars(optimizer).items() if name != "step"})
            twin.param_groups = replace(optimizer.param_groups, torch.Tensor, self._without_data)
            twin.state = defaultdict(dict)
            for parameter, state in optimizer.state.items():
                twin.state[self._without_data(parameter)] = replace(state, torch.Tensor, self._without_data)
            for group in twin.param_groups:
                # On a GPU torch updates all the parameters at once, but only real ones.
                if group.get("foreach", False) is None and not group.get("fused"):
                    group["foreach"] = all(parameter.is_cuda for parameter in group["params"])
        return self._optimizers[id(optimizer)]

    def _without_data(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._tensors:
            shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
            with self._no_data:
                # An optimizer reads its count of steps and its rate, and any number will do for those.
                made = torch.empty(shape, dtype=dtype, device=device) if shape else torch.tensor(1.0)
            self._tensors[id(tensor)] = made
        return self._tensors[id(tensor)]

    def _leave_gradients(self, nodes: Sequence[Node]) -> None:
        """A step that clears gradients before its backward pass starts with those of the step before."""
        last_write = {memory: node for node in nodes for memory in node.writes}
        cleared = {memory for node in nodes if node.resets for memory in node.writes}
        for node in self.originals:
            memory = -node.result.memory if node.kind is Kind.INPUT else None
            if memory in cleared and last_write[memory].kind is Kind.BACKWARD and node.live:
                tensor = self._fed.get(node.result, node.live.tensor)
                assert tensor is not None
                with self._no_data:
                    tensor.grad = torch.empty_like(tensor)


def _clear(parameters: Sequence[torch.Tensor]) -> None:
    for parameter in parameters:
        primitives.clear_gradient(parameter, to_none=True)

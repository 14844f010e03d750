"""The observer that counts FLOPs and bytes. It looks at the kernels that each node runs."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.utils import flop_counter

from nbkit import compat
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.graph.structure import leaves
from nbkit.observe.backward import Derivative, Gradients
from nbkit.observe.costs import Cost
from nbkit.observe.ledger import Block, Ledger, Use
from nbkit.observe.observer import Observer

_ALLOCATED_BY = {Kind.BACKWARD: Use.GRADIENT, Kind.UPDATE: Use.SCRATCH}


def _formulas() -> dict[Any, Callable[..., int]]:
    """Torch lists its formulas for attention only under the GPU's kernels, though the work is the same."""
    aten, listed = torch.ops.aten, flop_counter.flop_registry
    return listed | {
        getattr(aten, on_cpu): listed[getattr(aten, on_gpu)] for on_cpu, on_gpu in compat.ATTENTION_KERNELS
    }


class Meter(Observer):
    """Works alike on real tensors and on ones that have no data."""

    follows_backward = True

    def __init__(self, program: Program, fed: Container[Value] = ()) -> None:
        self.costs: dict[Node, Cost] = defaultdict(Cost)
        self.ledger = Ledger()
        # The nodes that computed something, and those of them for which torch has a formula.
        self.worked: set[Node] = set()
        self.counted: set[Node] = set()
        self._program, self._fed, self._formulas = program, fed, _formulas()
        self._trains = any(node.kind in (Kind.BACKWARD, Kind.UPDATE) for node in program.nodes)
        self._watching = contextlib.ExitStack()
        self._node: Node
        # During a backward pass: the node whose derivative is being taken.
        self._forward: Node | None = None
        self._state: set[Block] = set()

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        self._node = node
        if node.kind is Kind.INPUT:
            return
        for tensor in _optimizer_state(node):
            self.ledger.enter(tensor, Use.STATE, node, old=True)
        self._watching.enter_context(_Kernels(self._ran))
        # The transforms of `torch.func` refuse to run under these hooks.
        if not node.opaque or isinstance(getattr(node.func, "__self__", None), type):
            self._watching.enter_context(torch.autograd.graph.saved_tensors_hooks(self._saved, lambda t: t))

    def after(self, node: Node, result: Any) -> Any:
        self._watching.close()
        tensors = leaves(result, torch.Tensor)
        if node.kind is Kind.INPUT or (isinstance(node.result, Value) and node.result in self._fed):
            self._note_input(node, result)
            return result
        for tensor in tensors:
            # No kernel makes a value that comes from numpy.
            self.ledger.enter(tensor, Use.RESULT, node)
        blocks = {block for block in map(self.ledger.find, tensors) if block and block.node is node}
        self.costs[node].bytes = sum(block.size for block in blocks)
        self._note_state(node)
        return result

    def before_derivative(self, derivative: Derivative) -> None:
        self._forward = derivative.node

    def after_derivative(self, derivative: Derivative, incoming: Gradients, outgoing: Gradients) -> None:
        self._forward = None

    def close(self) -> None:
        self._watching.close()
        self.ledger.close()

    def _note_input(self, node: Node, tensor: torch.Tensor) -> None:
        use = Use.WEIGHT if self._program.is_state(node.result) else Use.INPUT
        self.ledger.enter(tensor, use, node, old=True)
        if self._trains and tensor.is_leaf and tensor.grad is not None:
            self.ledger.enter(tensor.grad, Use.GRADIENT, node, old=True)

    def _note_state(self, node: Node) -> None:
        blocks = {block for block in map(self.ledger.find, _optimizer_state(node)) if block}
        if self._state.isdisjoint(blocks) and blocks:
            self.costs[node].state_bytes = sum(block.size for block in blocks)
            if all(block.allocated for block in blocks):
                # The first step makes the state, and every later one has it from the start.
                for block in blocks:
                    block.allocated = 0
        for block in blocks:
            block.use = Use.STATE
        self._state |= blocks

    def _ran(self, kernel: Any, args: Any, kwargs: Any, result: Any) -> None:
        node, tensors = self._node, leaves(result, torch.Tensor)
        for tensor in tensors:
            self.ledger.enter(tensor, _ALLOCATED_BY.get(node.kind, Use.RESULT), node)
        if tensors and not kernel.is_view:
            self.worked.add(node)
        if formula := self._formulas.get(compat.kernel_family(kernel)):
            flops = formula(*args, **kwargs, out_val=result)
            self.counted.add(node)
            if node.kind is Kind.BACKWARD:
                self.costs[self._forward or node].backward_flops += flops
            else:
                self.costs[node].forward_flops += flops

    def _saved(self, tensor: torch.Tensor) -> torch.Tensor:
        block = self.ledger.find(tensor)
        if block is not None and block.use in (Use.RESULT, Use.INPUT):
            block.use = Use.SAVED
            self.costs[self._node].saved_bytes += block.size
        # An op's own result would otherwise hold itself, and never be freed.
        return tensor.detach()


class _Kernels(compat.KernelMode):
    def __init__(self, ran: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self._ran = ran

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and kernel.namespace == "aten":
            # Autograd is what splits `linear` into `t` and `addmm`, and inference mode leaves it out.
            with self:
                if (result := kernel.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = kernel(*args, **kwargs)
        self._ran(kernel, args, kwargs, result)
        return result


def _optimizer_state(node: Node) -> list[torch.Tensor]:
    """The tensors that the optimizer keeps, if this node is one of its steps."""
    steps = node.kind is Kind.UPDATE and not node.resets and isinstance(node.args[0], torch.optim.Optimizer)
    return leaves(node.args[0].state, torch.Tensor) if steps else []

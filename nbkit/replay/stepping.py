"""A trial that keeps what each node made: for stepping through it, and for finding its NaNs."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from nbkit import compat
from nbkit.explain.report import NodeError
from nbkit.explain.watch import Watch
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.graph.structure import leaves, replace
from nbkit.replay import streams
from nbkit.replay.plan import Plan, draws


@dataclass(frozen=True)
class Stepped:
    """A replay as a recording of its own: copies of the nodes, whose values hold what it computed."""

    program: Program
    # For each node of the original that ran or failed, its copy; in the order they ran.
    copies: dict[Node, Node]
    births: list[Node]
    error: NodeError | Refusal | None


def step_through(plan: Plan, tensors: Sequence[torch.Tensor], watch: Watch, repeat: bool = True) -> Stepped:
    """Without `repeat`, the draws come from the streams as they are now."""
    observer = _Observer(watch, repeat)
    error = None
    try:
        plan.trial(tensors, _every_node, observer)
    except (NodeError, Refusal) as caught:
        if not observer.copies:
            raise
        error = caught
    watch.check()
    values = observer.values
    program = plan.program.keeping(
        observer.nodes,
        names={name: values[value] for name, value in plan.program.names.items() if value in values},
        silent=frozenset(observer.copies[node] for node in plan.program.silent if node in observer.copies),
        targets=tuple(values[value] for value in plan.program.targets if value in values),
        signature=None,
    )
    return Stepped(program, observer.copies, watch.births, error)


def _every_node(node: Node) -> bool:
    return True


def _keep_gradient(value: Value, gradient: torch.Tensor | None) -> None:
    value.gradient = None if gradient is None else gradient.detach().clone()


class _Observer:
    def __init__(self, watch: Watch, repeat: bool) -> None:
        self.watch, self.repeat = watch, repeat
        self.values: dict[Value, Value] = {}
        self.copies: dict[Node, Node] = {}
        self.nodes: list[Node] = []
        self.leaves: dict[int, Value] = {}

    def __call__(self, node: Node, operands: Sequence[Any], func: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_fed = bool(node.inputs) and not operands
        parts = ((), {}, ()) if was_fed else (node.args, node.kwargs, node.touches)
        new_args, new_kwargs, touches = replace(parts, Value, self.values.__getitem__)
        copy = node.copy(args=new_args, kwargs=new_kwargs, touches=touches, result=None, deferred=False)
        copy.trouble = copy.gradient_trouble = None
        copy.sequence = compat.next_sequence()
        self.copies[node] = copy
        self.nodes.append(copy)
        real = dict(zip(copy.inputs, operands))
        self.watch.before_write([(v, t) for v, t in real.items() if v.memory in node.writes])
        if self.repeat and draws(node) and not was_fed:
            streams.repeat(node)
        backward = node.kind is Kind.BACKWARD
        try:
            result = self._backward(copy, func, args, kwargs) if backward else func(*args, **kwargs)
        except Exception as error:
            copy.error = f"{type(error).__name__}: {error}"
            raise
        copy.sequence = compat.next_sequence()
        if node.result is not None:
            copy.result = self._adopt(copy, node.result, result)
        self.watch.after(copy, copy.inputs)
        return result

    def _backward(self, node: Node, func: Any, args: Any, kwargs: Any) -> Any:
        with self.watch.backward(leaves(args[:1], torch.Tensor), self.nodes) as watched:
            # What arrives in this pass, since `.grad` also holds whatever earlier passes left there.
            hooks = [
                leaf.register_hook(partial(_keep_gradient, self.leaves[id(leaf)]))
                for leaf in watched.leaves
                if id(leaf) in self.leaves and leaf.nbytes <= self.watch.small
            ]
            try:
                result = func(*args, **kwargs)
            finally:
                for hook in hooks:
                    hook.remove()
        found = [leaf.grad for leaf in watched.leaves] if result is None else result
        self.watch.after_backward(node, watched, found)
        return result

    def _adopt(self, node: Node, template: Any, result: Any) -> Any:
        if isinstance(template, dict):
            return {key: self._adopt(node, item, result[key]) for key, item in template.items()}
        if isinstance(template, (tuple, list)):
            return [self._adopt(node, item, part) for item, part in zip(template, result)]
        if not isinstance(template, Value):
            return template
        tensor = result if isinstance(result, torch.Tensor) and not result.is_nested else None
        shape, dtype = (template.shape, template.dtype) if tensor is None else (tensor.shape, tensor.dtype)
        value = Value(shape, dtype, template.device, template.requires_grad, template.site)
        value.name, value.memory, value.live = template.name, template.memory, template.live
        value.contiguous = template.contiguous
        self.values[template] = value
        if tensor is not None:
            if tensor.is_leaf and tensor.requires_grad:
                self.leaves[id(tensor)] = value
            # A copy, since later writes and the end of the trial would change what was seen.
            small = tensor.layout is torch.strided and tensor.nbytes <= self.watch.small
            seen = tensor.detach().clone() if small else tensor
            value.weak, value.version = weakref.ref(seen), compat.version(seen)
            self.watch.saw(node, value, seen, None)
        return value

"""Putting everything back after a trial."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.structure import leaves
from nbkit.replay import streams


def has_effects(nodes: Sequence[Node]) -> bool:
    """Whether running these can change anything that existed before, random streams aside."""
    outside = {node.result.memory for node in nodes if node.kind is Kind.INPUT}
    return any(
        node.kind in (Kind.BACKWARD, Kind.UPDATE, Kind.SETTING)
        or any(memory <= 0 or memory in outside for memory in node.writes)
        for node in nodes
    )


@contextlib.contextmanager
def undone(nodes: Sequence[Node], fed: Mapping[Value, torch.Tensor]) -> Iterator[None]:
    """Run the block, then restore all that `nodes` can change: state, inputs and random streams."""
    written = {memory for node in nodes for memory in node.writes}
    gradients = any(memory <= 0 for memory in written) or any(node.opaque for node in nodes)
    tensors = {n.result: n.live.get() for n in nodes if n.live is not None and n.result not in fed}
    with contextlib.ExitStack() as undo:
        undo.enter_context(streams.untouched(streams.of_nodes(nodes)))
        for value, tensor in (tensors | dict(fed)).items():
            if isinstance(tensor, torch.Tensor) and value.memory in written:
                undo.callback(_contents(tensor))
            if isinstance(tensor, torch.Tensor) and gradients and tensor.is_leaf:
                undo.callback(_gradient(tensor))
        seen = set()
        for node in nodes:
            if node.kind in (Kind.UPDATE, Kind.SETTING) and node.args:
                key = (id(node.args[0]), node.args[1] if node.func is primitives.set_attribute else None)
                if key not in seen:
                    seen.add(key)
                    _save_object(node, undo)
        yield


def _contents(tensor: torch.Tensor) -> Callable[[], None]:
    # `.data` keeps the storage and the shape, whatever `unsqueeze_` or `tensor.data = ...` does later.
    storage, saved, version = tensor.data, tensor.detach().clone(), compat.version(tensor)
    requires_grad, leaf = tensor.requires_grad, tensor.is_leaf

    def restore() -> None:
        with torch.inference_mode(version is None):
            # An expanded tensor repeats elements, and cannot be copied into.
            once = tuple(slice(1 if step == 0 else None) for step in _strides(storage))
            (storage[once] if once else storage).copy_(saved[once] if once else saved)
            if leaf and not tensor.is_leaf:
                tensor.detach_()
            if leaf:
                tensor.requires_grad_(False)
            tensor.data = storage
            if leaf:
                tensor.requires_grad_(requires_grad)
        if version is not None:
            # Or a backward pass that the user has yet to run would think that it was modified.
            compat.set_version(tensor, version)

    return restore


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return tensor.stride() if tensor.layout is torch.strided else ()


def _gradient(tensor: torch.Tensor) -> Callable[[], None]:
    gradient = tensor.grad
    hooks = {id(table): dict(table) for table in compat.gradient_hooks(tensor)}
    if gradient is not None:
        tensor.grad = gradient.detach().clone()

    def restore() -> None:
        tensor.grad = None
        if gradient is not None:
            # The contents are restored after this, and may have another dtype until then.
            with contextlib.suppress(RuntimeError):
                tensor.grad = gradient
        for table in compat.gradient_hooks(tensor):
            table.clear()
            table.update(hooks.get(id(table), {}))

    return restore


def _save_object(node: Node, undo: contextlib.ExitStack) -> None:
    target = node.args[0]
    if node.func is primitives.set_attribute:
        undo.callback(
            primitives.set_attribute, target, node.args[1], primitives.get_attribute(*node.args[:2])
        )
    elif isinstance(target, torch.nn.Module):
        for module in target.modules():
            undo.callback(primitives.set_attribute, module, "training", module.training)
    elif isinstance(target, torch.optim.Optimizer):
        _save_optimizer(target, undo)
    elif isinstance(target, torch.optim.lr_scheduler.LRScheduler):
        _save_optimizer(target.optimizer, undo)
        undo.callback(target.load_state_dict, copy.deepcopy(target.state_dict()))


def _save_optimizer(optimizer: torch.optim.Optimizer, undo: contextlib.ExitStack) -> None:
    """The trial works on copies, so that the originals come back as the same objects."""
    parameters: dict[int, Any] = {id(p): p for p in leaves(optimizer.param_groups, torch.Tensor)}
    for group in optimizer.param_groups:
        undo.callback(_refill, group, dict(group))
        group.update({key: item.clone() for key, item in group.items() if isinstance(item, torch.Tensor)})
    undo.callback(_refill, optimizer.state, dict(optimizer.state))
    optimizer.state.update({p: copy.deepcopy(state, parameters) for p, state in optimizer.state.items()})


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)

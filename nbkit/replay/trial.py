"""Putting everything back after a trial."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import facts
from nbkit.graph.structure import leaves
from nbkit.replay import streams

Result = TypeVar("Result")
# Each step is added before the change that it undoes, and is safe to take twice.
Undo = list[Callable[[], object]]
_NO_UNDO = (
    "Other processes wait for it, and a trial cannot undo what it does to them. Run the graph on every rank."
)


def has_effects(nodes: Sequence[Node]) -> bool:
    """Whether running these can change anything that existed before, random streams aside."""
    outside = {node.result.memory for node in nodes if node.kind is Kind.INPUT}
    return any(
        node.kind in (Kind.BACKWARD, Kind.UPDATE, Kind.SETTING)
        or any(memory <= 0 or memory in outside for memory in _may_write(node))
        for node in nodes
    )


def run_and_undo(
    nodes: Sequence[Node], fed: Mapping[Value, torch.Tensor], run: Callable[[], Result]
) -> Result:
    """Call `run`, then restore all that `nodes` can change: state, inputs and random streams.

    This is no context manager, because an interrupt can fall between a block and its `__exit__`.
    """
    __tracebackhide__ = True
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if has_peers and (node := next((node for node in nodes if node.sends), None)):
        raise Refusal(f"A trial cannot run `{node.op}` at {node.site.quote()}\n{_NO_UNDO}")
    undo: Undo = []
    try:
        try:
            _save(nodes, fed, undo)
            with _NoCollectives() if has_peers else contextlib.nullcontext():
                return run()
        finally:
            _unwind(undo)
    finally:
        # The first try may have been interrupted before it began.
        _unwind(undo)


def _unwind(undo: Undo) -> None:
    """Take every step, last first, whatever interrupts or fails on the way."""
    first_error: BaseException | None = None
    while undo:
        try:
            undo[-1]()
            undo.pop()
        except KeyboardInterrupt as interrupt:
            first_error = first_error or interrupt
        except Exception as error:
            first_error = first_error or error
            undo.pop()
    if first_error is not None:
        raise first_error


class _NoCollectives(compat.KernelMode):
    """Stops the collectives that no node shows, such as one in a gradient hook."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in (compat.namespace(func) or ""):
            raise Refusal(f"A trial cannot run `{func}`, which a hook or a library called.\n{_NO_UNDO}")
        return func(*args, **(kwargs or {}))


def _may_write(node: Node) -> Sequence[int]:
    """Code that was only observed can write in a trial what it did not write then."""
    if node.opaque or not facts(node).known:
        return [*node.writes, *(value.memory for value in node.tensors if not value.requires_grad)]
    return node.writes


def _save(nodes: Sequence[Node], fed: Mapping[Value, torch.Tensor], undo: Undo) -> None:
    written = {memory for node in nodes for memory in _may_write(node)}
    gradients = any(memory <= 0 for memory in written) or any(node.opaque for node in nodes)
    tensors = {n.result: n.live.get() for n in nodes if n.live is not None and n.result not in fed}
    undo.append(compat.settings_now())
    # A hook that was registered before the recording can draw too.
    drawn_from = [torch.default_generator, *streams.of_nodes(nodes)]
    undo.append(partial(streams.restore, streams.save(drawn_from)))
    for value, tensor in (tensors | dict(fed)).items():
        if isinstance(tensor, torch.Tensor) and gradients and tensor.is_leaf:
            _save_gradient(tensor, undo)
        if isinstance(tensor, torch.Tensor) and value.memory in written:
            undo.append(_contents(tensor))
    seen = set()
    for node in nodes:
        if node.kind in (Kind.UPDATE, Kind.SETTING) and node.args:
            key = (id(node.args[0]), node.args[1] if node.func is primitives.set_attribute else None)
            if key not in seen:
                seen.add(key)
                _save_object(node, undo)


def _contents(tensor: torch.Tensor) -> Callable[[], None]:
    # `.data` keeps the storage and the shape, whatever `unsqueeze_` or `tensor.data = ...` does later.
    storage, saved, version = tensor.data, tensor.detach().clone(), compat.version(tensor)
    requires_grad, leaf = tensor.requires_grad, tensor.is_leaf

    def restore() -> None:
        # Its gradient may have the dtype that it is about to lose.
        if leaf and tensor.is_leaf and tensor.dtype != storage.dtype:
            tensor.grad = None
        switches = torch.is_inference_mode_enabled() != (version is None)
        with torch.inference_mode(version is None) if switches else contextlib.nullcontext():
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


def _save_gradient(tensor: torch.Tensor, undo: Undo) -> None:
    gradient = tensor.grad
    hooks = {id(table): dict(table) for table in compat.gradient_hooks(tensor)}

    def restore() -> None:
        tensor.grad = None
        # `model.double()` in mode "off" can have left it a gradient that torch would not take now.
        with contextlib.suppress(RuntimeError):
            tensor.grad = gradient
        for table in compat.gradient_hooks(tensor):
            _refill(table, hooks.get(id(table), {}))

    undo.append(restore)
    if gradient is not None:
        tensor.grad = gradient.detach().clone()


def _save_object(node: Node, undo: Undo) -> None:
    target = node.args[0]
    if node.func is primitives.set_attribute:
        undo.append(partial(node.func, target, node.args[1], primitives.get_attribute(*node.args[:2])))
    elif isinstance(target, torch.nn.Module):
        for module in target.modules():
            undo.append(partial(primitives.set_attribute, module, "training", module.training))
    elif isinstance(target, torch.optim.Optimizer):
        _save_optimizer(target, undo)
    elif isinstance(target, torch.optim.lr_scheduler.LRScheduler):
        _save_optimizer(target.optimizer, undo)
        state = copy.deepcopy(target.state_dict())
        # Some schedulers take entries out of what they load.
        undo.append(lambda: target.load_state_dict(copy.deepcopy(state)))


def _save_optimizer(optimizer: torch.optim.Optimizer, undo: Undo) -> None:
    """The trial works on copies, so that the originals come back as the same objects."""
    parameters: dict[int, Any] = {id(p): p for p in leaves(optimizer.param_groups, torch.Tensor)}
    for group in optimizer.param_groups:
        undo.append(partial(_refill, group, dict(group)))
        group.update({key: item.clone() for key, item in group.items() if isinstance(item, torch.Tensor)})
    undo.append(partial(_refill, optimizer.state, dict(optimizer.state)))
    optimizer.state.update({p: copy.deepcopy(state, parameters) for p, state in optimizer.state.items()})


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)

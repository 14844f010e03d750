"""Patches for the parts of `torch.distributed` that no torch function mode sees."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbkit import compat
from nbkit.graph.errors import Refusal
from nbkit.graph.node import HOOKS, Kind
from nbkit.graph.ops import Op, Role
from nbkit.graph.structure import leaves
from nbkit.record.collectives import record_collective
from nbkit.record.patches.patching import Patches
from nbkit.record.recorder import Recorder
from nbkit.source.stack import CodeSite

# A barrier is not among these: it orders what Python does, and that happens once.
_GROUP_CALLS = ("allreduce", "allgather", "all_", "alltoall", "broadcast", "gather", "scatter", "reduce")
_BROADCAST = Op("broadcast", Role.COLLECTIVE, writes=lambda args, kwargs: args[1])


def install(patches: Patches) -> None:
    if not dist.is_available():
        return
    for name in vars(dist.ProcessGroup).copy():
        if name.removeprefix("_").startswith((*_GROUP_CALLS, "send", "recv")):
            patches.wrap(dist.ProcessGroup, name, partial(_group_call, name))
    patches.wrap(dist, compat.BROADCAST_STATE, _broadcast_state)
    patches.wrap(DistributedDataParallel, "__init__", _construct)
    patches.wrap(DistributedDataParallel, compat.BEFORE_DDP_FORWARD, _before_forward)
    patches.wrap(DistributedDataParallel, compat.AFTER_DDP_FORWARD, _after_forward)
    # The self-check has no process group to try these with.
    called = inspect.unwrap(DistributedDataParallel.forward).__code__.co_names
    if compat.BEFORE_DDP_FORWARD not in called or compat.AFTER_DDP_FORWARD not in called:
        patches.wrap(DistributedDataParallel, "forward", _unknown_forward)


def _unknown_forward(recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> Any:
    recorder.lose(site, f"nbkit cannot follow the `DistributedDataParallel` of torch {torch.__version__}")
    return original(*args, **kwargs)


def _group_call(
    name: str, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any
) -> Any:
    """A recorded collective reaches its group with the recorder set aside, so this one was not recorded."""
    recorder.lose(
        site, f"it calls a process group's `{name}` itself. Use the functions of `torch.distributed`"
    )
    return original(*args, **kwargs)


def _broadcast_state(recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> Any:
    with compat.set_aside(recorder):
        return record_collective(recorder, _BROADCAST, original, args, kwargs, site)


def _construct(recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> None:
    if not recorder.runs:
        raise Refusal(
            f"`DistributedDataParallel` needs the values of the weights at {site.quote()}\n"
            "Wrap the model after `%mode off` or `%immediate_on`."
        )
    original(*args, **kwargs)


def _before_forward(
    recorder: Recorder,
    site: CodeSite,
    original: Any,
    ddp: DistributedDataParallel,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    with compat.set_aside(recorder):
        _record(recorder, site, ddp, compat.prepare_ddp, "prepare_for_forward")
        if not recorder.runs:
            return args, kwargs
        moved = original(ddp, *args, **kwargs)
    before, after = (list(map(id, leaves(tree, torch.Tensor))) for tree in ((args, kwargs), moved))
    if before != after:
        recorder.lose(site, "`DistributedDataParallel` moved its inputs. Move them to its device yourself")
    return moved


def _after_forward(
    recorder: Recorder, site: CodeSite, original: Any, ddp: DistributedDataParallel, output: Any
) -> Any:
    with compat.set_aside(recorder):
        _record(recorder, site, ddp, compat.arm_ddp, "prepare_for_backward")
        return original(ddp, output) if recorder.runs else output


def _record(recorder: Recorder, site: CodeSite, ddp: DistributedDataParallel, func: Any, name: str) -> None:
    """Around its module's forward, DDP sends out the buffers and arms the hooks that average gradients."""
    buffers = tuple(recorder.value_of(buffer, site) for buffer in ddp.module.buffers())
    if not (buffers or torch.is_grad_enabled()):
        return
    if option := compat.unusual_ddp_option(ddp):
        recorder.lose(site, f"`DistributedDataParallel` does not replay with `{option}`")
    node = recorder.effect(Kind.OP, name, func, (ddp, ddp.require_backward_grad_sync), {}, site)
    node.sends, node.touches = True, buffers
    node.writes = (HOOKS, *(buffer.memory for buffer in buffers))
    node.__dict__.pop("inputs", None)
    recorder.wrote(node.writes)

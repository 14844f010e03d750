"""Patches for the ways of making and changing tensors that bypass torch function modes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.hooks import RemovableHandle

from nbkit import compat
from nbkit.compat import mode_at, mode_count, pop_mode, push_mode
from nbkit.graph import primitives
from nbkit.graph.node import HOOKS, Node
from nbkit.graph.ops import Op, first_argument
from nbkit.graph.structure import leaves
from nbkit.record.patches import distributed, functions, saving, scaler, seeds, tracers
from nbkit.record.patches.patching import Patches, routed
from nbkit.record.recorder import Recorder, active
from nbkit.record.spy import Spy
from nbkit.source.stack import CodeSite


def install(patches: Patches) -> None:
    patches.wrap(torch, "from_numpy", _from_numpy)
    patches.wrap(torch.nn.Parameter, "__new__", _parameter, static=True)
    patches.wrap(torch.Tensor, "set_", _set)
    truncated = Op("trunc_normal_", writes=first_argument, draws=lambda args, kwargs: True)
    patches.wrap(
        torch.nn.init, compat.TRUNCATED_NORMAL, partial(_as_op, truncated, like=lambda t, *a, **k: t)
    )
    patches.set(type(torch.autograd.Variable), "__call__", routed(type.__call__, _variable))
    patches.wrap(RemovableHandle, "remove", _remove_hook)
    patches.set(
        torch.overrides, "has_torch_function", partial(_overridden, torch.overrides.has_torch_function)
    )
    patches.set(F, "handle_torch_function", _handling(F.handle_torch_function))  # type: ignore[attr-defined]
    patches.wrap(torch, "compile", partial(_compile, patches))
    _compiler_off(patches)
    for part in (functions, seeds, scaler, distributed, saving, tracers):
        part.install(patches)


def _from_numpy(recorder: Recorder, site: CodeSite, original: Any, array: Any) -> torch.Tensor:
    with compat.set_aside(recorder):
        return recorder.from_data("from_numpy", original(array), site)


def _parameter(
    recorder: Recorder, site: CodeSite, original: Any, cls: type, data: Any = None, requires_grad: bool = True
) -> Any:
    with compat.set_aside(recorder):
        if not isinstance(data, torch.Tensor):
            return original(cls, data, requires_grad)
        return recorder.compute(
            Op("parameter"),
            primitives.parameter,
            (data, requires_grad),
            {},
            site,
            run=lambda *_: original(cls, data, requires_grad),
            like=_like_parameter,
            role="parameter",
        )


def _like_parameter(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return data.detach().requires_grad_(requires_grad)


def _as_op(
    op: Op, recorder: Recorder, site: CodeSite, original: Any, *args: Any, like: Any = None, **kwargs: Any
) -> Any:
    with compat.set_aside(recorder):
        return recorder.compute(op, original, args, kwargs, site, like=like)


def _set(recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> Any:
    if leaves((args, kwargs), (torch.UntypedStorage, torch.TypedStorage)):
        recorder.lose(site, "what a raw storage holds is out of a recorder's sight")
    return _as_op(Op("set_", writes=first_argument), recorder, site, original, *args, **kwargs)


def _variable(recorder: Recorder, site: CodeSite, original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Older tutorials wrap every tensor in a `Variable`."""
    if len(args) != 1 or not isinstance(args[0], torch.Tensor):
        return original(cls, *args, **kwargs)
    return args[0].detach().requires_grad_() if kwargs.get("requires_grad") else args[0].detach()


def _remove_hook(recorder: Recorder, site: CodeSite, original: Any, handle: RemovableHandle) -> None:
    original(handle)
    if (value := recorder.recording.handles.get(handle)) is not None:
        node = Node("remove_hook", original, (value,), {}, None, site)
        node.writes = (HOOKS,)
        recorder.append(node)


def _handling(original: Any) -> Any:
    """Torch's own way from `F.relu` to a mode takes longer than recording the op does."""

    def handle(func: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not (count := mode_count()) or not isinstance(mode := mode_at(count - 1), Recorder):
            return original(func, relevant, *args, **kwargs)
        try:
            # Inside, since an interrupt is raised just after a call returns.
            pop_mode()
            # The stack is walked from the caller of `F.relu`, two frames up.
            return mode.__torch_function__(func, (), args, kwargs, 3)
        finally:
            push_mode(mode)

    return handle


def _overridden(original: Any, arguments: Any) -> bool:
    """Attention layers skip their fused kernels for any mode, and that changes padded positions."""
    if active() is None and not any(isinstance(mode, Spy) for mode in compat.active_modes()):
        return original(arguments)
    plain = (torch.Tensor, torch.nn.Parameter)
    return any(
        type(item) not in plain and hasattr(item, "__torch_function__") and not hasattr(item, "has_no_value")
        for item in arguments
    )


def _compile(
    patches: Patches, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any
) -> Any:
    """This may be the first import of the compiler, which `install` could not switch off yet."""
    with compat.set_aside(recorder):
        compiled = original(*args, **kwargs)
    _compiler_off(patches)
    return compiled


def _compiler_off(patches: Patches) -> None:
    """Make compiled functions run their Python, which a recorder can see."""
    if not patches.closed and (stance := compat.eager_stance()):
        patches.set(*stance)

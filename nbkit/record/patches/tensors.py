"""Patches for the ways of making, seeding and differentiating that bypass torch function modes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.hooks import BackwardHook, RemovableHandle

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.node import HOOKS, Kind, Node
from nbkit.graph.ops import Op
from nbkit.graph.structure import leaves
from nbkit.record.calls import Spy, record_call
from nbkit.record.patches.patching import Patches, routed
from nbkit.record.recorder import Recorder, active
from nbkit.source.stack import Place


def install(patches: Patches) -> None:
    patches.wrap(torch, "from_numpy", _from_numpy)
    patches.wrap(torch.nn.Parameter, "__new__", _parameter, static=True)
    patches.wrap(torch.Tensor, "set_", _set)
    truncated = Op("trunc_normal_", writes=_first, draws=lambda args, kwargs: True)
    patches.wrap(
        torch.nn.init, compat.TRUNCATED_NORMAL, partial(_as_op, truncated, like=lambda t, *a, **k: t)
    )
    for owner, name in compat.seed_entries():
        patches.wrap(owner, name, partial(_seed, "manual_seed"))
    for owner in (torch, torch.random):
        patches.wrap(owner, "seed", partial(_seed, "seed"))
        patches.wrap(owner, "set_rng_state", partial(_seed, "set_rng_state"))
        patches.wrap(owner, "get_rng_state", _get_rng_state)
    for name in ("manual_seed", "manual_seed_all"):
        patches.wrap(torch.cuda, name, partial(_seed, f"cuda.{name}"))
    for owner, name, op in compat.transform_entries():
        patches.wrap(owner, name, partial(_whole, op))
    patches.set(compat.FunctionBase, "apply", classmethod(routed(_apply, _custom_function)))
    for name in ("setup_input_hook", "setup_output_hook"):
        patches.wrap(BackwardHook, name, partial(_whole, "backward_hook"))
    for scripted in (torch.ScriptFunction, torch.ScriptMethod):
        patches.wrap(scripted, "__call__", _scripted)
    patches.set(type(torch.autograd.Variable), "__call__", routed(type.__call__, _variable))
    patches.wrap(RemovableHandle, "remove", _remove_hook)
    patches.set(
        torch.overrides, "has_torch_function", partial(_overridden, torch.overrides.has_torch_function)
    )
    patches.set(F, "handle_torch_function", _handling(F.handle_torch_function))  # type: ignore[attr-defined]
    patches.wrap(torch, "compile", partial(_compile, patches))
    if undo := compat.compiler_off():
        patches.callback(undo)


def _first(args: Any, kwargs: Any) -> Any:
    return args[0]


def _from_numpy(recorder: Recorder, place: Place, original: Any, array: Any) -> torch.Tensor:
    with compat.set_aside(recorder):
        return recorder.from_data("from_numpy", original(array), place)


def _parameter(
    recorder: Recorder, place: Place, original: Any, cls: type, data: Any = None, requires_grad: bool = True
) -> Any:
    with compat.set_aside(recorder):
        if not isinstance(data, torch.Tensor):
            return original(cls, data, requires_grad)
        return recorder.compute(
            Op("parameter"),
            primitives.parameter,
            (data, requires_grad),
            {},
            place,
            run=lambda *_: original(cls, data, requires_grad),
            like=_like_parameter,
            role="parameter",
        )


def _like_parameter(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return data.detach().requires_grad_(requires_grad)


def _as_op(
    op: Op, recorder: Recorder, place: Place, original: Any, *args: Any, like: Any = None, **kwargs: Any
) -> Any:
    with compat.set_aside(recorder):
        return recorder.compute(op, original, args, kwargs, place, like=like)


def _set(recorder: Recorder, place: Place, original: Any, *args: Any, **kwargs: Any) -> Any:
    if leaves((args, kwargs), (torch.UntypedStorage, torch.TypedStorage)):
        recorder.lose(place, "what a raw storage holds is out of a recorder's sight")
    return _as_op(Op("set_", writes=_first), recorder, place, original, *args, **kwargs)


def _seed(name: str, recorder: Recorder, place: Place, original: Any, *args: Any, **kwargs: Any) -> Any:
    with compat.set_aside(recorder):
        result = original(*args, **kwargs) if recorder.runs else None
        func = torch.random.manual_seed if name == "manual_seed" else original
        recorder.effect(
            Kind.SETTING, name, getattr(func, "__wrapped__", func), args, kwargs, place
        ).random = True
    if recorder.runs:
        return result
    return {"manual_seed": torch.default_generator, "seed": torch.initial_seed()}.get(name)


def _get_rng_state(recorder: Recorder, place: Place, original: Any) -> torch.Tensor:
    with compat.set_aside(recorder):
        # A checkpoint saves the state for its own use.
        if place.stretch.caller is not None and place.stretch.caller.package == "torch.utils.checkpoint":
            return original()
        like = partial(torch.empty, len(original()), dtype=torch.uint8)
        return recorder.compute(Op("get_rng_state"), original, (), {}, place, like=like)


def _whole(op: str, recorder: Recorder, place: Place, original: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return record_call(recorder, op, original, args, kwargs, place)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(compat.FunctionBase, cls).apply(*args, **kwargs)  # type: ignore[misc]


def _custom_function(
    recorder: Recorder, place: Place, original: Any, cls: Any, *args: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    return record_call(recorder, f"{cls.__name__}.apply", partial(original, cls), args, kwargs, place)


def _scripted(recorder: Recorder, place: Place, original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript runs its ops in C++, out of every mode's sight."""
    __tracebackhide__ = True
    scope = recorder.recording.stack.scope
    module = scope.module.get() if scope and isinstance(code, torch.ScriptMethod) else None
    state = [*module.parameters(), *module.buffers()] if module else []

    def script(state: Any, *args: Any, **kwargs: Any) -> Any:
        return original(code, *args, **kwargs)

    result = record_call(recorder, "script", script, (state, *args), kwargs, place)
    node = recorder.recording.nodes[-1]
    if node.op == "script":
        if not recorder.runs:
            node.random, node.draws = True, []
        node.writes += tuple(value.memory for value in node.args[0] if not value.requires_grad)
    return result


def _variable(recorder: Recorder, place: Place, original: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
    """Older tutorials wrap every tensor in a `Variable`."""
    if len(args) != 1 or not isinstance(args[0], torch.Tensor):
        return original(cls, *args, **kwargs)
    return args[0].detach().requires_grad_() if kwargs.get("requires_grad") else args[0].detach()


def _remove_hook(recorder: Recorder, place: Place, original: Any, handle: RemovableHandle) -> None:
    original(handle)
    if (value := recorder.recording.handles.get(handle)) is not None:
        node = Node("remove_hook", original, (value,), {}, None, place)
        node.writes = (HOOKS,)
        recorder.append(node)


def _handling(original: Any) -> Any:
    """Torch's own way from `F.relu` to a mode takes longer than recording the op does."""

    def handle(func: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not (count := compat.mode_count()) or not isinstance(mode := compat.mode_at(count - 1), Recorder):
            return original(func, relevant, *args, **kwargs)
        compat.pop_mode()
        try:
            # The stack is walked from the caller of `F.relu`, two frames up.
            return mode.__torch_function__(func, (), args, kwargs, 3)
        finally:
            compat.push_mode(mode)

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
    patches: Patches, recorder: Recorder, place: Place, original: Any, *args: Any, **kwargs: Any
) -> Any:
    """This may be the first import of the compiler, which `install` could not switch off yet."""
    with compat.set_aside(recorder):
        compiled = original(*args, **kwargs)
    if undo := compat.compiler_off():
        patches.callback(undo)
    return compiled

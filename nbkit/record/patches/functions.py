"""Patches for code that runs out of a mode's sight: custom autograd Functions, transforms, TorchScript."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.autograd import Function
from torch.utils.hooks import BackwardHook

from nbkit import compat
from nbkit.record.calls import record_call
from nbkit.record.patches import early_apply
from nbkit.record.patches.patching import Patches, routed
from nbkit.record.recorder import Recorder
from nbkit.source.stack import CodeSite


def install(patches: Patches) -> None:
    for owner, name, op in compat.transform_entries():
        patches.wrap(owner, name, partial(_whole, op))
    owner = Function if compat.APPLY_IS_COMPILED else compat.FunctionBase
    patches.set(owner, "apply", classmethod(routed(compat.apply_function, _custom_function)))
    if compat.APPLY_IS_COMPILED:
        early_apply.install(patches)
    for name in ("setup_input_hook", "setup_output_hook"):
        patches.wrap(BackwardHook, name, partial(_whole, "backward_hook"))
    for scripted in (torch.ScriptFunction, torch.ScriptMethod):
        patches.wrap(scripted, "__call__", _scripted)


def _whole(op: str, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return record_call(recorder, op, original, args, kwargs, site)


def _custom_function(
    recorder: Recorder, site: CodeSite, original: Any, cls: Any, *args: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    return record_call(recorder, f"{cls.__name__}.apply", partial(original, cls), args, kwargs, site)


def _scripted(recorder: Recorder, site: CodeSite, original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript runs its ops in C++, out of every mode's sight."""
    __tracebackhide__ = True
    scope = recorder.recording.stack.scope
    module = scope.module.get() if scope and isinstance(code, torch.ScriptMethod) else None
    state = [*module.parameters(), *module.buffers()] if module else []

    def script(state: Any, *args: Any, **kwargs: Any) -> Any:
        return original(code, *args, **kwargs)

    result = record_call(recorder, "script", script, (state, *args), kwargs, site)
    node = recorder.recording.nodes[-1]
    if node.op == "script":
        if not recorder.runs:
            node.random, node.draws = True, []
        node.writes += tuple(value.memory for value in node.args[0] if not value.requires_grad)
    return result

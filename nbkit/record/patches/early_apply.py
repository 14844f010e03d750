"""Catching a custom Function whose `apply` was looked up before recording began: `ste = Ste.apply`.

From torch 2.14 on that is compiled code, which no patch can reach. But it asks the class first for
its context and then for its `forward`, so a property of the metaclass can hand it one that records.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd.function import FunctionMeta

from nbkit import compat
from nbkit.graph.node import Ambient
from nbkit.graph.structure import leaves, replace
from nbkit.record.builder import ambient
from nbkit.record.calls import record_call
from nbkit.record.patches.patching import Patches
from nbkit.record.recorder import Recorder, active
from nbkit.source.stack import CodeSite


class _Applying(threading.local):
    """The call that has asked for its context and not yet for its `forward`."""

    call: tuple[type, Recorder, CodeSite, Ambient] | None = None


def install(patches: Patches) -> None:
    applying = _Applying()

    def context_class(cls: type) -> Any:
        if (recorder := active()) is not None and not (site := recorder.site()).hidden:
            applying.call = (cls, recorder, site, ambient())
        return _lookup(cls, compat.CONTEXT_CLASS)

    def forward(cls: type) -> Any:
        found, call, applying.call = _lookup(cls, "forward"), applying.call, None
        return partial(_forward, *call, found) if call and call[0] is cls and compat.in_forward() else found

    for name, getter in ((compat.CONTEXT_CLASS, context_class), ("forward", forward)):
        patches.set(FunctionMeta, name, property(getter, partial(_assign, name)))


def _lookup(cls: type, name: str) -> Any:
    """What `getattr` would find, were the metaclass's property not in the way."""
    found = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
    return found.__get__(None, cls) if hasattr(type(found), "__get__") else found


def _assign(name: str, cls: type, item: Any) -> None:
    ours = vars(FunctionMeta)[name]
    try:
        delattr(FunctionMeta, name)
        setattr(cls, name, item)
    finally:
        setattr(FunctionMeta, name, ours)


def _forward(
    cls: type,
    recorder: Recorder,
    site: CodeSite,
    outside: Ambient,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Record the `apply` that is under way. Autograd links the result to its backward afterwards."""
    __tracebackhide__ = True
    context = args[0] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else None
    given = args if context is None else args[1:]
    name, apply = f"{cls.__name__}.apply", partial(compat.apply_function, cls)
    if not recorder.runs:
        with torch.set_grad_enabled(outside.grad):
            return record_call(recorder, name, apply, given, kwargs, site)
    operands = leaves((given, kwargs), torch.Tensor)

    def run() -> Any:
        # Autograd would put a view in place of an input that is returned, and no node would make that.
        def apart(tensor: torch.Tensor) -> torch.Tensor:
            untouched = any(tensor is operand and compat.version(tensor) == then for operand, then in before)
            return tensor.view_as(tensor) if untouched else tensor

        before = [(operand, compat.version(operand)) for operand in operands]
        return replace(forward(*args, **kwargs), torch.Tensor, apart)

    with compat.set_aside(recorder):
        tracked = outside.grad and any(operand.requires_grad for operand in operands)
    result = record_call(recorder, name, apply, given, kwargs, site, call=run)
    node = next(node for node in reversed(recorder.recording.nodes) if node.site is site and node.opaque)
    node.ambient = outside
    with compat.set_aside(recorder):
        for value in node.outputs if tracked else ():
            if value.dtype is not None and (value.dtype.is_floating_point or value.dtype.is_complex):
                value.requires_grad, value.tracked.sequence = True, compat.next_sequence()
                if value.tracked.kept is not None:
                    value.tracked.keep(value.tracked.kept.detach())
    return result

"""Functions for the nodes that torch has no single function for."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from nbkit import compat


def sizes(tensor: torch.Tensor, dims: tuple[int, ...] | None) -> tuple[int | None, ...]:
    """The sizes that Python read: all, or those in `dims`.

    >>> sizes(torch.zeros(2, 3), (-1,))
    (3,)
    """
    shape = tensor.shape
    if dims is None:
        return tuple(shape)
    return tuple([shape[dim] if -len(shape) <= dim < len(shape) else None for dim in dims])


# The name of a function in `TESTS`, and the constant that it compares with.
Test = tuple[str] | tuple[str, float]
TESTS: dict[str, Callable[..., bool]] = {
    test.__name__: test
    for test in (
        *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
        *(math.isfinite, math.isnan, math.isinf),
    )
}


def tested_item(tensor: torch.Tensor, recorded: float, tests: tuple[Test, ...]) -> float:
    """The tensor's number, or the recorded one if these tests cannot tell the two apart.

    >>> [tested_item(torch.tensor(now), 1.0, (("lt", 5),)) for now in (2.0, 7.0)]
    [1.0, 7.0]
    """
    now = tensor.item()
    alike = all(TESTS[name](now, *rest) == TESTS[name](recorded, *rest) for name, *rest in tests)
    return recorded if alike else now


def has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.grad is not None


def clear_gradient(tensor: torch.Tensor, to_none: bool) -> None:
    """`if w.grad is not None: w.grad.zero_()`, as one step that is right either way."""
    if to_none:
        tensor.grad = None
    elif tensor.grad is not None:
        tensor.grad.zero_()


def nothing() -> None:
    """For a node that only notes something."""


def fails(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call still raises, for code that caught its exception and went another way."""
    try:
        func(*args, **kwargs)
    except Exception:
        return True
    return False


def parameter(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return torch.nn.Parameter(data, requires_grad)


def buffer(data: torch.Tensor) -> torch.Tensor:
    return data


def deepcopy(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor)


def convert(state: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """What `module.to(...)` does to one parameter or buffer."""
    state.data = state.data.to(device, dtype)
    if state.grad is not None:
        state.grad.data = state.grad.data.to(device, dtype)
    return state


def get_attribute(module: torch.nn.Module, name: str) -> Any:
    """What the module stores under a name. `getattr` would run a parametrization's property."""
    table = table_of(module, name)
    return table[name] if name in table else None  # noqa: SIM401  A scripted module's tables have no `get`.


def table_of(module: torch.nn.Module, name: str) -> dict[str, Any]:
    if name in (parameters := compat.parameters_of(module)):
        return parameters
    return buffers if name in (buffers := compat.buffers_of(module)) else module.__dict__


def set_attribute(module: torch.nn.Module, name: str, value: Any) -> None:
    """Assign past `Module.__setattr__`, so that a graph that does so records nothing."""
    table_of(module, name)[name] = value


def set_options(optimizer: torch.optim.Optimizer, options: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, options):
        group.update(values)


def call_method(target: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Look the method up now, as the recorded code would: schedulers replace `optimizer.step`."""
    return getattr(target, name)(*args, **kwargs)


def call_scaled(optimizer: Any, name: str, *args: Any, grad_scale: Any, found_inf: Any, **kwargs: Any) -> Any:
    """Step a fused optimizer as a `GradScaler` does: it unscales the gradients, or skips the step."""
    try:
        optimizer.grad_scale, optimizer.found_inf = grad_scale, found_inf
        return call_method(optimizer, name, *args, **kwargs)
    finally:
        del optimizer.grad_scale, optimizer.found_inf

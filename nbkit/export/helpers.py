"""The functions that exports call besides torch's. `to_python` copies in those that it uses.

So each stands alone, with no import but `torch`, `copy` and `contextlib`.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch


def check(actual: Any, expected: Any, what: str) -> None:
    """A guard: Python read this when the graph was recorded, and what follows holds for it alone."""
    both_nan = actual != actual and expected != expected
    if actual != expected and not both_nan:
        raise RuntimeError(f"{what} was {expected} when recorded, and is {actual} now.")


def check_contents(actual: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    """A guard: Python read this whole tensor when the graph was recorded."""
    if actual.shape != expected.shape or not torch.isclose(actual, expected, 0, 0, equal_nan=True).all():
        raise RuntimeError(f"{what} is not what it was when recorded.")


def sizes(tensor: torch.Tensor, dims: tuple[int, ...]) -> tuple[int | None, ...]:
    rank = tensor.dim()
    return tuple(tensor.shape[dim] if -rank <= dim < rank else None for dim in dims)


def has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.grad is not None


def zero_grad(tensors: list[torch.Tensor], set_to_none: bool = True) -> None:
    for tensor in tensors:
        if set_to_none or tensor.grad is None:
            tensor.grad = None
        else:
            tensor.grad = tensor.grad.detach().zero_()


def deepcopy(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor)


def convert(state: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """What `module.to(...)` does to one parameter or buffer."""
    state.data = state.data.to(device, dtype)
    if state.grad is not None:
        state.grad.data = state.grad.data.to(device, dtype)
    return state


def set_options(optimizer: torch.optim.Optimizer, options: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, options):
        group.update(values)


def resume_scheduler(kind: Any, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> Any:
    """A scheduler from its state alone; its constructor would start the schedule again."""
    # This one changes nothing, but prepares the optimizer as every scheduler expects.
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0, total_iters=0)
    scheduler = kind.__new__(kind)
    vars(scheduler).update(state, optimizer=optimizer)
    scheduler.load_state_dict(copy.deepcopy(state))
    return scheduler


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Any:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

"""Checking that what is fed fits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Value, dtype_text, shape_text, type_text


def as_tensor(name: str, data: Any, like: Value | None = None) -> torch.Tensor:
    """A tensor as it is; an array or list on the device of what it replaces."""
    if isinstance(data, torch.Tensor):
        return data
    if isinstance(data, np.ndarray) and (not data.flags.writeable or min(data.strides, default=0) < 0):
        data = data.copy()
    try:
        tensor = torch.as_tensor(data, device=like.device if like else None)
        # Python's numbers have no width of their own, but 0.5 must not be cut to an integer.
        if (
            like
            and like.dtype
            and not isinstance(data, np.ndarray)
            and torch.can_cast(tensor.dtype, like.dtype)
        ):
            tensor = torch.as_tensor(data, dtype=like.dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(
            f"`{name}` needs a tensor, an array or a list of numbers, and got a {type(data).__name__} ({error})."
        ) from None
    return tensor


def check_fit(fed: Mapping[Value, torch.Tensor], strict: frozenset[Value]) -> None:
    """Placeholders and state (`strict`) have a fixed type; a free size is the same everywhere."""
    free: dict[str, tuple[int, Value]] = {}
    for value, tensor in fed.items():
        shape = tensor.shape
        if value in strict or (value.live and value.has_free_size and len(shape) != len(value.shape)):
            fits = len(shape) == len(value.shape) and all(
                not isinstance(size, int) or size == actual for size, actual in zip(value.shape, shape)
            )
            if not fits or tensor.dtype != value.dtype:
                cast = f" Convert it with `.to(torch.{dtype_text(value.dtype)})`." if fits else ""
                raise Refusal(
                    f"What was fed as `{value.name}` does not fit: it is {dtype_text(tensor.dtype)} "
                    f"{shape_text(tuple(shape))}, and the graph needs {type_text(value)}.{cast}\n"
                    f"Declared at {value.site.quote()}"
                )
        if value.live is not None and len(shape) == len(value.shape):
            for size, actual in zip(value.shape, shape):
                if isinstance(size, str) and free.setdefault(size, (actual, value))[0] != actual:
                    first, other = free[size]
                    raise Refusal(
                        f"The free size `{size}` is {first} in `{other.name}` but {actual} in `{value.name}`.\n"
                        f"Declared at {value.site.quote()}"
                    )

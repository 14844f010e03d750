"""The one test for NaNs and infinities."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch


def all_finite(tensors: Iterable[object]) -> bool:
    """Whether no tensor among these has a NaN or an infinity."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not tensor.is_nested:
            if not can_be_nan(tensor.dtype) or tensor.is_meta:
                continue
            # A sum can overflow although every element is finite.
            if not math.isfinite(abs(probe(tensor).item())) and not tensor.isfinite().all():
                return False
    return True


def probe(tensor: torch.Tensor) -> torch.Tensor:
    """One number, computed on the tensor's device, that is not finite if an element is not."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.sum(dtype=torch.float32) if tensor.itemsize < 4 else tensor.sum()


def can_be_nan(dtype: torch.dtype) -> bool:
    # One-byte floats and `chalf` support next to no ops.
    return (dtype.is_floating_point and dtype.itemsize > 1) or (dtype.is_complex and dtype is not torch.chalf)

"""The one test for NaNs and infinities."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from nbkit import compat

_COPIED = 1 << 15
# One-byte floats and `chalf` support next to no ops.
CAN_BE_NAN = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1
) - {torch.chalf}


def all_finite(tensors: Iterable[object]) -> bool:
    """Whether no tensor among these has a NaN or an infinity. Each device is waited for once."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if not (isinstance(tensor, torch.Tensor) and tensor.dtype in CAN_BE_NAN and has_elements(tensor)):
            continue
        # The CPU need not be waited for, so its tensors are cleared one by one, which is quicker.
        if not (tensor.is_cpu and is_finite(probe(tensor) if tensor.dim() else tensor)):
            by_device.setdefault(tensor.device, []).append(tensor)
    for group in by_device.values():
        # A sum can overflow although every element is finite.
        if not is_finite(_total(group)) and not torch.stack([t.isfinite().all() for t in group]).all():
            return False
    return True


def _total(tensors: list[torch.Tensor]) -> torch.Tensor:
    if len(tensors) == 1:
        return probe(tensors[0])
    # Copying a small tensor takes less time than starting to sum it.
    pieces = [
        t if t.nbytes <= _COPIED and type(t) is torch.Tensor and not t.requires_grad else probe(t)
        for t in tensors
    ]
    return probe(compat.flatten_all(pieces))


def is_finite(number: torch.Tensor) -> bool:
    return math.isfinite(abs(number.item()))


def probe(tensor: torch.Tensor) -> torch.Tensor:
    """One number, computed on the tensor's device, that is not finite if an element is not."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.sum(dtype=torch.float32) if tensor.itemsize < 4 else tensor.sum()


def has_elements(tensor: torch.Tensor) -> bool:
    """Whether it is a plain grid of numbers that can be read."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)

"""Numbers and tensors in a few words."""

from __future__ import annotations

import math

import torch

_SPELLED_OUT = 6


def number_text(number: float) -> str:
    """
    >>> number_text(0.123456), number_text(float("nan")), number_text(-0.0)
    ('0.1235', 'NaN', '0')
    """
    return "NaN" if math.isnan(number) else f"{number + 0.0:.4g}"


def summary(tensor: torch.Tensor) -> str:
    """
    >>> summary(torch.tensor([4, 0, 2])), summary(torch.arange(10.0)), summary(torch.arange(10) > 6)
    ('[4, 0, 2]', 'between 0 and 9', 'True in 3 of 10 places')
    """
    if tensor.numel() == 0:
        return "empty"
    if tensor.dtype is torch.bool:
        return f"True in {int(tensor.sum())} of {tensor.numel()} places"
    if tensor.is_complex():
        return f"{summary(tensor.abs())} in magnitude"
    if tensor.dim() == 0:
        return number_text(tensor.item())
    if tensor.dim() == 1 and len(tensor) <= _SPELLED_OUT:
        return f"[{', '.join(map(number_text, tensor.tolist()))}]"
    if nans := int(tensor.isnan().sum()):
        return f"NaN in {nans} of {tensor.numel()} places"
    low, high = (number_text(end.item()) for end in (tensor.min(), tensor.max()))
    return f"all {low}" if low == high else f"between {low} and {high}"

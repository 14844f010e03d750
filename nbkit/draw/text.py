"""Short texts for shapes, numbers and calls."""

from __future__ import annotations

import torch

from nbkit.graph.node import Value, dtype_text

_MOST_NUMBERS = 4


def clip(text: str, width: int = 44) -> str:
    """One printable line."""
    text = "".join(c if c.isprintable() else " " for c in text[: width + 1])
    return text if len(text) <= width else text[: width - 1] + "…"


def count(number: int, noun: str) -> str:
    """
    >>> count(1, "op"), count(2080, "op"), count(124_439_808, "parameter")
    ('1 op', '2,080 ops', '124.4M parameters')
    """
    for size, letter in ((10**9, "B"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.1f}{letter} {noun}s"
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shape(value: Value) -> str:
    """Such as `batch × 10`, with the dtype unless that is float32."""
    if value.dtype is None:
        return ""
    sizes = " × ".join("?" if size is None else str(size) for size in value.shape) or "scalar"
    if len(value.shape) == 1:
        sizes = f"({sizes},)"  # or it would read as a value
    return sizes if value.dtype is torch.float32 else f"{sizes} {dtype_text(value.dtype)}"


def numbers(tensor: torch.Tensor | None, most: int = _MOST_NUMBERS) -> str | None:
    """The contents of a tensor that has only a few.

    >>> numbers(torch.tensor([[0.5, -2.0]])), numbers(torch.zeros(9))
    ('[[0.5, -2]]', None)
    """
    if not is_readable(tensor) or tensor is None or tensor.numel() > most or tensor.ndim > 4:
        return None
    return _nested(tensor.tolist())


def is_readable(tensor: torch.Tensor | None) -> bool:
    if tensor is None or getattr(tensor, "has_no_value", False):
        return False
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


def _nested(item: object) -> str:
    if isinstance(item, list):
        return f"[{', '.join(map(_nested, item))}]"
    return f"{item + 0:.4g}" if isinstance(item, float | complex) else str(item)

"""Short texts for shapes, numbers and calls."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from nbkit.graph.listing import call_text
from nbkit.graph.node import Kind, Node, Value, dtype_text

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "matmul": "@", "pow": "**",
    "floordiv": "//", "mod": "%", "gt": ">", "lt": "<", "ge": ">=", "le": "<=", "eq": "==", "ne": "!=",
    "and": "&", "or": "|", "add_": "+=", "sub_": "-=", "mul_": "*=", "div_": "/=",
}  # fmt: skip
_REFLECTED = {"rsub": "-", "rdiv": "/", "rtruediv": "/", "rpow": "**", "rmatmul": "@"}
_MOST_NUMBERS = 4
UNNAMED = "…"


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


def numbers(tensor: torch.Tensor | None) -> str | None:
    """The contents of a tensor that has only a few.

    >>> numbers(torch.tensor([[0.5, -2.0]])), numbers(torch.zeros(9))
    ('[[0.5, -2]]', None)
    """
    if not is_readable(tensor) or tensor is None or tensor.numel() > _MOST_NUMBERS or tensor.ndim > 2:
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


def call(node: Node, names: Mapping[Value, str]) -> str:
    """The call as people write it: `a * b`, `relu(h)`."""
    method = node.op.rpartition(".")[2]
    if node.kind in (Kind.UPDATE, Kind.SETTING) and (
        node.args[1:2] == (method,) or method in ("train", "eval")
    ):
        return f"{type(node.args[0]).__name__}.{method}()"
    if node.kind is Kind.BACKWARD and node.result is None and node.inputs:
        return f"{names[node.inputs[0]]}.backward()".removeprefix(f"{UNNAMED}.")

    if getattr(node.func, "__name__", "") == "__get__" and node.inputs and node.guard is None:
        return f"{names[node.inputs[0]]}.{node.op}".removeprefix(UNNAMED)
    says_nothing = all(isinstance(arg, Value) and names[arg] == UNNAMED for arg in node.args)
    if node.inputs and says_nothing and not node.kwargs and node.guard is None:
        return node.op

    def argument(item: object) -> str:
        return call_text(node.copy(op="", args=(item,), kwargs={}, result=None, touches=()), names)[1:-1]

    if len(node.args) == 2 and not node.kwargs and node.guard is None:
        left, right = map(argument, node.args)
        if node.op in _OPERATORS:
            return f"{left} {_OPERATORS[node.op]} {right}"
        if node.op in _REFLECTED:
            return f"{right} {_REFLECTED[node.op]} {left}"
        if node.op == "getitem":
            return f"{left}[{right[1:-1].rstrip(',') if isinstance(node.args[1], tuple) else right}]"
    whole = call_text(node.copy(result=None), names)
    if node.kind is Kind.LOST:
        return "cannot be replayed" if node.result is None else "forgotten"
    if (len(whole) > 30 or whole.count(UNNAMED) > 2) and node.guard is None:
        operands = [names[value] for value in node.inputs[:3]] + [UNNAMED] * (len(node.inputs) > 3)
        return node.op if set(operands) <= {UNNAMED} else clip(f"{node.op}({', '.join(operands)})")
    return whole

"""Cheaper calls with exactly the same result. On small tensors, Python wrappers cost as much as ops."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from nbkit import compat
from nbkit.graph.node import Node, Value

_ARITHMETIC = (torch.Tensor.add, torch.Tensor.sub, torch.Tensor.mul, torch.Tensor.div)


class Number(NamedTuple):
    """A Python number, and the tensor that torch would make of it each time that it meets a float32."""

    beside: Value
    tensor: torch.Tensor
    number: float


def direct(node: Node) -> tuple[Any, Any, dict[str, Any]]:
    """The function, arguments and options to call in place of the node's own."""
    func, args, kwargs = node.func, node.args, node.kwargs
    if func is F.relu and not kwargs.get("inplace"):
        return torch.relu, args[:1], {}
    if func is F.dropout and kwargs.get("training") is False:
        return same, args[:1], {}
    if func is F.layer_norm and kwargs.keys() == {"weight", "bias", "eps"}:
        return torch.layer_norm, (*args, kwargs["weight"], kwargs["bias"], kwargs["eps"]), {}
    if func is torch.Tensor.split and len(args) == 2 and type(args[1]) is int:
        return compat.split_evenly, args, kwargs
    if func in _ARITHMETIC and len(args) == 2 and not kwargs and type(args[1]) in (int, float):
        first = args[0]
        plain = type(first) is Value and first.dtype is torch.float32 and None not in first.shape
        # Zero is left out because the cache would take -0.0 for it.
        if plain and first.device.type == "cpu" and 0 < abs(args[1]) < 2**53:
            return func, (first, Number(first, _as_float32(args[1]), args[1])), {}
    return func, args, kwargs


@functools.lru_cache(maxsize=1024)
def _as_float32(number: float) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.float64, device="cpu").float()


def same(item: Any) -> Any:
    return item

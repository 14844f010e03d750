"""The local derivative of one small op. Autograd never forms it, so the op is run again on copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from nbkit.graph.node import Node, Value, fill, paired
from nbkit.observe.evidence import readable

# The most elements of a result and of an operand, and of all of an op's operands together.
_SIDE = 16
_OPERANDS = 512


def copies(operands: Mapping[Value, Any]) -> dict[Value, Any]:
    """What `jacobian` will need; nothing if the op is too large."""
    tensors = {value: real for value, real in operands.items() if isinstance(real, torch.Tensor)}
    if not all(map(readable, tensors.values())) or sum(t.numel() for t in tensors.values()) > _OPERANDS:
        return {}
    return {**operands, **{value: tensor.detach().clone() for value, tensor in tensors.items()}}


def jacobian(
    node: Node,
    operands: Mapping[Value, Any],
    result: Value,
    operand: Value,
    incoming: torch.Tensor,
    outgoing: torch.Tensor,
) -> torch.Tensor | None:
    """A row for each element of the result, and a column for each of the operand.

    None unless it takes `incoming` to `outgoing`, as autograd did.
    """
    sizes = incoming.numel(), outgoing.numel()
    if min(sizes) == 0 or max(sizes) > _SIDE or incoming.is_complex() or outgoing.is_complex():
        return None
    if node.opaque or node.random:
        # Running it again would call the user's code, or draw again. One number can be divided out.
        ratio = (outgoing / incoming).reshape(1, 1) if sizes == (1, 1) else None
        return ratio if ratio is not None and ratio.isfinite() else None
    if operand not in operands:
        return None

    def call(varied: torch.Tensor) -> torch.Tensor:
        given = {**operands, operand: varied}
        real = {v: item.clone() if isinstance(item, torch.Tensor) else item for v, item in given.items()}
        args, kwargs = fill((node.args, node.kwargs), real.__getitem__)
        returned = node.func(*args, **kwargs)
        return dict(paired(node.result, args[0] if node.returns_first else returned))[result]

    try:
        matrix = torch.autograd.functional.jacobian(call, operands[operand]).reshape(sizes)
    except RuntimeError:
        # Under autocast, say, the operands go together only after a cast.
        return None
    product = (incoming.reshape(-1, 1) * matrix).sum(0).to(outgoing.dtype)
    tolerance = torch.finfo(outgoing.dtype).eps ** 0.5
    agrees = torch.allclose(product, outgoing.flatten(), tolerance, tolerance, equal_nan=True)
    return matrix if agrees else None

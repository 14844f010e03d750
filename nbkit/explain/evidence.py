"""What is noted about a NaN at the moment it is found. Small, so that it can be kept for good."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbkit.graph.node import Node, Value


@dataclass(frozen=True)
class Trouble:
    """The elements of a tensor that are not finite."""

    nans: int
    infinities: int
    position: tuple[int, ...] | None


def measure(tensor: torch.Tensor) -> Trouble | None:
    nans, bad = tensor.isnan(), ~tensor.isfinite()
    if not bad.any():
        return None
    first = (nans if nans.any() else bad).nonzero()[0]
    return Trouble(int(nans.sum()), int(bad.sum() - nans.sum()), tuple(first.tolist()))


def note_result(node: Node, value: Value, probe: torch.Tensor) -> bool:
    """Note a suspect result on its node, and say whether the trouble was born there."""
    tensor = value.peek()
    node.trouble = measure(probe if tensor is None else tensor)
    value.suspect = node.trouble is not None
    return value.suspect and not any(operand.suspect for operand in node.inputs)


def note_gradient(node: Node, backward: Node, incoming: Sequence[Any], outgoing: Sequence[Any]) -> bool:
    """Note that a node turned finite gradients into ones that are not."""
    node.gradient_trouble = next(filter(None, (measure(g) for g in outgoing if g is not None)), None)
    return True


def same_birth(node: Node, earlier: Node) -> bool:
    return node.site is earlier.site

"""Measuring layers: their gradients, weights and outputs. Large tensors are judged by a sample."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Family, is_a, plain

_WEIGHT_SAMPLE = 4096
_OUTPUT_SAMPLE = 1 << 16
# An activation is saturated within this distance of a limit.
_MARGIN = 0.01


class Trained(NamedTuple):
    """A weight that a backward pass has just reached."""

    value: Value
    tensor: torch.Tensor
    gradient: torch.Tensor


def layer_name(weight: Value) -> str:
    """The module of a parameter, or else the tensor's own name."""
    name = weight.tracked.name or weight.name or f"unnamed {weight.memory}"
    module, _, attribute = name.rpartition(".")
    return module if attribute.startswith(("weight", "bias", "in_proj")) and module else name


def by_layer(weights: Iterable[Trained]) -> dict[str, list[Trained]]:
    """Each layer's weights, the largest first. Layers are in the order that they were made."""
    layers = defaultdict(list)
    for weight in sorted(weights, key=lambda weight: weight.value.memory):
        if weight.tensor.is_floating_point() and weight.tensor.numel():
            layers[layer_name(weight.value)].append(weight)
    return {name: sorted(group, key=lambda w: -w.tensor.numel()) for name, group in layers.items()}


def sample_of(weight: torch.Tensor) -> torch.Tensor:
    """A copy of some elements, the same ones each time."""
    flat = weight.detach().reshape(-1)
    # An odd stride does not stay in one column of a matrix whose width is a power of two.
    return _widened(flat[:: len(flat) // _WEIGHT_SAMPLE | 1], copy=True)


def norm(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.itemsize < 4 else None)


def cosine(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first / norm(first)) @ (second / norm(second))


def root_mean_square(length: float, count: int) -> float:
    return length / math.sqrt(count)


def spread_of(output: torch.Tensor) -> torch.Tensor:
    return _some_rows(output).std(correction=0)


def stuck_share(node: Node, output: torch.Tensor) -> torch.Tensor | None:
    """The share of an activation's units that pass no gradient back. None for any other op.

    A unit of a ReLU is dead if it is zero for the whole batch.
    """
    if is_a(node, Family.DIES):
        rows = torch.atleast_2d(_some_rows(output))
        # The units of an image are its channels.
        units = rows.transpose(0, 1).flatten(1) if rows.dim() > 3 else rows.flatten(0, -2).T
        return (units.amax(dim=1) <= 0).float().mean()
    if is_a(node, Family.SATURATES):
        # Each of them rises all the way, so its limits are its values at the two infinities.
        low, high = getattr(torch, plain(node))(torch.tensor([-math.inf, math.inf], device="cpu")).tolist()
        rows = _some_rows(output)
        return ((rows < low + _MARGIN) | (rows > high - _MARGIN)).float().mean()
    return None


def as_numbers(scalars: Sequence[torch.Tensor]) -> list[float]:
    """Read many one-element tensors, waiting for each device only once."""
    numbers = [math.nan] * len(scalars)
    for device in {scalar.device for scalar in scalars}:
        positions = [at for at, scalar in enumerate(scalars) if scalar.device == device]
        for at, number in zip(positions, torch.stack([scalars[at] for at in positions]).tolist()):
            numbers[at] = number
    return numbers


def _some_rows(output: torch.Tensor) -> torch.Tensor:
    output = output.detach()
    if output.numel() > _OUTPUT_SAMPLE:
        output = output[: max(len(output) * _OUTPUT_SAMPLE // output.numel(), 2)]
    return _widened(output)


def _widened(tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
    return tensor.to(torch.float32 if tensor.itemsize < 4 else tensor.dtype, copy=copy)

"""What the nodes that `averaged` adds do, on torch.distributed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist


class Workers:
    """One worker's view of the others."""

    # This worker's share in the next average: one over the number that have a batch, or 0 if it has none.
    share = 1.0

    def average_gradients(self, *weights: torch.Tensor) -> None:
        self._average([weight.grad for weight in weights if weight.grad is not None])

    def average(self, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """For the results of `torch.autograd.grad`, which may share memory and so cannot be written to."""
        copies = tuple(gradient.clone() for gradient in gradients)
        self._average(copies)
        return copies

    def broadcast(self, *buffers: torch.Tensor) -> None:
        flat = _flat(buffers)
        dist.broadcast(flat, 0)
        # Through `.data`, since a backward pass that is still to come may have saved these buffers.
        _unflatten(flat, [buffer.data for buffer in buffers])

    def _average(self, gradients: Sequence[torch.Tensor]) -> None:
        dense = [gradient for gradient in gradients if not gradient.is_sparse]
        if dense:
            _unflatten(self._mean(_flat(dense)), dense)
        for gradient in gradients:
            if gradient.is_sparse:
                self._mean(gradient)

    def _mean(self, tensor: torch.Tensor) -> torch.Tensor:
        # Not times zero, which would keep a NaN.
        dist.all_reduce(tensor.mul_(self.share) if self.share else tensor.zero_())
        return tensor


def _flat(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
        tensor.copy_(part.view_as(tensor))

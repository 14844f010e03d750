"""Example sizes: how nbkit tells which sizes follow a free size, without symbolic algebra.

Shapes are inferred in four worlds, each with other numbers for the free sizes. A size that is the
same in all of them is fixed. This only decides what is shown and what Python may follow: every size
that Python reads is either recorded as a node or guarded, so a wrong guess cannot give a wrong value.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nbkit.graph.node import Shape

WORLDS = 4
# Stand-ins for a size that depends on data.
UNKNOWN = (2, 3, 6, 12)
UNSUPPORTED = (
    "sparse and nested tensors have no shape inference. "
    "`nn.TransformerEncoder` makes nested ones in evaluation, unless `enable_nested_tensor=False`"
)
# Two small worlds suit a short context, and two large ones a stack of pooling layers.
_SMALL = ((5, 6), (7, 4), (3, 8), (6, 2), (2, 7), (8, 3), (4, 5))


class Meta(NamedTuple):
    """All that shape inference knows about a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    leaf: bool = True

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Meta:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise NotImplementedError(UNSUPPORTED)
        shape, stride = tuple(tensor.shape), tensor.stride()
        return cls(shape, stride, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf)

    def resized(self, shape: Sequence[int]) -> Meta:
        if tuple(shape) == self.shape:
            return self
        return self._replace(shape=tuple(shape), stride=torch.empty(shape, device="meta").stride())

    def build(self, fill: float | None = None) -> torch.Tensor:
        """A tensor like this. Under a fake mode it takes no memory."""
        options: dict[str, Any] = {
            "dtype": self.dtype,
            "device": self.device,
            "requires_grad": self.requires_grad,
        }
        with torch.inference_mode(False), torch.enable_grad():
            if self.leaf and fill is None:
                return torch.empty_strided(self.shape, self.stride, **options)
            if not self.leaf and 0 not in self.stride:
                # No view, where that can be helped: `detach_` refuses those.
                tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)
                if torch.empty_like(tensor).stride() == self.stride:
                    return tensor.copy_(torch.full((), fill or 0, **options))
            reach = 1 + sum(max(size - 1, 0) * step for size, step in zip(self.shape, self.stride))
            tensor = torch.full((reach,), fill or 0, **options).clone().as_strided(self.shape, self.stride)
            return tensor.detach().requires_grad_(self.requires_grad) if self.leaf else tensor


class FreeSizes:
    """The example numbers of each free size in a recording."""

    def __init__(self) -> None:
        self.numbers: dict[str, tuple[int, ...]] = {}

    def declare(self, name: str, actual: int | None = None) -> tuple[int, ...]:
        """The first world is the real one, if there is one."""
        if name not in self.numbers:
            index = len(self.numbers)
            small = _SMALL[index % len(_SMALL)]
            self.numbers[name] = (*small, 32 * (3 + 2 * index), 32 * (5 + 4 * index))
            if actual is not None:
                self.numbers[name] = (
                    actual,
                    actual + 1 + index,
                    (2 + index) * max(actual, 1),
                    max(actual - 1, 1),
                )
        elif actual is not None:
            self.numbers[name] = (actual, *self.numbers[name][1:])
        return self.numbers[name]

    def shape(self, examples: Sequence[Meta | None], vague: bool) -> Shape:
        """The shape to show, given a tensor's examples."""
        rank = len(next(meta for meta in examples if meta).shape)
        alike = [meta if meta and len(meta.shape) == rank else None for meta in examples]
        return tuple(self.label([meta and meta.shape[dim] for meta in alike], vague) for dim in range(rank))

    def label(self, sizes: Sequence[Any], vague: bool) -> int | str | None:
        """
        >>> free = FreeSizes()
        >>> free.label([2 * n for n in free.declare("batch")], vague=False)
        '2*batch'
        """
        worlds = [world for world, size in enumerate(sizes) if size is not None]
        seen = [sizes[world] for world in worlds]
        if len(set(seen)) == 1:
            return seen[0]
        terms = {name: [numbers[world] for world in worlds] for name, numbers in self.numbers.items()}
        for (a, first), (b, second) in itertools.combinations_with_replacement(list(terms.items()), 2):
            terms[f"{a}*{b}"] = [x * y for x, y in zip(first, second)]
        for name, numbers in terms.items():
            factor, offset = seen[0] // max(numbers[0], 1), seen[0] - numbers[0]
            if seen == [number * factor for number in numbers]:
                return name if factor == 1 else f"{factor}*{name}"
            if seen == [number + offset for number in numbers]:
                return f"{name}{offset:+}"
        return None if vague else "?"

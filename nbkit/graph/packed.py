"""Small tensors as plain bytes. `Budget.pack` says why."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from nbkit import compat

# A result up to this many bytes is kept, for pictures and reports.
SMALL = 1 << 16
# The bytes at the start of a generator's state that change with every draw.
_POSITION = 24


class Packed(NamedTuple):
    storage: bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    version: int | None

    @property
    def size(self) -> int:
        return len(self.storage)

    def unpack(self) -> torch.Tensor:
        with compat.without_overrides(), torch.inference_mode(False):
            elements = torch.frombuffer(bytearray(self.storage), dtype=self.dtype).clone()
            tensor = elements.new_empty(0).set_(
                elements.untyped_storage(), self.offset, self.shape, self.strides
            )
            compat.set_version(tensor, self.version or 0)
        return tensor


def pack(tensor: torch.Tensor) -> Packed | None:
    """None unless it is an ordinary small tensor on the CPU.

    >>> pack(torch.arange(6).view(2, 3).T[1:]).unpack()
    tensor([[1, 4],
            [2, 5]])
    """
    ordinary = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if not ordinary or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.requires_grad or compat.is_transformed(tensor):
        return None
    storage = tensor.untyped_storage()
    # One that cannot be resized is shared with an array, through which it may yet be written.
    if not (0 < storage.nbytes() <= SMALL and storage.resizable() and storage.data_ptr()):
        return None
    if storage.nbytes() % tensor.itemsize:
        return None
    return Packed(
        ctypes.string_at(storage.data_ptr(), storage.nbytes()),
        tensor.dtype,
        tuple(tensor.shape),
        tensor.stride(),
        int(tensor.storage_offset()),
        compat.version(tensor),
    )


class PackedStreams(Sequence[tuple[torch.Generator | torch.device, torch.Tensor]]):
    """The states of random streams before a draw, as bytes. It reads like the list that it was made of."""

    __slots__ = ("_states",)

    def __init__(
        self,
        streams: Iterable[tuple[torch.Generator | torch.device, torch.Tensor]],
        earlier: PackedStreams | None,
    ) -> None:
        tables = [table for _, _, table in earlier._states] if earlier else []
        self._states: list[tuple[torch.Generator | torch.device, bytes, bytes]] = []
        for source, state in streams:
            data = ctypes.string_at(state.data_ptr(), state.nbytes)
            table = data[_POSITION:]
            # Small draws only move a position in the generator's 5 KB table, which they can share.
            self._states.append(
                (source, data[:_POSITION], tables[tables.index(table)] if table in tables else table)
            )

    def __len__(self) -> int:
        return len(self._states)

    def __getitem__(self, index: Any) -> Any:
        source, position, table = self._states[index]
        with compat.without_overrides():
            return source, torch.frombuffer(bytearray(position + table), dtype=torch.uint8)

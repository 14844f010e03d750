"""Tensors as views of stored bytes, so that their strides and their shared memory survive."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbkit.store import data
from nbkit.store.portable import NotPortable
from nbkit.store.tables import Damaged, Entry, Table, brief

# The widest dtype. Storages start and end on a multiple of it, so that any dtype can view them.
_ALIGNMENT = 16
# A view can repeat elements, so a few bytes could stand for any number of them.
MOST_REPEATED = 1 << 31
_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr)


class TensorWriter:
    def __init__(self) -> None:
        self.table = Table(self._describe)

    def _describe(self, tensor: torch.Tensor) -> dict[str, Any]:
        unusual = tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.layout not in _LAYOUTS
        if unusual or tensor.is_conj() or tensor.is_neg():
            raise NotPortable(
                "a tensor there is nested, quantized, conjugated, on the meta device or of an unusual layout"
            )
        if tensor.layout is torch.strided and tensor.numel() > max(_span(tensor)[1], MOST_REPEATED):
            raise NotPortable(f"a tensor there repeats its elements to more than {MOST_REPEATED:,}")
        entry: dict[str, Any] = {
            "dtype": data.constant_name(tensor.dtype),
            "shape": list(tensor.shape),
            "device": data.device_name(tensor.device),
            "parameter": isinstance(tensor, torch.nn.Parameter),
            "requires_grad": tensor.requires_grad,
            "grad": self.table(tensor.grad) if tensor.is_leaf else None,
        }
        if tensor.layout is not torch.strided:
            parts = [self.table(part.contiguous()) for part in _parts(tensor.detach())]
            entry |= {"layout": data.constant_name(tensor.layout), "parts": parts}
        return brief(entry)

    def storages(self) -> dict[str, torch.Tensor]:
        """Copy the contents, and add to each entry where its own are."""
        groups = defaultdict(list)
        for tensor, entry in zip(self.table.objects, self.table.entries):
            if tensor.layout is torch.strided:
                address = tensor.untyped_storage().data_ptr() if tensor.numel() else None
                groups[tensor.device, address].append((tensor.detach(), entry))
        return {str(number): _packed(group, str(number)) for number, group in enumerate(groups.values())}


def _parts(sparse: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if sparse.layout is torch.sparse_csr:
        return sparse.crow_indices(), sparse.col_indices(), sparse.values()
    sparse = sparse.coalesce()
    return sparse.indices(), sparse.values()


def _packed(group: list[tuple[torch.Tensor, dict[str, Any]]], name: str) -> torch.Tensor:
    """Only what the tensors show is copied: a batch must not bring its whole data set along."""
    spans = [_span(tensor) for tensor, _ in group]
    start = min(first for first, _ in spans) // _ALIGNMENT * _ALIGNMENT
    length = math.ceil((max(end for _, end in spans) - start) / _ALIGNMENT) * _ALIGNMENT
    storage = torch.zeros(max(length, _ALIGNMENT), dtype=torch.uint8, device="cpu")
    for (tensor, entry), (first, _) in zip(group, spans):
        offset, stride = (first - start) // tensor.itemsize, tensor.stride()
        entry.update(storage=name, offset=offset, stride=list(stride))
        # An expanded tensor repeats elements, and cannot be copied into.
        once = [size if step else min(size, 1) for size, step in zip(tensor.shape, stride)]
        storage.view(tensor.dtype).as_strided(once, stride, offset).copy_(tensor.as_strided(once, stride))
    return storage


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to its last."""
    if tensor.numel() == 0:
        return 0, 0
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


class TensorReader:
    def __init__(self, entries: Sequence[Entry], storages: Mapping[str, torch.Tensor]) -> None:
        self._storages = storages
        self._placed: dict[tuple[str, torch.device], torch.Tensor] = {}
        # The devices that this machine lacks. Their tensors stay on the CPU, so the graph can be looked at.
        self.missing: set[str] = set()
        self.table: list[torch.Tensor] = []
        for entry in entries:
            self.table.append(self._tensor(entry))

    def _tensor(self, entry: Entry) -> torch.Tensor:
        shape = entry.items("shape", int)
        tensor = self._sparse(entry, shape) if "layout" in entry.fields else self._strided(entry, shape)
        if entry.flag("parameter"):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        tensor.requires_grad_(entry.flag("requires_grad"))
        tensor.grad = entry.maybe("grad", self.table)
        return tensor

    def _strided(self, entry: Entry, shape: list[int]) -> torch.Tensor:
        dtype = data.constant(entry.get("dtype", str), torch.dtype)
        storage = self._storage(entry.get("storage", str), data.device(entry.get("device", str)))
        # Torch checks that the view lies within the storage.
        view = storage.view(dtype).as_strided(shape, entry.items("stride", int), entry.get("offset", int))
        if view.numel() > max(len(storage), MOST_REPEATED):
            raise Damaged(f"a tensor repeats its elements to more than {MOST_REPEATED:,}")
        # To autograd it is to be a tensor of its own, not a view.
        return view.data

    def _sparse(self, entry: Entry, shape: list[int]) -> torch.Tensor:
        parts: Any = entry.several("parts", self.table)
        if not all(part.is_contiguous() for part in parts):
            raise Damaged("the parts of a sparse tensor are not contiguous")
        if entry.choice("layout", ("sparse_coo", "sparse_csr")) == "sparse_coo":
            indices, values = parts
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=True)
        rows, columns, values = parts
        return torch.sparse_csr_tensor(rows, columns, values, shape, check_invariants=True)

    def _storage(self, name: str, device: torch.device) -> torch.Tensor:
        if not is_available(device):
            self.missing.add(str(device))
            device = torch.device("cpu")
        if name not in self._storages or self._storages[name].dtype is not torch.uint8:
            raise Damaged(f"it has no storage {name!r:.40}")
        key = name, torch.device("cpu") if device.type == "cpu" else device
        if key not in self._placed:
            self._placed[key] = self._storages[name].to(device, copy=True)
        return self._placed[key]


def is_available(device: torch.device) -> bool:
    if device.type in ("cpu", "meta"):
        return device.type == "cpu"
    return (device.index or 0) < torch.get_device_module(device).device_count()

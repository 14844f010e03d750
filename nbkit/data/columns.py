"""One field of all samples, as an .npy file: streamed out, then read through a memory map."""

import os
from array import array
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from nbkit.data.values import TEXT, Value, stored_dtype

# The shape is known only after the last sample, so room is kept for a header of any shape.
_HEADER_BYTES = 512


def _header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    start = np.lib.format.magic(1, 0) + (_HEADER_BYTES - 10).to_bytes(2, "little")
    text = repr({"descr": dtype.str, "fortran_order": False, "shape": shape})
    return (start + text.encode()).ljust(_HEADER_BYTES - 1) + b"\n"


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


class ColumnWriter:
    """Appends a field's values to an open file, checking that they agree."""

    def __init__(self, field: str, file: BinaryIO, first: Value) -> None:
        self.field, self.file = field, file
        self.model, self.model_index = first, 0  # what later values must look like
        self.rows = 0
        # Where each value starts and ends; None for as long as all have the same length.
        self.offsets = array("q", [0]) if first.dtype in TEXT else None
        file.seek(_HEADER_BYTES)

    def append(self, value: Value) -> None:
        if not _compatible(value, self.model):
            raise ValueError(
                f"Sample {self.rows}: {self.field} is {value}, but in sample {self.model_index} it is "
                f"{self.model}. Convert it in the source: a field keeps one dtype, and only its first "
                "size may vary."
            )
        if self.offsets is None and (value.shape != self.model.shape or value.dtype in TEXT):
            self.offsets = array("q", (row * self.model.shape[0] for row in range(self.rows + 1)))
        if self.offsets is not None:
            self.offsets.append(self.offsets[-1] + value.shape[0])
        if self.model.is_blank and not value.is_blank:
            self.model, self.model_index = value, self.rows
        self.file.write(value.data)
        self.rows += 1

    def finish(self) -> dict[str, Any]:
        """Completes the files and returns the column's entry in the manifest."""
        shape = (self.rows, *self.model.shape)
        if self.offsets is not None:
            shape = (self.offsets[-1], *self.model.shape[1:])
            with Path(self.file.name).with_suffix(".offsets.npy").open("wb") as file:
                file.write(_header(np.dtype("int64"), (self.rows + 1,)))
                file.write(self.offsets)
                flush_to_disk(file)
        self.file.seek(0)
        self.file.write(_header(stored_dtype(self.model.dtype), shape))
        flush_to_disk(self.file)
        ragged = self.offsets is not None
        return {"field": self.field, "dtype": self.model.dtype, "shape": list(shape), "ragged": ragged}


def _compatible(a: Value, b: Value) -> bool:
    if a.is_blank or b.is_blank:
        return all(value.shape and value.dtype not in ("str", "bytes") for value in (a, b))
    return a.dtype == b.dtype and len(a.shape) == len(b.shape) and a.shape[1:] == b.shape[1:]


class Column:
    """Reads what a `ColumnWriter` wrote; raises ValueError if the files do not match the entry."""

    def __init__(self, path: Path, entry: dict[str, Any], rows: int) -> None:
        self.name, self.dtype = path.name, entry["dtype"]
        self.values = _map(path, stored_dtype(self.dtype), tuple(entry["shape"]))
        self.offsets = None
        if entry["ragged"]:
            ends = self.offsets = _map(path.with_suffix(".offsets.npy"), np.dtype("int64"), (rows + 1,))
            if ends[0] != 0 or ends[-1] != len(self.values) or (ends[1:] < ends[:-1]).any():
                raise ValueError(f"the offsets of {path.name} do not fit its values")
        elif len(self.values) != rows or self.dtype in TEXT:
            raise ValueError(f"{path.name} does not hold {rows} samples")

    def take(self, indices: np.ndarray) -> torch.Tensor | list:
        """These rows, always copied: writing to a tensor over a read-only map would crash Python."""
        if self.offsets is None:
            return self._tensor(self.values.take(indices, axis=0))
        spans = zip(self.offsets[indices].tolist(), self.offsets[indices + 1].tolist())
        pieces = (self.values[start:end] for start, end in spans)
        if self.dtype in TEXT:
            return [self._text(piece, row) for piece, row in zip(pieces, indices)]
        return [self._tensor(piece.copy()) for piece in pieces]

    def _text(self, piece: np.ndarray, row: int) -> Any:
        try:
            return TEXT[self.dtype](piece.tobytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"sample {row} of {self.name} is not valid text") from error

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        tensor, dtype = torch.from_numpy(values), getattr(torch, self.dtype)
        return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _map(path: Path, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    try:
        values = np.lib.format.open_memmap(path, mode="r")  # unlike np.load, reads .npy and nothing else
    except FileNotFoundError:
        raise ValueError(f"{path.name} is missing") from None
    except (OSError, MemoryError):
        raise
    except Exception as error:
        # numpy parses the header as Python, and lets through whatever the parser raises.
        raise ValueError(f"{path.name} is truncated or not an .npy file") from error
    if (values.dtype, values.shape) != (dtype, shape):
        raise ValueError(f"{path.name} holds {values.dtype} {values.shape}, not {dtype} {shape}")
    # A damaged header can parse, and then put the values in another place or another order.
    if values.offset + values.nbytes != path.stat().st_size or not values.flags.c_contiguous:
        raise ValueError(f"{path.name} is not laid out as its header says")
    return np.asarray(values)  # np.memmap's own indexing is slower

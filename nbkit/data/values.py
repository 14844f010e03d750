"""Turns one field of one sample into bytes, and bytes back into text."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

_IN_NUMPY = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_NUMBERS = (int, float, complex, np.number, np.bool_)

# How each kind of text is decoded. "surrogatepass" keeps file names that are not valid Unicode.
TEXT: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": lambda data: data.decode("utf-8", "surrogatepass"),
    "list[str]": lambda data: json.loads(data or b"[]"),
}


class Value(NamedTuple):
    """A field's content. Bytes, because a tensor sent by a worker would cost a file descriptor."""

    dtype: str  # torch's name for it, or a key of TEXT
    shape: tuple[int, ...]
    data: bytes

    @property
    def is_blank(self) -> bool:
        """Whether this is `[]` or `torch.tensor([])`, whose dtype is an accident."""
        return self.shape == (0,) and self.dtype not in TEXT

    def __str__(self) -> str:
        return self.dtype if self.dtype in TEXT else f"{self.dtype} {self.shape}"


def stored_dtype(dtype: str) -> np.dtype:
    """The dtype on disk. Those that numpy lacks are kept as their bits.

    >>> stored_dtype("float32"), stored_dtype("bfloat16")
    (dtype('float32'), dtype('uint16'))
    """
    if dtype in TEXT:
        return np.dtype("uint8")
    if dtype in _IN_NUMPY:
        return np.dtype(dtype)
    if not isinstance(vars(torch).get(dtype), torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {dtype!r}")
    return np.dtype(f"u{getattr(torch, dtype).itemsize}")


def is_sequence(items: list) -> bool:
    """Whether a list is one value, rather than a container of fields.

    >>> is_sequence([[1, 2], [3, 4]]), is_sequence(["a", "b"]), is_sequence([[1, 2], 0])
    (True, True, False)
    """
    kinds = _innermost_types(items)
    return all(issubclass(kind, _NUMBERS) for kind in kinds) or all(isinstance(s, str) for s in items)


def _innermost_types(items: list) -> set[type]:
    if items and all(isinstance(item, list) for item in items):
        return set().union(*map(_innermost_types, items))
    return set(map(type, items))


def encode(value: Any, where: str) -> Value:
    """Copies a value exactly, or refuses in a message that starts with `where`.

    >>> print(encode([1, 2, 3], "x"))
    int64 (3,)
    """
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value, where)
    if isinstance(value, str):
        return _text("str", value.encode("utf-8", "surrogatepass"))
    if isinstance(value, bytes):
        return _text("bytes", bytes(value))
    if isinstance(value, np.ndarray | np.generic):
        return _encode_array(value, where)
    if isinstance(value, list) and value and isinstance(value[0], str):
        return _text("list[str]", json.dumps(value).encode())
    if isinstance(value, (list, *_NUMBERS)):
        return _encode_array(_numbers_to_array(value, where), where)
    found = "None" if value is None else f"of type {type(value).__name__}"
    raise TypeError(
        f"{where} is {found}, which a cache cannot hold. "
        "Make it a tensor, an array, a number, a string, or a list of numbers or strings."
    )


def _text(dtype: str, data: bytes) -> Value:
    return Value(dtype, (len(data),), data)


def _encode_tensor(tensor: torch.Tensor, where: str) -> Value:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        raise TypeError(
            f"{where} is a sparse, nested, quantized or meta tensor, which a cache cannot hold. "
            "Make it a plain one, for example with .to_dense() or .dequantize()."
        )
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in _IN_NUMPY:
        tensor = tensor.detach().resolve_conj().resolve_neg().view(getattr(torch, stored_dtype(dtype).name))
    return Value(dtype, tuple(tensor.shape), tensor.numpy(force=True).tobytes())


def _encode_array(array: Any, where: str) -> Value:
    if np.ma.is_masked(array):
        raise TypeError(f"{where} is a masked array, and a cache would lose its mask. Use .filled().")
    if array.dtype.kind in "UT" and array.ndim <= 1:
        return encode(array.tolist(), where)
    dtype = array.dtype.name
    if dtype not in _IN_NUMPY:
        raise TypeError(f"{where} has numpy dtype {dtype}, which torch lacks. Convert it with .astype().")
    # astype, because some file formats hand out big-endian arrays.
    return Value(dtype, array.shape, array.astype(dtype, copy=False).tobytes())


def _numbers_to_array(numbers: Any, where: str) -> np.ndarray:
    # Left to itself, numpy would round integers past int64 to floats.
    whole = _innermost_types([numbers]) == {int}
    try:
        return np.array(numbers, dtype=np.int64 if whole else None)
    except OverflowError:
        raise ValueError(f"{where} has an integer too large for int64. Store it as a string.") from None
    except ValueError:
        raise ValueError(f"{where} holds lists of unequal length. Pad them, or flatten them.") from None

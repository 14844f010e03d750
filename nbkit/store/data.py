"""Arguments and other data as JSON. No form of it stands for anything that can be called."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from nbkit.graph.node import Value
from nbkit.store.portable import NotPortable, plain_argument
from nbkit.store.results import Fields, Record, with_fields
from nbkit.store.tables import Damaged, Table, pick, typed

DEEPEST = 32
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|meta)(:\d{1,2})?")
_MAPPINGS = {"counter": Counter, "record": Record, "dict": dict}
_REFERENCES = {"value": Value, "tensor": torch.Tensor, "generator": torch.Generator}


def encode(item: Any, tables: Mapping[str, Table], depth: int = 0) -> Any:
    """
    >>> encode((1, [None, float("inf")], torch.int8), {})
    {'tuple': [1, [None, {'float': 'inf'}], {'torch': 'int8'}]}
    """
    if depth > DEEPEST:
        raise NotPortable(f"data there is nested more than {DEEPEST} deep")

    def each(items: Any) -> list[Any]:
        return [encode(inner, tables, depth + 1) for inner in items]

    item = plain_argument(item)
    if item is None or type(item) in (bool, int, str) or (type(item) is float and math.isfinite(item)):
        return item
    for tag, kind in _REFERENCES.items():
        if isinstance(item, kind):
            return {tag: tables[tag](item)}
    for tag, kind in _MAPPINGS.items():
        if isinstance(item, kind):
            return {tag: [each(pair) for pair in dict.items(item)]}  # type: ignore[arg-type]
    match item:
        case np.ndarray() | np.generic() if item.dtype.kind in "biufc":
            tag = "array" if isinstance(item, np.ndarray) else "scalar"
            return {tag: tables["tensor"](torch.from_numpy(np.array(item, order="C")))}
        case list():
            return each(item)
        case torch.Size():
            return {"size": each(item)}
        case Fields():
            return {"fields": [each(pair) for pair in zip(item.__match_args__, item)]}
        case tuple():
            return {"tuple": each(item)}
        case slice():
            return {"slice": each((item.start, item.stop, item.step))}
        case float():
            return {"float": repr(float(item))}
        case complex():
            return {"complex": each((item.real, item.imag))}
        case torch.device():
            return {"device": device_name(item)}
    if item is Ellipsis:
        return {"ellipsis": None}
    if isinstance(item, _CONSTANTS):
        return {"torch": constant_name(item)}
    raise NotPortable(f"a {type(item).__name__} there is neither a tensor nor plain data")


def decode(item: Any, tables: Mapping[str, Sequence[Any]], depth: int = 0) -> Any:
    """
    >>> decode({"slice": [1, None, None]}, {})
    slice(1, None, None)
    """
    if depth > DEEPEST:
        raise Damaged(f"its data is nested more than {DEEPEST} deep")

    def each(items: Any) -> list[Any]:
        return [decode(inner, tables, depth + 1) for inner in typed(items, list)]

    if type(item) is not dict:
        return each(item) if type(item) is list else item
    if len(item) != 1:
        raise Damaged(f"{item!r:.40} is not data")
    ((tag, body),) = item.items()
    if tag in _REFERENCES:
        return pick(tables.get(tag, ()), body)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(each(pair) for pair in typed(body, list)))
    match tag:
        case "array":
            return pick(tables["tensor"], body).numpy()
        case "scalar":
            return pick(tables["tensor"], body).numpy()[()]
        case "size":
            return torch.Size(typed(size, int) for size in each(body))  # type: ignore[arg-type]
        case "fields":
            pairs = [each(pair) for pair in typed(body, list)]
            return with_fields([typed(name, str) for name, _ in pairs], [inner for _, inner in pairs])
        case "tuple":
            return tuple(each(body))
        case "slice":
            return slice(*each(body))
        case "float":
            return float(typed(body, str))
        case "complex":
            return complex(*(typed(part, float) for part in each(body)))
        case "device":
            return device(body)
        case "ellipsis":
            return Ellipsis
        case "torch":
            return constant(body, *_CONSTANTS)
    raise Damaged(f"{tag!r:.40} is not a kind of data")


def constant_name(item: Any) -> str | None:
    return None if item is None else str(item).removeprefix("torch.")


def constant(name: Any, *kinds: type) -> Any:
    """A dtype, layout or memory format. Not `getattr`, with which torch imports submodules."""
    if not isinstance(found := vars(torch).get(typed(name, str)), kinds):
        raise Damaged(f"{name!r:.40} is not a {kinds[0].__name__} of this torch")
    return found


def device_name(item: torch.device) -> str:
    if not _DEVICE.fullmatch(str(item)):
        raise NotPortable(f"the file format has no name for the device `{item}`")
    return str(item)


def device(name: Any) -> torch.device:
    if not _DEVICE.fullmatch(typed(name, str)):
        raise Damaged(f"{name!r:.40} is not a device")
    return torch.device(name)

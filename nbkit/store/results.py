"""A traced call's arguments and results, without the classes that they came in."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbkit.graph.node import Value, values_in

_DATA = (Value, type(None), int, float, complex, str, torch.dtype, torch.device, np.ndarray, np.generic)


class Record(dict[str, Any]):
    """Stands for a dataclass or another result object: `record.logits` is `record["logits"]`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(name)
        return self[name]


class Fields(tuple[Any, ...]):
    """Stands for a named tuple."""

    __match_args__: tuple[str, ...] = ()


def with_fields(names: Sequence[str], items: Sequence[Any]) -> Fields:
    """
    >>> with_fields(["values", "indices"], [1, 2]).indices
    2
    """
    # Not `collections.namedtuple`, which compiles the names.
    getters = {name: property(operator.itemgetter(i)) for i, name in enumerate(names) if name[:1] != "_"}
    return type("Fields", (Fields,), {**getters, "__match_args__": tuple(names)})(items)


def without_classes(item: Any) -> Any:
    """Result objects become records of the attributes that are tensors or data."""
    if isinstance(item, (*_DATA, torch.Size)):
        return item
    if isinstance(item, (tuple, list)):
        items = [without_classes(inner) for inner in item]
        if names := getattr(item, "__match_args__", None):
            return with_fields(names, items)
        return items if isinstance(item, list) else tuple(items)
    if isinstance(item, dict):
        return (dict if type(item) is dict else Record)({k: without_classes(v) for k, v in item.items()})
    if not values_in(item) and not dataclasses.is_dataclass(item):
        return item
    names = [*getattr(type(item), "__slots__", ()), *getattr(item, "__dict__", ())]
    attributes = {name: getattr(item, name) for name in names if hasattr(item, name)}
    return Record({k: without_classes(v) for k, v in attributes.items() if values_in(v) or _is_data(v)})


def _is_data(item: Any) -> bool:
    if isinstance(item, (tuple, list, dict)):
        return all(map(_is_data, item.values() if isinstance(item, dict) else item))
    return isinstance(item, _DATA)

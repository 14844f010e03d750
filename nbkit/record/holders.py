"""Which objects only the recording still holds, and how large they are.

This is how Python's collector finds garbage, applied to a few objects: count the references among
them, and whatever has more references than that is held from outside.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType

import numpy as np
import torch

from nbkit.graph.live import has_no_value
from nbkit.graph.origin import Site

# Following these would lead to the whole program. What they refer to then counts as held, which is safe.
_DEAD_ENDS = (type, ModuleType, FrameType, CodeType, BuiltinFunctionType, Site, str, int, float)
_LONGEST = 10_000


def size_of(item: object) -> int:
    """The bytes of a tensor's or an array's elements."""
    if isinstance(item, torch.Tensor):
        plain = item.layout is torch.strided and not (item.is_nested or item.is_meta or has_no_value(item))
        return item.nbytes if plain and not torch.nn.parameter.is_lazy(item) else 0
    return item.nbytes if isinstance(item, np.ndarray) else 0


def only_ours(starts: list[object]) -> dict[int, object]:
    """By id, the objects reachable from `starts` that nothing holds but nbkit's own objects and each other.

    It empties `starts`, whose references would count as someone else's.
    """
    found: dict[int, object] = {}
    edges = _walk(starts, found)
    inner = Counter(key for keys in edges.values() for key in keys)
    # The two references beyond those are `found`'s and the call's.
    todo = [key for key in found if sys.getrefcount(found[key]) > inner[key] + 2 and not _is_ours(found[key])]
    while todo:
        if (key := todo.pop()) in found:
            del found[key]
            todo += edges[key]
    return found


def _walk(todo: list[object], found: dict[int, object]) -> dict[int, list[int]]:
    edges: dict[int, list[int]] = {}
    while todo:
        if id(item := todo.pop()) not in found:
            found[id(item)] = item
            inside = [inner for inner in _inside(item) if _matters(inner)]
            edges[id(item)] = [*map(id, inside)]
            todo += inside
    return edges


def _inside(item: object) -> Iterable[object]:
    if type(item) is FunctionType:
        return (item.__closure__, item.__defaults__, item.__dict__)
    if type(item) in (list, tuple, dict, set) and len(item) > _LONGEST:  # type: ignore[arg-type]
        return ()
    return gc.get_referents(item)


def _matters(item: object) -> bool:
    kind = type(item)
    return not issubclass(kind, _DEAD_ENDS) and (gc.is_tracked(item) or kind in (np.ndarray, dict, tuple))


def _is_ours(item: object) -> bool:
    return type(item).__module__.startswith("nbkit.") and not issubclass(type(item), torch.Tensor)

"""Walking the tuples, lists, dicts and result objects that tensors travel in."""

from __future__ import annotations

import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

# These have attributes, but are behaviour or live state rather than results.
_NOT_RECORDS = (type, types.ModuleType, torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


def replace(tree: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """Copy `tree`, with `change(leaf)` in place of each leaf that is an instance of `kinds`.

    >>> replace({"a": (1, "b"), "c": [2]}, int, str)
    {'a': ('1', 'b'), 'c': ['2']}
    """
    if isinstance(tree, kinds):
        return change(tree)
    if isinstance(tree, (tuple, list)):
        return _sequence_like(tree, [replace(item, kinds, change) for item in tree])
    if isinstance(tree, dict):
        return {key: replace(item, kinds, change) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*replace((tree.start, tree.stop, tree.step), kinds, change))
    return tree


def replace_deep(tree: Any, kinds: Any, change: Callable[[Any], Any], _inside: tuple[int, ...] = ()) -> Any:
    """Like `replace`, but also through the attributes of dataclasses and other result objects."""
    if isinstance(tree, kinds):
        return change(tree)
    if id(tree) in _inside or isinstance(tree, _NOT_RECORDS) or callable(tree):
        return tree
    inside = (*_inside, id(tree))
    if isinstance(tree, (tuple, list)):
        return _sequence_like(tree, [replace_deep(item, kinds, change, inside) for item in tree])
    before = _attributes(tree)
    after = {key: replace_deep(item, kinds, change, inside) for key, item in before.items()}
    if isinstance(tree, dict):
        copy = dict.__new__(type(tree))
        # Past any __setitem__ of a subclass, which may insist on real tensors.
        put: Any = OrderedDict.__setitem__ if isinstance(tree, OrderedDict) else dict.__setitem__
        for key, item in tree.items():
            put(copy, key, replace_deep(item, kinds, change, inside))
    elif all(after[key] is before[key] for key in before):
        return tree
    else:
        copy = object.__new__(type(tree))
    for key, item in after.items():
        object.__setattr__(copy, key, item)
    return copy


def leaves(tree: Any, kinds: Any) -> list[Any]:
    """The instances of `kinds` in `tree`, in order.

    >>> leaves({"a": (1, "b"), "c": slice(2, None)}, int)
    [1, 2]
    """
    found: list[Any] = []
    _collect((tree,), kinds, found)
    return found


def _collect(items: Any, kinds: Any, found: list[Any]) -> None:
    for item in items:
        if isinstance(item, kinds):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            _collect(item, kinds, found)
        elif isinstance(item, dict):
            _collect(item.values(), kinds, found)
        elif isinstance(item, slice):
            _collect((item.start, item.stop, item.step), kinds, found)


def _attributes(record: Any) -> dict[str, Any]:
    slots = [name for name in getattr(type(record), "__slots__", ()) if not name.startswith("__")]
    found = {name: getattr(record, name) for name in slots if hasattr(record, name)}
    return found | getattr(record, "__dict__", {})


def _sequence_like(original: Any, items: list[Any]) -> Any:
    kind = type(original)
    if kind is torch.Size and not all(isinstance(item, int) for item in items):
        return tuple(items)
    return kind._make(items) if hasattr(kind, "_make") else kind(items)

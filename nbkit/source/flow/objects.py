"""What the names in running code stood for. Looking never runs the user's code, nor keeps an object alive."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import numbers
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from nbkit.graph import primitives
from nbkit.graph.origin import Run
from nbkit.source.files import function_name, is_ours
from nbkit.source.flow.limits import counts_as_library
from nbkit.source.flow.points import Key

IMMUTABLE = (numbers.Number, str, bytes, range, type(None), np.generic, torch.dtype, torch.device, torch.Size)
CONTAINERS = (list, dict, set, deque, bytearray, np.ndarray)
_CACHED = type(functools.cache(len))
# How much of an object is looked into.
_WIDTH, _DEPTH = 64, 4


def _gone() -> None:
    return None


@dataclass(frozen=True)
class Known:
    """An object's type, and the object itself for as long as it lives."""

    kind: type
    get: Callable[[], Any] = _gone
    # The types of its attributes or elements, for when it is gone.
    parts: Mapping[Hashable, type] = field(default_factory=dict)
    # For a Python function, its code. For a method, its name and whose it is.
    code: CodeType | None = None
    name: str | None = None
    owner: Known | None = None

    def is_a(self, *kinds: Any) -> bool:
        return issubclass(self.kind, kinds)

    def attribute(self, name: str) -> Known | None:
        holder = self.get()
        if holder is None and name in self.parts:
            return Known(self.parts[name])
        if isinstance(holder, ModuleType):
            return known(vars(holder)[name]) if name in vars(holder) else None
        if self.is_a(torch.nn.Module) and holder is not None and "_modules" in attributes_of(holder):
            inner = vars(holder)["_modules"].get(name)
            if (inner := primitives.get_attribute(holder, name) if inner is None else inner) is not None:
                return known(inner)
        if name in attributes_of(holder) and not self.is_a(type):
            return known(attributes_of(holder)[name])
        found = inspect.getattr_static(holder if self.is_a(type) and holder else self.kind, name, None)
        if isinstance(found, (staticmethod, classmethod)):
            found = found.__func__
        if found is None or inspect.isdatadescriptor(found):
            return None
        return replace(known(found), name=name, owner=self) if inspect.isroutine(found) else known(found)

    def element(self, key: Hashable = Key.ANY) -> Known | None:
        holder = self.get()
        if self.is_a(torch.Tensor, str, np.ndarray):
            return Known(self.kind)
        if self.is_a(range, torch.Size):
            return NUMBER
        if type(holder) is dict and key in holder:
            return known(holder[key])
        parts = _parts(holder) if holder is not None else self.parts
        kind = parts.get(key) or parts.get(Key.ANY)
        return Known(kind) if kind else None


NUMBER = Known(float)
TENSOR = Known(torch.Tensor)


def known(item: Any, lasting: bool = False) -> Known:
    """With `lasting` it is kept while the user's code goes on, so it must not hold the object."""
    kind = type(item)
    if issubclass(kind, (torch.Tensor, *IMMUTABLE)):
        return Known(kind)
    if kind is MethodType or (kind is BuiltinFunctionType and _is_bound(item)):
        function = known(item.__func__, lasting) if kind is MethodType else Known(kind)
        return replace(function, name=getattr(item, "__name__", None), owner=known(item.__self__, lasting))
    code = None
    if kind is _CACHED:
        return known(item.__wrapped__, lasting)
    if kind is FunctionType:
        inner = inspect.unwrap(item)
        # A library's decorator, such as `no_grad`, passes everything through.
        if counts_as_library(item.__code__.co_filename) and type(inner) is FunctionType:
            item = inner
        code = item.__code__
    if not lasting:
        return Known(kind, lambda: item, code=code)
    get: Callable[[], Any] = _gone
    with contextlib.suppress(TypeError):
        get = weakref.ref(item)
    return Known(kind, get, _parts(item), code)


def _is_bound(function: Any) -> bool:
    return function.__self__ is not None and not isinstance(function.__self__, (ModuleType, type))


def attributes_of(item: Any) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(item, "__dict__")
    except (AttributeError, TypeError):
        return {}


def _parts(item: Any) -> dict[Hashable, type]:
    if type(item) in (list, tuple, deque):
        kinds = {type(element) for element in itertools.islice(item, _WIDTH)}
        return {Key.ANY: kinds.pop()} if len(kinds) == 1 else {}
    if issubclass(type(item), (ModuleType, type, FunctionType)):
        return {}
    table = item if issubclass(type(item), dict) else attributes_of(item)
    entries = itertools.islice(dict.items(table), _WIDTH) if isinstance(table, dict) else ()
    parts: dict[Hashable, type] = {key: type(inner) for key, inner in entries if type(key) in (str, int)}
    if table is item and len(kinds := set(parts.values())) == 1:
        parts[Key.ANY] = kinds.pop()
    return parts


def scope_key(code: CodeType) -> Hashable:
    """IPython compiles each statement of a cell on its own."""
    return code.co_filename if function_name(code) == "<module>" else code


class Sightings:
    """The variables of the frames in which Python read a tensor. A name that stood for two things is None."""

    def __init__(self) -> None:
        self._by_run: weakref.WeakKeyDictionary[Run, dict[Hashable, dict[str, Known | None]]]
        self._by_run = weakref.WeakKeyDictionary()
        # A library's functions are looked at only once.
        self._of_libraries: dict[Hashable, dict[str, Known | None]] = {}

    def wants(self, code: CodeType) -> bool:
        return not is_ours(code.co_filename) and scope_key(code) not in self._of_libraries

    def note(self, run: Run, code: CodeType, variables: Mapping[str, Any]) -> None:
        table = (
            self._of_libraries if counts_as_library(code.co_filename) else self._by_run.setdefault(run, {})
        )
        seen = table.setdefault(scope_key(code), {})
        for name, item in variables.items():
            if name not in seen:
                seen[name] = known(item, lasting=True)
            elif (before := seen[name]) is None or before.get() is item:
                pass
            elif not issubclass(type(item), (torch.Tensor, *IMMUTABLE)) or type(item) is not before.kind:
                seen[name] = agreed([before, known(item, lasting=True)])

    def of(self, run: Run | None, code: CodeType) -> Mapping[str, Known | None]:
        table = self._of_libraries if run is None else self._by_run.get(run, {})
        return table.get(scope_key(code), {})


def agreed(options: list[Known | None]) -> Known | None:
    """What is true of all of them."""
    first, *rest = options
    if first is None or None in rest:
        return None
    others = [other for other in rest if other is not None]
    if all(option.is_a(*IMMUTABLE) for option in (first, *others)):
        return first
    if any((other.kind, other.code, other.name) != (first.kind, first.code, first.name) for other in others):
        return None
    if all(other.get() is first.get() for other in others):
        return first
    return None if first.is_a(type, ModuleType, BuiltinFunctionType) else replace(first, get=_gone)


# A variable of the notebook, or an attribute of any object.
Holder = tuple[str, bool]
# All that hold one object, each with the number of containers in between.
Group = tuple[tuple[Holder, int], ...]


def shared_holders(variables: Mapping[str, Any]) -> dict[Holder, set[Group]]:
    """For each holder, the groups of holders that now share a mutable object with it."""
    groups: dict[int, list[tuple[Holder, int]]] = {}

    def visit(item: Any, holder: Holder, between: int, depth: int) -> None:
        kind = type(item)
        if not issubclass(kind, (*CONTAINERS, tuple)) and not _is_plain_object(item):
            return
        if kind is not tuple:
            # The views of an array are one array.
            identity = id(item.base if kind is np.ndarray and item.base is not None else item)
            met = identity in groups
            groups.setdefault(identity, []).append((holder, between))
            if met and not issubclass(kind, CONTAINERS):
                return
        for key, inner in itertools.islice(_inside(item), _WIDTH if depth else 0):
            visit(inner, *((holder, between + 1) if key is None else ((key, True), 0)), depth - 1)

    for name, item in list(variables.items()):
        if not name.startswith("_") and name not in ("In", "Out"):
            visit(item, (name, False), 0, _DEPTH)
    found: dict[Holder, set[Group]] = {}
    for group in (tuple(group) for group in groups.values() if len(group) > 1):
        for holder in {holder for holder, _ in group}:
            found.setdefault(holder, set()).add(group)
    return found


def _is_plain_object(item: Any) -> bool:
    """One whose attributes the user's code is likely to set."""
    kind = type(item)
    if issubclass(kind, (type, ModuleType, FunctionType, torch.Tensor)):
        return False
    return issubclass(kind, torch.nn.Module) or kind.__module__ in ("__main__", "types", "argparse")


def _inside(item: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(item, dict):
        yield from ((None, inner) for inner in list(dict.values(item)))
    elif type(item) in (list, tuple, deque):
        yield from ((None, inner) for inner in item)
    else:
        table = attributes_of(item)
        yield from ((name, inner) for name, inner in list(table.items()) if not name.startswith("_"))
        yield from list(table.get("_modules", {}).items())

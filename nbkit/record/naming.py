"""Finding what the user calls a tensor or a module."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.origin import ModuleInfo
from nbkit.graph.program import Program
from nbkit.source.files import is_library, is_ours, notebook

_HISTORY = ("In", "Out")
# A longer one holds data, not layers.
_LONGEST_LIST = 256


def namespaces(frame: FrameType | None = None) -> list[Mapping[str, Any]]:
    """The variables that the user's running code can see, outermost first."""
    found: dict[int, Mapping[str, Any]] = {}
    frame = frame or sys._getframe()
    while frame is not None and frame.f_code is not notebook.runner:
        filename = frame.f_code.co_filename
        if not is_ours(filename) and not is_library(filename):
            for space in (locals_of(frame), frame.f_globals):
                found.pop(id(space), None)
                found[id(space)] = space
        frame = frame.f_back
    found.pop(id(notebook.variables), None)
    return [notebook.variables, *reversed(found.values())]


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    """Before Python 3.13, looking at a function's variables leaves a copy that keeps them all alive."""
    found = frame.f_locals
    # More references than the frame's, ours and the call's mean that the user called `locals()`.
    if (
        type(found) is not dict
        or not frame.f_code.co_flags & inspect.CO_OPTIMIZED
        or sys.getrefcount(found) > 3
    ):
        return found
    copy = dict(found)
    for name in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
        found.pop(name, None)
    return copy


def variables(space: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    # A copy, since another thread may be defining something.
    for name, item in list(space.items()):
        if type(name) is str and name.isidentifier() and name[0] != "_" and name not in _HISTORY:
            yield name, item


def variable_of(wanted: Any, spaces: list[Mapping[str, Any]], lines: Sequence[str] = ()) -> str | None:
    """The variable that holds this object, or else its key in a small dict, as in a batch.

    Of several variables, one that the running `lines` mention is taken.
    """
    for space in spaces:
        if names := [name for name, item in variables(space) if item is wanted and name != "self"]:
            words = re.findall(r"\w+", " ".join(lines)) if len(names) > 1 else []
            return next((word for word in words if word in names), names[0])
    for space in spaces:
        for _, item in variables(space):
            if type(item) is dict and len(item) <= 16:
                for key, inner in variables(item):
                    if inner is wanted:
                        return key
    return None


def path_to(module: torch.nn.Module, spaces: list[Mapping[str, Any]]) -> str | None:
    """Its key in one of `spaces`, or its place in a plain list or dict there, such as `layers.0`."""
    for space in spaces:
        for name, item in list(space.items()):
            if item is module and name != "self":
                return name
        for name, item in variables(space):
            if type(item) in (list, tuple, dict) and len(item) <= _LONGEST_LIST:
                for key, inner in list(item.items() if type(item) is dict else enumerate(item)):
                    if inner is module and re.fullmatch(r"\w+", str(key)):
                        return f"{name}.{key}"
    return None


class Modules:
    """The modules that a recording has met, each under its path from the user's variable."""

    def __init__(self) -> None:
        self._known: dict[int, ModuleInfo] = {}
        self._named: set[ModuleInfo] = set()
        # Those that a graph has, which can no longer be renamed; and the copy that has each one's new name.
        self._sealed: weakref.WeakSet[ModuleInfo] = weakref.WeakSet()
        self._renamed: weakref.WeakKeyDictionary[ModuleInfo, ModuleInfo] = weakref.WeakKeyDictionary()

    def get(self, module: torch.nn.Module) -> ModuleInfo | None:
        info = self._known.get(id(module))
        return info if info is not None and info.get() is module and info.path else None

    def add(
        self, root: torch.nn.Module, name: str, by_user: bool
    ) -> list[tuple[torch.nn.Module, ModuleInfo]]:
        """Name a module and all those inside it, and return the ones that got a new name."""
        if self._info(root) in self._named:
            return []
        added = []
        seats: dict[int, tuple[ModuleInfo, object, str]] = {}
        for path, module in root.named_modules(prefix=name):
            info = self._info(module)
            # A layer that has its own variable is still known best as part of its model.
            if not info.path or (by_user and (info not in self._named or "." not in info.path)):
                info = self._moved(module, path)
                added.append((module, info))
            elif info.seat and info.seat[0] in self._renamed:
                # It keeps its path, but its seat has to be in the parent's new copy.
                info = self._moved(module, info.path)
            if by_user:
                self._named.add(info)
            if info not in self._sealed:
                info.seat = (
                    (self._latest(info.seat[0]), *info.seat[1:]) if info.seat else seats.get(id(module))
                )
            for attribute, child in module.named_children():
                seats.setdefault(id(child), (info, compat.children_of(module), attribute))
        return added

    def _moved(self, module: torch.nn.Module, path: str) -> ModuleInfo:
        info = self._info(module)
        if info in self._sealed:
            self._renamed[info] = self._known[id(module)] = dataclasses.replace(info)
        info = self._info(module)
        info.path = path
        return info

    def as_named_now(self, program: Program, seal: bool) -> Program:
        """A graph never changes, so a module that one has is renamed only in copies, for later graphs."""
        if seal:
            self._sealed.update(self._known.values())
        return program.with_modules(self._latest) if self._renamed else program

    def _latest(self, info: ModuleInfo) -> ModuleInfo:
        while info in self._renamed:
            info = self._renamed[info]
        return info

    def owner_of(self, tensor: torch.Tensor, likely: ModuleInfo | None) -> tuple[ModuleInfo, str, str] | None:
        """(module, attribute, role) for a tensor that a known module holds."""
        for info in (likely, *self._known.values()) if likely else self._known.values():
            if info.path and (module := info.get()) is not None:
                for role, name, held in tensors_of(module):
                    if held is tensor:
                        return info, name, role
        return None

    def forget_dead(self, dropped: Container[int] = ()) -> None:
        """A layer's seat keeps it alive, so the ids of those that the user has `dropped` must be given."""
        self._known = {
            k: info for k, info in self._known.items() if info.get() is not None and k not in dropped
        }
        self._named.intersection_update(self._known.values())

    def _info(self, module: torch.nn.Module) -> ModuleInfo:
        info = self._known.get(id(module))
        if info is None or info.get() is not module:
            info = self._known[id(module)] = ModuleInfo("", type(module).__name__, weakref.ref(module))
        return info


def tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """(role, name, tensor) for what the module itself holds."""
    tables = {"parameter": compat.parameters_of(module), "buffer": compat.buffers_of(module)}
    for role, table in {**tables, "attribute": module.__dict__}.items():
        for name, item in list(table.items()):
            if isinstance(item, torch.Tensor) and not torch.nn.parameter.is_lazy(item):
                yield role, name, item

"""Stand-ins for the user's modules: they hold state and a `training` flag, and have no code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Module

from nbkit import compat
from nbkit.store.tables import Damaged, Entry, Table, brief, pick

_RESERVED = frozenset(dir(Module()))


def is_free_attribute(name: Any) -> bool:
    """Whether a stand-in can keep a tensor under this name without hiding a part of itself."""
    return type(name) is str and name not in _RESERVED and not name.startswith("__")


def train(module: Module, mode: bool) -> None:
    for member in module.modules():
        member.training = mode


def _places(module: Module) -> dict[str, dict[str, Any]]:
    return {
        "parameters": compat.parameters_of(module),
        "buffers": compat.buffers_of(module),
        "attributes": vars(module),
    }


class ModuleWriter:
    def __init__(self) -> None:
        self.table = Table(lambda module: {"class": type(module).__name__, "training": module.training})

    def with_members(self, module: Module) -> int | None:
        """For a module whose `train` or `zero_grad` is called, which reach all that is inside it."""
        position: Any = self.table(module)
        if "members" not in self.table.entries[position]:
            self.table.entries[position]["members"] = [self.table(m) for m in module.modules()][1:]
        return position

    def entries(self, tensors: Table) -> list[dict[str, Any]]:
        """Once all tensors are known: a module keeps only those that the graph uses."""
        for module, entry in zip(self.table.objects, self.table.entries):
            for key, place in _places(module).items():
                kept = {n: tensors(t) for n, t in place.items() if t in tensors and is_free_attribute(n)}
                entry[key] = kept or None
        return [brief(entry) for entry in self.table.entries]


def read_modules(entries: Sequence[Entry], tensors: Sequence[torch.Tensor]) -> list[Module]:
    # The class has the old name, for listings, and nothing else.
    names = [entry.get("class", str) for entry in entries]
    classes = {name: type(name, (Module,), {}) for name in set(names)}
    modules = [classes[name]() for name in names]
    for module, entry in zip(modules, entries):
        module.training = entry.flag("training")
        for number, member in enumerate(entry.several("members", modules)):
            module.add_module(f"member {number}", member)
        for key, place in _places(module).items():
            for name, position in entry.get(key, dict, {}).items():
                place[attribute_name(name)] = pick(tensors, position)
    return modules


def attribute_name(name: Any) -> str:
    if not is_free_attribute(name):
        raise Damaged(f"{name!r:.40} is not allowed as the name of a module's tensor")
    return name

"""Functions as arguments. What a function closes over is an operand like any other.

In `vmap(lambda row: row @ h)(x)`, a replay has to give the lambda its own `h`, not the recorded one.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from nbkit.graph.node import Built
from nbkit.graph.structure import leaves, replace
from nbkit.source.files import is_library, is_ours

_FUNCTIONS = (types.FunctionType, functools.partial)
_SMALL_CONTAINER = 1000


class Rebuilt:
    """Makes a copy of a function that sees other objects under some names."""

    def __init__(self, function: types.FunctionType, frozen: dict[str, Any]) -> None:
        self.function, self.frozen = function, frozen
        self.__name__ = function.__name__
        # The modules that it can call, each with its `training` flag, for a step to set.
        seen = (item for item in frozen.values() if isinstance(item, torch.nn.Module))
        self.flags = [(module, module.training) for model in seen for module in model.modules()]

    def __call__(self, tensors: dict[str, Any]) -> types.FunctionType:
        old, seen = self.function, self.frozen | tensors
        cells = zip(old.__code__.co_freevars, old.__closure__ or ())
        closure = tuple(types.CellType(seen.pop(name)) if name in seen else cell for name, cell in cells)
        defaults = seen.pop("<defaults>", old.__defaults__)
        scope = old.__globals__ | seen if seen else old.__globals__
        new = types.FunctionType(old.__code__, scope, old.__name__, defaults, closure)
        new.__kwdefaults__ = old.__kwdefaults__
        return new


def capture(tree: Any, known: Callable[[Any], Any], _inside: tuple[Any, ...] = ()) -> Any:
    """`tree` with a `Built` in place of each function, whose arguments are the tensors that it sees."""

    def build(function: Any) -> Any:
        if function in _inside:
            return function
        inside = (*_inside, function)
        if isinstance(function, functools.partial):
            return Built(_partial, capture((function.func, function.args, function.keywords), known, inside))
        if is_ours(function.__code__.co_filename):
            return function
        frozen, tensors = {}, {}
        for name, item in _visible(function).items():
            if isinstance(item, (tuple, list, dict)) and len(item) > _SMALL_CONTAINER:
                frozen[name] = item
                continue
            inner = capture(item, known, inside)
            # A list that holds nothing recorded stays the same list, which a hook may append to.
            found = leaves(inner, (torch.Tensor, torch.SymInt, Built))
            if inner is not item and not isinstance(inner, Built):
                found = [leaf for leaf in found if not isinstance(leaf, torch.Tensor) or known(leaf)]
            if found or hasattr(item, "owner"):
                tensors[name] = inner
            else:
                frozen[name] = item
        if not tensors and is_library(function.__code__.co_filename):
            return function
        return Built(Rebuilt(_without(function, tensors), frozen), (tensors,))

    return replace(tree, _FUNCTIONS, build)


def _without(function: types.FunctionType, names: dict[str, Any]) -> types.FunctionType:
    """A copy that does not keep alive the tensors which each replay gives it anew."""
    own = (*function.__code__.co_freevars, "<defaults>")
    return Rebuilt(function, {})({name: None for name in names if name in own})


def _visible(function: types.FunctionType) -> dict[str, Any]:
    code, seen = function.__code__, {}
    if not is_library(code.co_filename):
        seen = {
            name: function.__globals__[name] for name in _global_names(code) if name in function.__globals__
        }
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            seen[name] = cell.cell_contents
        except ValueError:
            seen.pop(name, None)
    return seen | ({"<defaults>": function.__defaults__} if function.__defaults__ else {})


@functools.lru_cache(maxsize=256)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [
        step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    ]
    inner = [
        name for const in code.co_consts if isinstance(const, types.CodeType) for name in _global_names(const)
    ]
    return tuple(dict.fromkeys([*names, *inner]))


def _partial(func: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(func, *args, **keywords)

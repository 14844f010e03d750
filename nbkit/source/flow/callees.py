"""What a call can do with a number, when its code is not the user's. The object decides, never its name."""

from __future__ import annotations

import ast
import dataclasses
import sys
from collections.abc import Sequence
from enum import Flag, auto
from types import MappingProxyType, ModuleType, SimpleNamespace

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbkit.graph.ops import Role, describe, words
from nbkit.source.flow.objects import CONTAINERS, IMMUTABLE, Known


class Does(Flag):
    """Besides returning something that depends on what it was given."""

    NOTHING = 0
    SHOWS = auto()  # and does not even use it otherwise
    RETURNS_NOTHING = auto()
    CHANGES_RECEIVER = auto()
    APPENDS = auto()  # changes its receiver by one more element
    CHANGES_ARGUMENTS = auto()
    # These two matter where a number decides whether the call is made.
    WRITES_TENSORS = auto()
    CHANGES_STATE = auto()  # weights, gradients, `training` flags or a random stream


class Shown:
    """Stands for whatever a call that only shows has returned, such as a figure's axes."""


# Packages that hand what they get to people, and never back to the program.
_SHOWING = tuple(
    f"{package}."
    for package in words(
        """logging warnings pprint tqdm matplotlib mpl_toolkits seaborn plotly IPython.display rich ipywidgets
        IPython.core.display IPython.core.display_functions ipykernel.iostream loguru tabulate termcolor
        torch.utils.tensorboard tensorboardX wandb mlflow fastprogress livelossplot nbkit"""
    )
)
_QUIET = ("logging", "warnings", "torch.utils.tensorboard", "wandb")
# Packages whose functions leave their arguments alone.
_PURE = words(
    "builtins math cmath statistics numpy scipy sklearn pandas itertools functools time copy re json"
)
_CHANGING = (
    setattr,
    delattr,
    next,
    np.copyto,
    np.put,
    np.place,
    np.putmask,
    np.fill_diagonal,
    np.put_along_axis,
)
_ARRAY_WRITES = words("fill sort put resize partition")
_ARRAY_VIEWS = words("reshape ravel view transpose squeeze swapaxes diagonal")
_LOOKING = words(
    """state_dict parameters named_parameters buffers named_buffers children named_children modules
    named_modules get_last_lr"""
)
_STATEFUL = (torch.nn.Module, Optimizer, LRScheduler, torch.Generator)


def package_of(callee: Known) -> str:
    """Where a function or class is defined, or else the class of the object."""
    item = callee.get()
    own = item is not None and (callee.is_a(type) or callee.code or callee.kind.__module__ == "builtins")
    if callee.is_a(ModuleType) and item is not None:
        return str(item.__name__)
    return str((getattr(item, "__module__", None) if own else None) or callee.kind.__module__)


def is_showing(package: str) -> bool:
    return f"{package}.".startswith(_SHOWING)


def shows(callee: Known) -> bool:
    subject = callee.owner or callee
    if subject.kind is Shown or callee.get() is print or is_showing(package_of(subject)):
        return True
    return any(is_showing(base.__module__) for base in subject.kind.__mro__)


def does(
    callee: Known | None, method: str | None, receiver: Known | None, given: Sequence[Known | None]
) -> Does:
    """`method` is the attribute that was called, which is all there is to go by if the receiver is unknown."""
    if callee is None:
        return _by_method(method, given) if method and receiver is None else _anything(given, True)
    if shows(callee):
        quiet = callee.get() is print or package_of(callee.owner or callee).startswith(_QUIET)
        return Does.SHOWS | Does.RETURNS_NOTHING if quiet else Does.SHOWS
    function, owner = callee.get(), callee.owner
    if owner is not None and not owner.is_a(type):
        return _of_method(callee, owner, given)
    if callee.is_a(*_STATEFUL):
        return Does.CHANGES_STATE
    if callee.is_a(type):
        return Does.CHANGES_STATE if function and issubclass(function, torch.nn.Module) else Does.NOTHING
    if any(function is changing for changing in _CHANGING):
        return Does.CHANGES_ARGUMENTS | _writes(given)
    if function is exec:
        return Does.WRITES_TENSORS
    if package_of(callee).startswith("numpy.random"):
        return Does.CHANGES_RECEIVER | Does.CHANGES_ARGUMENTS
    package = package_of(callee).partition(".")[0]
    if package in _PURE or function is torch.save:
        return Does.NOTHING
    if package in sys.stdlib_module_names:
        return Does.CHANGES_ARGUMENTS
    if package == "torch" and function is not None:
        return _of_op(function)
    return _anything(given, not callee.code and callee.kind.__module__ != "builtins")


def _of_method(callee: Known, owner: Known, given: Sequence[Known | None]) -> Does:
    name = callee.name or ""
    if owner.is_a(np.ufunc):
        return Does.CHANGES_ARGUMENTS if name == "at" else Does.NOTHING
    if owner.is_a(torch.Tensor) and hasattr(torch.Tensor, name):
        return _of_op(getattr(torch.Tensor, name))
    if owner.is_a(np.ndarray):
        return Does.CHANGES_RECEIVER if name in _ARRAY_WRITES else Does.NOTHING
    if owner.is_a(*IMMUTABLE, tuple):
        return Does.NOTHING
    if owner.is_a(*CONTAINERS):
        return _of_container(name)
    if owner.is_a(*_STATEFUL):
        # What it keeps of a number, it keeps in attributes, and those are followed one by one.
        return Does.NOTHING if name in _LOOKING else Does.CHANGES_STATE
    package = owner.kind.__module__.partition(".")[0]
    if package in _PURE or package in sys.stdlib_module_names:
        return Does.CHANGES_RECEIVER | (
            Does.CHANGES_ARGUMENTS if "random" in owner.kind.__module__ else Does.NOTHING
        )
    return _anything(given, True)


def _of_container(name: str) -> Does:
    if any(hasattr(kind, name) for kind in (tuple, frozenset, MappingProxyType)):
        return Does.NOTHING
    changes = Does.APPENDS if name == "append" else Does.CHANGES_RECEIVER
    return changes if name.startswith(("pop", "setdefault")) else changes | Does.RETURNS_NOTHING


def _of_op(function: object) -> Does:
    op = describe(function)
    if op.writes is not None:
        return Does.CHANGES_RECEIVER | Does.CHANGES_ARGUMENTS | Does.WRITES_TENSORS
    harmless = op.known and op.draws is None and op.role not in (Role.BACKWARD, Role.HOOK)
    return Does.NOTHING if harmless else Does.CHANGES_STATE


def _by_method(name: str, given: Sequence[Known | None]) -> Does:
    """All that a method of this name does on any of the usual types."""
    found = [_of_container(name)] if any(hasattr(kind, name) for kind in (list, dict, set, str)) else []
    if hasattr(str, name):
        found = [Does.NOTHING]
    if callable(getattr(torch.Tensor, name, None)):
        found.append(_of_op(getattr(torch.Tensor, name)))
    if name in _LOOKING:
        found.append(Does.NOTHING)
    if len(found) > 1:
        return (found[0] | found[-1]) & ~Does.RETURNS_NOTHING
    return found[0] if found else _anything(given, True)


def _anything(given: Sequence[Known | None], is_object: bool) -> Does:
    """An unknown object may hold a model. An unknown function has only what it is given."""
    own = Does.CHANGES_RECEIVER | Does.CHANGES_STATE if is_object else Does.NOTHING
    return own | Does.CHANGES_ARGUMENTS | _writes(given)


def _writes(given: Sequence[Known | None]) -> Does:
    if any(map(may_be_tensor, given)):
        return Does.WRITES_TENSORS
    return Does.CHANGES_STATE if any(item and item.is_a(*_STATEFUL) for item in given) else Does.NOTHING


def fields_of(callee: Known | None) -> Sequence[str] | None:
    """The attributes in which a class keeps its arguments, if that is all that it does with them."""
    kind = callee.get() if callee and callee.is_a(type) else None
    if kind is SimpleNamespace:
        return ()
    if kind and issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__"):
        return [field.name for field in dataclasses.fields(kind) if field.init and not field.kw_only]
    return None


def may_view(call: ast.Call) -> bool:
    """For a call of an array's method."""
    return getattr(call.func, "attr", None) in _ARRAY_VIEWS


def may_be_tensor(item: Known | None) -> bool:
    return item is None or item.is_a(torch.Tensor)


def may_keep(item: Known | None) -> bool:
    """Whether a number can be put into it unseen. A write to a tensor is recorded."""
    return item is None or not item.is_a(*IMMUTABLE, torch.Tensor, ModuleType, type, Shown)

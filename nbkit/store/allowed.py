"""The allow-list: torch functions by name, and the optimizers and schedulers that can be rebuilt."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch

from nbkit import compat

OPTIMIZERS = """ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD
    SparseAdam""".split()
SCHEDULERS = """ChainedScheduler ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR
    ExponentialLR LinearLR MultiStepLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR
    StepLR""".split()

_ROOTS = {"torch": torch, "operator": operator, "math": math, "builtins": builtins}
_ATEN = "torch.ops.aten."


def function(name: str) -> Any:
    """The allowed function of this name, or None.

    >>> function("torch.tanh") is torch.tanh, function("torch.load")
    (True, None)
    """
    if name.startswith(_ATEN):
        op, _, overload = name.removeprefix(_ATEN).partition(".")
        packet = getattr(torch.ops.aten, op, None) if op in _ops() else None
        if packet is None or not overload:
            return packet
        return getattr(packet, overload) if overload in packet.overloads() else None
    return _functions().get(name)


def name_of(func: Any) -> str | None:
    """The name of an allowed function, or None.

    >>> name_of(torch.nn.functional.linear), name_of(torch.Tensor.T.__get__), name_of(print)
    ('torch.nn.functional.linear', 'torch.Tensor.T.__get__', None)
    """
    name = f"torch.ops.{func}"
    if name.startswith(_ATEN) and function(name) is func:
        return name
    return _names().get(func)


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath("allowed.toml").read_text("utf-8"))


@functools.cache
def _ops() -> tuple[str, ...]:
    return tuple(name + suffix for name in _table()["ops"].split() for suffix in ("", "_"))


def _listed() -> Iterator[str]:
    """A function with several names is written under the first, so the usual ones lead."""
    table = _table()
    for module, names in table["modules"].items():
        yield from (f"{module}.{name}" for name in names.split())
    for owner in ("torch", "torch.Tensor"):
        yield from (f"{owner}.{name}" for name in _ops())
    yield from (f"torch.Tensor.__{name}__" for name in table["operators"].split())
    yield from (f"torch.Tensor.{name}.__get__" for name in table["getters"].split())
    yield from (f"torch.Tensor.{name}.__set__" for name in table["setters"].split())
    yield from compat.PRIVATE_OPS


@functools.cache
def _functions() -> dict[str, Any]:
    found = {}
    for name in _listed():
        root, *path = name.split(".")
        func: Any = _ROOTS[root]
        for attribute in path:
            func = getattr(func, attribute, None)
        # A recorder may be patching it just now.
        while getattr(func, "__globals__", {}).get("__name__", "").startswith("nbkit."):
            func = func.__wrapped__
        if callable(func):
            found[name] = func
    return found


@functools.cache
def _names() -> dict[Any, str]:
    return {func: name for name, func in reversed(_functions().items())}

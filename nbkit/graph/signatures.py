"""The names of an op's arguments, from its Python signature or else from torch's schemas.

The names are those of torch's manual, made alike where torch has several for one thing: a method's
`self` is `input`, `axis` is `dim`, and `train` and `use_input_stats` are `training`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.node import Value

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

REQUIRED = inspect.Parameter.empty
_ALIASES = {
    "self": "input",
    "axis": "dim",
    "keepdims": "keepdim",
    "train": "training",
    "use_input_stats": "training",
    "gradient": "grad_outputs",
    "grad_tensors": "grad_outputs",
}
# Python's own protocols have no schema. Any other operator takes `input` and `other`.
_PROTOCOLS = {
    "__getitem__": "input index",
    "__setitem__": "input index value",
    "__get__": "input",
    "__set__": "input value",
    "__delete__": "input",
    "tensor": "data",
    "as_tensor": "data dtype device",
    "asarray": "data",
}


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    # As torch spells it in a call.
    keyword: str
    default: Any = REQUIRED
    positional: bool = True
    # As a schema writes it, such as "Optional[Tensor]" or "List[int]". Empty if anything will do.
    type: str = ""
    written: bool = False

    def accepts(self, item: object) -> bool:
        """Only as exact as it takes to tell an op's overloads apart."""
        if not self.type or item is None:
            return not self.type or self.type.startswith("Optional")
        if isinstance(item, (list, tuple)):
            return "List" in self.type
        if isinstance(item, torch.Tensor) or (isinstance(item, Value) and item.dtype is not None):
            return "Tensor" in self.type
        if isinstance(item, (str, torch.device)):
            return "str" in self.type or "Device" in self.type
        if "bool" in self.type:
            return isinstance(item, bool)
        return ("ScalarType" in self.type) == isinstance(item, torch.dtype) and "Tensor" not in self.type


class Signature:
    """One way to call an op."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.positional = [parameter.name for parameter in parameters if parameter.positional]
        self.defaults = {p.name: p.default for p in parameters if p.default is not REQUIRED}

    def given(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """The arguments of a call, by name."""
        last = len(self.positional) - 1
        if 0 <= last < len(args) - 1 and "List" in self.parameters[self.positional[last]].type:
            # `t.view(2, 3)` is short for `t.view((2, 3))`.
            args = (*args[:last], tuple(args[last:]))
        found = dict(zip(self.positional, args))
        for keyword, item in kwargs.items():
            found[_ALIASES.get(keyword, keyword)] = item
        return found

    def misfits(self, args: Args, kwargs: Kwargs) -> int:
        """How badly a call fits. A call that failed in torch fits nothing, and still has a nearest."""
        given, parameters = self.given(args, kwargs), self.parameters
        wrong = sum(name not in parameters or not parameters[name].accepts(given[name]) for name in given)
        missing = parameters.keys() - given.keys() - self.defaults.keys()
        return wrong + len(missing) + (len(args) + len(kwargs) > len(given))


def nearest(signatures: Sequence[Signature], args: Args, kwargs: Kwargs) -> Signature:
    if len(signatures) == 1:
        return signatures[0]
    return min(signatures, key=lambda signature: signature.misfits(args, kwargs))


def signatures_of(func: Callable[..., Any], name: str) -> tuple[Signature, ...]:
    """Every way to call `func`, the op called `name`. There is always at least one."""
    own_name = getattr(func, "__name__", "")
    if inspect.isfunction(func) and (parameters := _from_python(func)):
        if name == "backward":
            parameters[0] = Parameter("outputs", parameters[0].keyword)
        return (Signature(parameters),)
    if own_name not in _PROTOCOLS and (schemas := compat.schemas(func, name)):
        return tuple(_from_schema(schema, inspect.ismethoddescriptor(func)) for schema in schemas)
    names = _PROTOCOLS.get(own_name, "input other").split()
    return (Signature([Parameter(name, name) for name in names]),)


def _from_python(func: Callable[..., Any]) -> list[Parameter]:
    try:
        parameters = inspect.signature(func).parameters.values()
    except ValueError:
        # A wrapper around a C function.
        return []
    return [
        Parameter(_ALIASES.get(p.name, p.name), p.name, p.default, p.kind is not p.KEYWORD_ONLY)
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _from_schema(schema: torch.FunctionSchema, is_method: bool) -> Signature:
    parameters = [
        Parameter(
            _ALIASES.get(argument.name, argument.name),
            argument.name,
            argument.default_value if argument.has_default_value() else REQUIRED,
            not argument.kwarg_only,
            str(argument.real_type),
            argument.is_write,
        )
        for argument in schema.arguments
    ]
    if is_method:
        # `a.where(condition, b)` is `torch.where(condition, a, b)`.
        parameters.sort(key=lambda parameter: parameter.keyword != "self")
    return Signature(parameters)

"""What a node calls. This is where a file's names become functions, so it is where safety is decided.

A function comes from the allow-list or from the tables below. Its arguments are data (see `data.py`).
A live object can only be the `target` of the few functions that are meant for it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nbkit.graph import primitives, step
from nbkit.graph.node import Kind, Node
from nbkit.store import allowed, modules, portable
from nbkit.store.portable import NotPortable
from nbkit.store.tables import Damaged, Entry, brief

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]

_PRIMITIVES: dict[str, Any] = {
    "nbkit.buffer": primitives.buffer,
    "nbkit.clear_gradient": primitives.clear_gradient,
    "nbkit.convert": primitives.convert,
    "nbkit.deepcopy": primitives.deepcopy,
    "nbkit.has_gradient": primitives.has_gradient,
    "nbkit.nothing": primitives.nothing,
    "nbkit.parameter": primitives.parameter,
    "nbkit.sizes": primitives.sizes,
    "nbkit.tested_item": primitives.tested_item,
    "nbkit.carry": step.carry,
    "nbkit.resume": step.resume,
    "nbkit.size_case": step.size_case,
    "nbkit.in_case": step.in_case,
    "nbkit.sizes_in_case": step.sizes_in_case,
}
# Each is named for the table that its target is in. With `call_method`, the rest of the name is the method.
_ON_OBJECTS: dict[str, Any] = {
    "module.set_attribute": primitives.set_attribute,
    "module.train": modules.train,
    "module.zero_grad": primitives.call_method,
    "optimizer.set_options": primitives.set_options,
    "optimizer.step": primitives.call_method,
    "optimizer.call_scaled": primitives.call_scaled,
    "optimizer.step_unless": step.step_unless,
    "optimizer.zero_grad": primitives.call_method,
    "scheduler.step": primitives.call_method,
    "generator.manual_seed": primitives.call_method,
    "generator.set_state": primitives.call_method,
}
_TARGETS = {
    "module": torch.nn.Module,
    "optimizer": torch.optim.Optimizer,
    "scheduler": torch.optim.lr_scheduler.LRScheduler,
    "generator": torch.Generator,
}
_NAMES = {func: name for name, func in _PRIMITIVES.items()}
_TENSOR_TYPE = re.compile(r"torch\.(cuda\.)?[A-Za-z0-9]+Tensor")


def write_call(node: Node, call: Call, tables: Mapping[str, Any], encode: Callable[[Any], Any]) -> Any:
    func, args, kwargs = portable.plain_call(*call)
    if func is primitives.fails:
        return {"function": "nbkit.fails", "call": write_call(node, args, tables, encode)}  # type: ignore[arg-type]
    if node.kind is Kind.SETTING and node.op in ("train", "eval"):
        func = modules.train
    target = None
    if func in _ON_OBJECTS.values():
        table = next(table for table, kind in _TARGETS.items() if isinstance(args[0], kind))
        by_name = func is primitives.call_method
        name = f"{table}.{args[1] if by_name else func.__name__}"
        if name == "module.zero_grad":
            portable.check_object(args[0])
        if (
            name == "module.set_attribute"
            and args[1] != "training"
            and not modules.is_free_attribute(args[1])
        ):
            raise NotPortable(f"`{args[1]}` is also the name of a part of `nn.Module`")
        target, args = tables[table](args[0]), args[1 + by_name :]
    else:
        name = _NAMES.get(func) or portable.function_name(node, func)
    options = {key: encode(item) for key, item in kwargs.items()}
    return brief(
        {"function": name, "target": target, "args": list(map(encode, args)), "kwargs": options or None}
    )


def read_call(entry: Entry, tables: Mapping[str, Sequence[Any]], decode: Callable[[Any], Any]) -> Call:
    name = entry.get("function", str)
    if name == "nbkit.fails":
        inner = Entry(entry.get("call", dict))
        if inner.get("function", str) == name:
            raise Damaged("a guard on a failure holds another")
        return primitives.fails, read_call(inner, tables, decode), {}
    args = tuple(map(decode, entry.get("args", list, [])))
    kwargs = {key: decode(item) for key, item in entry.get("kwargs", dict, {}).items()}
    if bad := [key for key in kwargs if not portable.is_keyword_argument(key)]:
        raise Damaged(f"{bad[0]!r:.40} is not allowed as a keyword")
    if func := _ON_OBJECTS.get(name):
        table, _, method = name.partition(".")
        if func is primitives.set_attribute and args[:1] != ("training",):
            modules.attribute_name(args[0] if args else None)
        if func is primitives.call_scaled and args != ("step",):
            raise Damaged("a scaler may only make an optimizer step")
        named = (method,) if func is primitives.call_method else ()
        return func, (entry.one("target", tables[table]), *named, *args), kwargs
    if (func := _PRIMITIVES.get(name) or allowed.function(name)) is None:
        raise Damaged(f"it calls {name!r:.60}, which is not on the allow-list or not in this torch")
    if func is torch.Tensor.type:
        _check_type_names((*args, *kwargs.values()))
    return func, args, kwargs


def _check_type_names(arguments: Sequence[Any]) -> None:
    """`Tensor.type` takes the name of a class."""
    for item in arguments:
        if isinstance(item, str) and not _TENSOR_TYPE.fullmatch(item):
            raise Damaged(f"{item!r:.40} is not allowed as the type of a tensor")

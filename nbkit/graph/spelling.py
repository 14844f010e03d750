"""Spelling a call: in full for a listing, and as people write it for a picture."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbkit.graph.node import Built, Kind, Node, Value
from nbkit.graph.ops import arguments, facts
from nbkit.graph.primitives import TESTS, tested_item

UNNAMED = "…"


def call_text(node: Node, label: Mapping[Value, str]) -> str:
    """Such as `scores = matmul(query, keys)`."""
    if node.kind in (Kind.INPUT, Kind.LOST):
        call = node.op
    elif node.func is tested_item:
        value, recorded, tests = node.args
        call = "guard " + " and ".join(
            f"{name}({', '.join([label.get(value, '?'), *map(str, rest)])}) == {TESTS[name](recorded, *rest)}"
            for name, *rest in tests
        )
    elif node.guard is not None:
        read = f"{node.op}({', '.join(label.get(value, '?') for value in node.inputs)})"
        call = f"guard {read} == {_argument(node.guard.expected, label)}"
    else:
        # An update's arguments begin with its object and the name of the method.
        is_method = node.kind in (Kind.UPDATE, Kind.SETTING) and node.args[1:2] == (node.op,)
        args = (node.args[0], *node.args[2:]) if is_method else node.args
        # torch.nn.functional spells out its defaults, which would drown the rest.
        options = {k: v for k, v in node.kwargs.items() if v is not None and v is not False and k[0] != "_"}
        parts = [_argument(arg, label) for arg in args]
        parts += [f"{key}={_argument(option, label)}" for key, option in options.items()]
        call = f"{node.op}({', '.join(parts)})"
    results = ", ".join(label.get(value, "_") for value in node.outputs)
    return f"{results} = {call}" if results else call


def short_text(node: Node, names: Mapping[Value, str]) -> str:
    """The call as people write it: `a * b`, `relu(h)`."""
    method = node.op.rpartition(".")[2]
    if node.kind in (Kind.UPDATE, Kind.SETTING) and (
        node.args[1:2] == (method,) or method in ("train", "eval")
    ):
        return f"{type(node.args[0]).__name__}.{method}()"
    if node.kind is Kind.BACKWARD and node.result is None and node.inputs:
        return f"{names[node.inputs[0]]}.backward()".removeprefix(f"{UNNAMED}.")

    if getattr(node.func, "__name__", "") == "__get__" and node.inputs and node.guard is None:
        return f"{names[node.inputs[0]]}.{node.op}".removeprefix(UNNAMED)
    options = _without_defaults(node)
    says_nothing = all(isinstance(arg, Value) and names[arg] == UNNAMED for arg in node.args)
    if node.inputs and says_nothing and not options and node.guard is None:
        return node.op

    if len(node.args) == 2 and not node.kwargs and node.guard is None:
        left, right = (_argument(arg, names) for arg in node.args)
        if (op := facts(node)).symbol:
            return f"{right} {op.symbol} {left}" if op.reflected else f"{left} {op.symbol} {right}"
        if node.op == "getitem":
            return f"{left}[{right[1:-1].rstrip(',') if isinstance(node.args[1], tuple) else right}]"
    whole = call_text(node.copy(result=None, kwargs=options), names)
    if node.kind is Kind.LOST:
        return "cannot be replayed" if node.result is None else "forgotten"
    if (len(whole) > 30 or whole.count(UNNAMED) > 2) and node.guard is None:
        operands = [names[value] for value in node.inputs[:3]] + [UNNAMED] * (len(node.inputs) > 3)
        if set(operands) == {UNNAMED}:
            operands = [UNNAMED]
        # Without its `dim`, a sum would read as the sum of everything.
        if node.kind is Kind.OP and (dim := arguments(node).get("dim")) is not None:
            operands.append(f"dim={_argument(dim, names)}")
        return node.op if set(operands) <= {UNNAMED} else f"{node.op}({', '.join(operands)})"
    return whole


def _without_defaults(node: Node) -> dict[str, Any]:
    """Torch's Python functions pass on all their options, typed or not."""
    parameters = (
        inspect.signature(node.func, follow_wrapped=False).parameters if inspect.isfunction(node.func) else {}
    )
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    return {
        key: option
        for key, option in node.kwargs.items()
        if not (isinstance(option, int | float | str | None) and key in defaults and option == defaults[key])
    }


def _argument(arg: Any, label: Mapping[Value, str]) -> str:
    if isinstance(arg, Value):
        return label.get(arg, "?")
    if isinstance(arg, Built):
        return _argument(arg.func, label)
    if isinstance(arg, (tuple, list)):
        items = [_argument(item, label) for item in arg[:6]] + ["..."] * (len(arg) > 6)
        return (
            f"[{', '.join(items)}]"
            if isinstance(arg, list)
            else f"({', '.join(items)}{',' * (len(arg) == 1)})"
        )
    if isinstance(arg, dict):
        return "{" + ", ".join(f"{key!r}: {_argument(item, label)}" for key, item in arg.items()) + "}"
    if isinstance(arg, slice):
        start, stop, step = (
            "" if i is None else _argument(i, label) for i in (arg.start, arg.stop, arg.step)
        )
        return f"{start}:{stop}{f':{step}' if step else ''}"
    if isinstance(arg, (np.ndarray, torch.Tensor)):
        return f"array{tuple(arg.shape)}" if arg.ndim else str(arg.item())
    if isinstance(arg, float):
        return f"{arg:.6g}" if arg % 1 else repr(arg)
    if arg is None or isinstance(arg, (int, complex, str, torch.dtype, torch.device, torch.memory_format)):
        return repr(arg)
    return "..." if arg is Ellipsis else getattr(arg, "__name__", type(arg).__name__)

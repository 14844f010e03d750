"""A program as text, one node to a line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from nbkit.graph.node import Built, Kind, Node, Value, type_text
from nbkit.graph.program import Program

_WIDEST_CALL = 56


def labels(program: Program) -> dict[Value, str]:
    """A different label for each value: its variable's name, numbered if that was reused."""
    values = list(dict.fromkeys(v for node in program.shown for v in (*node.inputs, *node.outputs)))
    total = Counter(value.name for value in values)
    seen: Counter[str | None] = Counter()
    found = {}
    for value in values:
        seen[value.name] += 1
        if value.name is None:
            found[value] = f"%{seen[None]}"
        else:
            found[value] = value.name if total[value.name] == 1 else f"{value.name}#{seen[value.name]}"
    return found


def call_text(node: Node, label: Mapping[Value, str]) -> str:
    """Such as `scores = matmul(query, keys)`."""
    if node.kind in (Kind.INPUT, Kind.LOST):
        call = node.op
    elif node.guard is not None:
        read = f"{node.op}({', '.join(label.get(value, '?') for value in node.inputs)})"
        call = f"guard {read} == {_argument(node.guard.expected, label)}"
    else:
        # An update's arguments begin with its object and the name of the method.
        args = (node.args[0], *node.args[2:]) if node.args[1:2] == (node.op,) else node.args
        # torch.nn.functional spells out its defaults, which would drown the rest.
        options = {k: v for k, v in node.kwargs.items() if v is not None and v is not False and k[0] != "_"}
        parts = [_argument(arg, label) for arg in args]
        parts += [f"{key}={_argument(option, label)}" for key, option in options.items()]
        call = f"{node.op}({', '.join(parts)})"
    results = ", ".join(label.get(value, "_") for value in node.outputs)
    return f"{results} = {call}" if results else call


def rows(program: Program) -> list[tuple[Node, str]]:
    """Each shown node with its line of the listing: the call, the type and where it came from."""
    label = labels(program)
    calls = [call_text(node, label) for node in program.shown]
    types = [f"FAILED: {n.error.partition(':')[0]}" if n.error else _types(n) for n in program.shown]
    call_width = min(max(map(len, calls), default=0), _WIDEST_CALL)
    type_width = min(max(map(len, types), default=0), _WIDEST_CALL // 2)
    return [
        (node, f"{call:{call_width}}  {kind:{type_width}}  # {node.source}")
        for node, call, kind in zip(program.shown, calls, types)
    ]


def listing(program: Program) -> str:
    lines = [line for _, line in rows(program)]
    if program.incomplete:
        lines.insert(0, f"# Incomplete: {program.incomplete.splitlines()[0]}")
    return "\n".join(lines) or "(an empty graph)"


def _types(node: Node) -> str:
    types = [type_text(value) for value in node.outputs]
    return ", ".join(types[:2]) + (", ..." if len(types) > 2 else "")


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

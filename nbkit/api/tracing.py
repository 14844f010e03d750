"""Recording one call of a function, apart from any workspace."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

from nbkit.api import workspaces
from nbkit.graph.node import Value
from nbkit.graph.program import Program
from nbkit.graph.structure import replace_deep
from nbkit.observe.trace import Trace
from nbkit.record import modes
from nbkit.record.inputs import add_input
from nbkit.record.recording import UNLIMITED
from nbkit.record.sizes.symbols import Symbol
from nbkit.record.tracker import rename


def record_one_call(fn: Callable[..., Any], inputs: tuple[Any, ...], mode: str) -> tuple[Program, Trace]:
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"`trace` needs a function or a module; got a {type(fn).__name__}.")
    if mode not in ("immediate", "graph"):
        raise ValueError(f'`trace` records in "immediate" or "graph" mode; got {mode!r}.')
    outer = workspaces.recording_of()
    space = workspaces.Workspace("trace", workspaces.current()._incidents)
    space.limit = UNLIMITED
    recording = workspaces.recording_of(space)
    values: list[Value] = []

    def declare(name: str, tensor: torch.Tensor) -> torch.Tensor:
        earlier = outer.tracker.known(tensor)
        free = (
            {d: s for d, s in enumerate(earlier.shape) if isinstance(s, str)}
            if earlier and earlier.live
            else None
        )
        return add_input(recording, name, tensor, None if earlier and earlier.placeholder else free)

    def value_of(item: Any) -> Value:
        values.append(item.value if isinstance(item, Symbol) else recording.tracker.value_of(item, site))
        return values[-1]

    with modes.paused():
        site = recording.stack.site(sys._getframe())
        recording.free_sizes.numbers.update(outer.free_sizes.numbers)
        inputs = tuple(_declared(name, item, declare) for name, item in zip(_names(fn), inputs))
        arguments = replace_deep(inputs, torch.Tensor, value_of)
    with modes.apart(recording), modes.mode(mode):
        result = fn(*inputs)
        with modes.paused():
            count = len(values)
            template = replace_deep(result, (torch.Tensor, Symbol), value_of)
    with modes.paused():
        outputs = list(dict.fromkeys(values[count:]))
        # The caller's variables are not this graph's names.
        names = {value.name: value for value in values[:count] if value.name}
        for index, value in enumerate(outputs):
            rename(value, name := value.name or ("output" if len(outputs) == 1 else f"output_{index}"))
            names[f"output_{index}" if names.get(name) in outputs[:index] else name] = value
        recording.tracker.names = names
        program = recording.program(also=values, traced=True)
        return program.but(signature=replace_deep((arguments, template), Value, program.own)), recording.trace


def _declared(name: str, item: Any, declare: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(item, torch.Tensor):
        return declare(name, item)
    if isinstance(item, dict):
        return type(item)({key: _declared(str(key), inner, declare) for key, inner in item.items()})
    numbers = itertools.count()
    return replace_deep(item, torch.Tensor, lambda tensor: declare(f"{name}_{next(numbers)}", tensor))


def _names(fn: Any) -> Any:
    """The names of the function's parameters, then `x1`, `x2` and so on."""
    try:
        parameters = inspect.signature(
            fn.forward if isinstance(fn, torch.nn.Module) else fn
        ).parameters.values()
    except (TypeError, ValueError):
        parameters = []  # type: ignore[assignment]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)] or ["x"]
    return itertools.chain(names, (f"x{index}" for index in itertools.count(len(names))))

"""From what a user asks for, a name or a tensor, to the part of a program that makes it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Value
from nbkit.graph.program import Program
from nbkit.graph.prune import prune
from nbkit.observe.trace import Recorded

Target = str | torch.Tensor


def pruned(program: Program, targets: Sequence[Target]) -> Program:
    names: dict[str, Value] = {}
    for target in targets:
        if isinstance(target, torch.Tensor):
            value, suffix = holding(program, target)
            name = next((name for name, named in program.names.items() if named is value), None)
            if name is None:
                name = (
                    value.name if value.name and value.name not in program.names else f"output_{len(names)}"
                )
                name = name.removesuffix("_0") if len(targets) == 1 else name
                program = program.but(names={**program.names, name: value})
            target = name + suffix
        elif not isinstance(target, str):
            raise TypeError(f"A target is a variable's name or a tensor; got a {type(target).__name__}.")
        program = program.with_gradients([target])
        names[target] = program.find(target)
    return prune(program.but(names={**program.names, **names}), list(dict.fromkeys(names.values())))


def holding(program: Program, tensor: torch.Tensor) -> tuple[Value, str]:
    """The latest value that is this tensor, or whose gradient it is."""
    values, seen = list(program.producer)[::-1], Recorded()
    if value := next(
        (v for v in values if v.tracked.ref() is tensor or (v.live and v.live.get() is tensor)), None
    ):
        return value, ""
    if value := next((v for v in values if v.live is not None and seen.own_gradient(v) is tensor), None):
        return value, ".grad"
    raise Refusal("That tensor is not in the recording. Was it made in mode `off`, or in another workspace?")

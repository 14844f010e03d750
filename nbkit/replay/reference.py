"""What it means to run a program, written as plainly as can be. The tests hold generated code to this."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Value, fill, paired
from nbkit.graph.program import Program
from nbkit.replay import codegen, guards


def interpret(program: Program, fed: Mapping[Value, torch.Tensor]) -> dict[Value, Any]:
    """Run each node in turn, and return the real object for every value. Only inputs can be fed."""
    real: dict[Value, Any] = {}
    for node in program.nodes:
        if node.error:
            continue
        if node.kind is Kind.LOST:
            raise Refusal(f"{node.site.quote()}: {node.reason}")
        if node.live is not None:
            tensor: Any = fed[node.result] if node.result in fed else node.live.get()
            real[node.result] = tensor.clone() if node.live.constant else tensor
            continue
        args, kwargs = fill((node.args, node.kwargs), real.__getitem__)
        grad, inference, autocast, dtype = node.ambient
        with (
            codegen.precision(autocast, dtype),
            torch.inference_mode(inference),
            torch.set_grad_enabled(grad),
        ):
            result = node.func(*args, **kwargs)
        if node.guard is not None and not guards.same(result, node.guard.expected):
            raise Refusal(
                f"{node.site.quote()}: Python read {node.guard.expected}, and would now read {result}"
            )
        real.update(paired(node.result, args[0] if node.returns_first else result))
    return real

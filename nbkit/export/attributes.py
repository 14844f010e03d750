"""The constructor of an exported module, and the weights that it takes."""

from __future__ import annotations

import ast
import copy
from typing import Any

import torch

from nbkit import compat
from nbkit.export import helpers
from nbkit.export.expressions import Expressions
from nbkit.export.names import Names
from nbkit.export.outline import Call, Held, Outline
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind

_INLINE_ELEMENTS = 16


class Attributes:
    def __init__(self, outline: Outline, expressions: Expressions) -> None:
        self.outline, self.expressions = outline, expressions
        self.weights: dict[str, Any] = {}
        self.lines: list[str] = []
        optimizers = [h.item for h in outline.held.values() if isinstance(h.item, torch.optim.Optimizer)]
        for parameter in (p for o in optimizers for group in o.param_groups for p in group["params"]):
            outline.hold(parameter, "parameter")
        names = Names([*dir(torch.nn.Module()), "gradients"])
        self.name = {held: names.new(held.name) for held in outline.held.values()}

    def write(self) -> None:
        tensors = [held for held in self.name if held.item is None or isinstance(held.item, torch.Tensor)]
        for held in tensors:
            self._tensor(held)
        if any(
            step.node.kind in (Kind.BACKWARD, Kind.UPDATE) or step.node.op == "grad"
            for step in self.outline.steps
        ):
            self._gradients([held for held in tensors if held.item is not None and held.item.is_leaf])
        for held in self.name:
            if isinstance(held.item, torch.Generator):
                self._generator(held)
            elif isinstance(held.item, torch.optim.Optimizer):
                self._optimizer(held)
            elif isinstance(held.item, torch.optim.lr_scheduler.LRScheduler):
                self._scheduler(held)

    def _carry(self, held: Held, item: Any) -> str:
        self.weights[self.name[held]] = item
        return f"weights[{self.name[held]!r}]"

    def _tensor(self, held: Held) -> None:
        name, tensor = self.name[held], held.item
        if tensor is None:
            source = "None"
        elif held.name in ("constant", "expected", "array") and _is_small(tensor):
            options = {"dtype": tensor.dtype} | ({} if tensor.is_cpu else {"device": tensor.device})
            source = ast.unparse(self.expressions.of(Call(torch.tensor, (tensor.tolist(),), options)))
        else:
            source = f"{self._carry(held, tensor.detach())}.clone()"
        if is_parameter(held):
            frozen = "" if tensor.requires_grad else ", requires_grad=False"
            self.lines.append(f"self.{name} = torch.nn.Parameter({source}{frozen})")
        else:
            self.lines.append(f"self.register_buffer({name!r}, {source})")

    def _gradients(self, tensors: list[Held]) -> None:
        if found := {self.name[h]: h.item.grad.detach() for h in tensors if h.item.grad is not None}:
            self.weights["gradients"] = found
            self.lines.append("for name, gradient in weights['gradients'].items():")
            self.lines.append("    getattr(self, name).grad = gradient.clone()")

    def _generator(self, held: Held) -> None:
        self.lines.append(f"self.{self.name[held]} = torch.Generator({str(held.item.device)!r})")
        self.lines.append(f"self.{self.name[held]}.set_state({self._carry(held, held.item.get_state())})")

    def _optimizer(self, held: Held) -> None:
        name, optimizer = self.name[held], held.item
        self.lines.append(f"self.{name} = torch.optim.{type(optimizer).__name__}([")
        for group in optimizer.param_groups:
            parameters = [self.outline.held[id(parameter)] for parameter in group["params"]]
            shown = {"params": parameters, "lr": float(group["lr"])}
            self.lines.append(f"    {ast.unparse(self.expressions.of(shown))},")
        self.lines.append("])")
        state = self._carry(held, optimizer.state_dict())
        self.lines.append(f"self.{name}.load_state_dict(copy.deepcopy({state}))")

    def _scheduler(self, held: Held) -> None:
        scheduler, kind = held.item, type(held.item).__name__
        if hasattr(scheduler, compat.INNER_SCHEDULERS):
            node = next(step.node for step in self.outline.steps if step.node.args[:1] == (scheduler,))
            raise Refusal(
                f"`to_python` cannot express {node.site.quote()}\n"
                f"The reason: a `{kind}` holds other schedulers. `Graph.save` can keep it."
            )
        optimizer = self.name[self.outline.held[id(scheduler.optimizer)]]
        state = self._carry(held, copy.deepcopy(scheduler.state_dict()))
        self.expressions.helpers[helpers.resume_scheduler] = None
        call = f"resume_scheduler(torch.optim.lr_scheduler.{kind}, self.{optimizer}, {state})"
        self.lines.append(f"self.{self.name[held]} = {call}")


def is_parameter(held: Held) -> bool:
    """A leaf that requires grad is a parameter in all but type."""
    tensor = held.item
    if held.rebound:
        return False
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _is_small(tensor: torch.Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.is_contiguous()
    return dense and 0 < tensor.numel() <= _INLINE_ELEMENTS and not tensor.requires_grad

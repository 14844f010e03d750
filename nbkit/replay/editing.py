"""Feeding a function: the replay computes the value as usual, and goes on with what the function makes of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Node, Value, paired
from nbkit.graph.program import Program
from nbkit.graph.structure import replace
from nbkit.observe.observer import Observer
from nbkit.replay.executable import Executable, Results

Edit = Callable[[torch.Tensor], torch.Tensor | None]


class Edits(Observer):
    """Each function gets a copy, so it may work in place and return nothing."""

    selection = "edited values"

    def __init__(self, functions: Mapping[Value, tuple[str, Edit]]) -> None:
        self._functions = functions

    def wants(self, node: Node) -> bool:
        return any(value in self._functions for value in node.outputs)

    def after(self, node: Node, result: Any) -> Any:
        made = {value: self._edited(value, item) for value, item in paired(node.result, result)}
        if isinstance(result, (tuple, list)) and len(result) != len(node.result):
            # The check that follows has to see that the op gave another number of results.
            return result
        return replace(node.result, Value, made.__getitem__)

    def _edited(self, value: Value, tensor: torch.Tensor) -> torch.Tensor:
        if value not in self._functions:
            return tensor
        address, function = self._functions[value]
        copy = tensor.clone()
        try:
            edited = function(copy)
        except Exception as error:
            raise Refusal(
                f"The function fed as `{address}` raised {type(error).__name__}: {error}\n"
                f"It was given a tensor of shape {tuple(tensor.shape)}."
            ) from error
        if edited is None or edited is copy:
            return copy
        if not isinstance(edited, torch.Tensor):
            raise Refusal(
                f"The function fed as `{address}` returned a {type(edited).__name__}, not a tensor."
            )
        # A later op in place must not write to a tensor of the user's, nor may autograd stop here.
        return following(edited, value)


def following(tensor: torch.Tensor, value: Value) -> torch.Tensor:
    """A copy that can stand in for a computed value."""
    if value.requires_grad and not tensor.requires_grad and tensor.is_floating_point():
        tensor = (tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_()
    return tensor.clone()


class Editing(Executable):
    """Edits in every run, whoever else is watching. They see the edited values."""

    def __init__(self, program: Program, fed: Sequence[Value], fetched: Sequence[Value]) -> None:
        super().__init__(program, fed, fetched)
        self.edits = Edits({})

    def run(self, tensors: Sequence[torch.Tensor], *observers: Observer) -> Results:
        return super().run(tensors, *observers, self.edits)

    def trial(
        self, tensors: Sequence[torch.Tensor], *observers: Observer, same_draws: bool = True
    ) -> Results:
        return super().trial(tensors, *observers, self.edits, same_draws=same_draws)

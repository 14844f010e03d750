"""A failure as the rules see it: the node, its operands as they really were, and the way back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbkit.explain.clues import made_here
from nbkit.explain.explanation import Clue
from nbkit.explain.history import History
from nbkit.graph.node import Value, shape_text
from nbkit.graph.ops import Family, arguments, is_a, plain
from nbkit.observe.trace import Failure


@dataclass(frozen=True)
class Diagnosis:
    """What a rule found. `problem` completes a sentence that begins with the node's name."""

    problem: str
    advice: str = ""
    clues: Sequence[Clue] = ()
    # The operands worth listing, if not all.
    operands: Sequence[Value] | None = None


class Case(History):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.program, failure.trace)
        self.failure, self.node = failure, failure.node
        self.op = plain(failure.node)
        self.operands = failure.node.tensors

    def is_a(self, family: Family) -> bool:
        return is_a(self.node, family)

    def arg(self, name: str, default: Any = None) -> Any:
        return arguments(self.node).get(name, default)

    def tensor_arg(self, name: str) -> Value | None:
        found = self.arg(name)
        return found if isinstance(found, Value) and found.dtype is not None else None

    def real(self, value: Value) -> torch.Tensor | None:
        tensor = self.failure.operands.get(value, self.failure.fed.get(value))
        return tensor if isinstance(tensor, torch.Tensor) and not tensor.is_nested else None

    def shape(self, value: Value) -> tuple[Any, ...]:
        return tuple(value.shape if (tensor := self.real(value)) is None else tensor.shape)

    def dtype(self, value: Value) -> Any:
        return value.dtype if (tensor := self.real(value)) is None else tensor.dtype

    def device(self, value: Value) -> Any:
        return value.device if (tensor := self.real(value)) is None else tensor.device

    def text(self, value: Value) -> str:
        return shape_text(self.shape(value))

    def reshaped(self, value: Value) -> bool:
        """Whether a replay gave it a shape that the recorded one does not allow for."""
        now, then = self.shape(value), value.shape
        return len(now) != len(then) or any(isinstance(b, int) and a != b for a, b in zip(now, then))

    def changed(self, value: Value) -> bool:
        return self.reshaped(value) or (self.dtype(value), self.device(value)) != (value.dtype, value.device)

    def entered(self, value: Value, has: Callable[[Value], bool], what: str) -> list[Clue]:
        """The line at which `value` got a property, such as its dtype."""
        return [] if self.changed(value) else made_here(self, self.entry(value, has), what)


Rule = Callable[[Case], Diagnosis | None]

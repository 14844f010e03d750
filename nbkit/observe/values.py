"""The observer that keeps what nodes make, and the gradients of that."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from nbkit.graph.node import Node, Value, paired
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Trace


class Values(Observer):
    """Keeps copies, since later writes and the end of a trial would change what was seen.

    It keeps `only` these values or else all, none over `largest` bytes, and the latest `budget` bytes.
    """

    def __init__(
        self,
        trace: Trace,
        only: Collection[Value] | None = None,
        largest: float = float("inf"),
        budget: float = float("inf"),
    ) -> None:
        self.trace, self.only, self.largest, self.room = trace, only, largest, budget
        self._kept: deque[tuple[Value, int]] = deque()
        self._hooks: list[RemovableHandle] = []

    def wants(self, node: Node) -> bool:
        return self.only is None or any(value in self.only for value in node.outputs)

    def before(self, node: Node, operands: Sequence[Any]) -> None:
        self.trace.ran[node] = None

    def failed(self, node: Node, error: Exception) -> None:
        self.trace.ran[node] = f"{type(error).__name__}: {error}"

    def after(self, node: Node, result: Any) -> Any:
        for value, tensor in paired(node.result, result):
            if isinstance(tensor, torch.Tensor) and (self.only is None or value in self.only):
                self.trace.note_type(value, tensor)
                if tensor.layout is torch.strided and not tensor.is_nested and tensor.nbytes <= self.largest:
                    self._keep(value, tensor)
        return result

    def _keep(self, value: Value, tensor: torch.Tensor) -> None:
        self.trace.note_tensor(value, tensor.detach().clone())
        if tensor.requires_grad and not tensor.is_inference():
            # What arrives in the latest pass, since `.grad` also holds what earlier passes left there.
            self._hooks.append(tensor.register_hook(partial(self._keep_gradient, value)))
        self._kept.append((value, size := tensor.nbytes * (1 + tensor.requires_grad)))
        self.room -= size
        while self.room < 0 and self._kept:
            oldest, size = self._kept.popleft()
            self.trace.drop(oldest)
            self.room += size

    def _keep_gradient(self, value: Value, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self.trace.tensor(value) is not None:
            self.trace.note_gradient(value, gradient.detach().clone())

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

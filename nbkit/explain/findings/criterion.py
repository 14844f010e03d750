"""What a loss compares, whether it is one of torch's functions or is written out by hand."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

import torch

from nbkit.explain.history import History
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Family, arguments, facts, is_a, plain

_FOR_EACH_CLASS = 8


class Task(Enum):
    CLASSES = auto()
    YES_OR_NO = auto()
    SQUARED_ERROR = auto()
    # Nothing is known of the level at which its loss should start.
    OTHER = auto()


class Criterion(NamedTuple):
    # The op that takes the targets.
    node: Node
    task: Task
    prediction: Value
    target: Value | None
    # The loss is this times the mean error. It is negative if a log-likelihood lacks its minus sign.
    factor: float

    @property
    def uniform(self) -> float | None:
        """The loss of giving every class the same probability."""
        classes = {Task.CLASSES: self.prediction.shape[:2][-1:], Task.YES_OR_NO: (2,)}.get(self.task, ())
        count = classes[0] if classes else None
        return self.factor * math.log(count) if isinstance(count, int) and count > 1 else None

    def chance(self, targets: torch.Tensor) -> float | None:
        """The loss of the best guess at these targets that ignores the input."""
        if self.task is Task.SQUARED_ERROR:
            return self.factor * targets.float().var(dim=0, correction=0).mean().item() or None
        if self.task is Task.YES_OR_NO:
            shares = targets.float().mean(dim=0)
            entropies = torch.special.entr(shares) + torch.special.entr(1 - shares)
            return self.factor * entropies.mean().item() or None
        if self.uniform is None or targets.is_floating_point():
            return self.uniform
        counted = targets[targets != arguments(self.node).get("ignore_index", -100)]
        # A small sample misses some classes, and so looks easier to guess than it is.
        if len(counted) < _FOR_EACH_CLASS * math.exp(self.uniform / self.factor):
            return self.uniform
        counts = counted.unique(return_counts=True)[1]
        entropy = torch.special.entr(counts / len(counted)).sum().item() + (len(counts) - 1) / (
            2 * len(counted)
        )
        return min(self.factor * entropy, self.uniform) or None


def criterion_of(history: History, loss: Value) -> Criterion | None:
    """None for a loss of several terms, and for one that is not an error at all, such as a reward."""
    node, factor, averaged = history.maker(loss), 1.0, False
    while node is not None and node.tensors:
        if plain(node) == "mean" and node.shape == () and not averaged:
            averaged = True
        elif (number := multiplier(node)) is not None:
            factor *= number
        else:
            break
        node = history.maker(node.tensors[0])
    if node is None or not factor:
        return None
    if is_a(node, Family.LOSS):
        return _of_function(node, factor) if factor > 0 else None
    if not averaged:
        return None
    return _squared_error(history, node, factor) or _log_likelihood(history, node, -factor)


def multiplier(node: Node) -> float | None:
    """The Python number by which a node multiplies its operand, if that is all it does."""
    if plain(node) == "neg":
        return -1.0
    number = arguments(node).get("other") if plain(node) in ("mul", "div") else None
    if not isinstance(number, (int, float)) or not number or facts(node).reflected:
        return None
    return number if plain(node) == "mul" else 1 / number


def _of_function(node: Node, factor: float) -> Criterion:
    given, task = arguments(node), Task.OTHER
    weighted = any(given.get(name) is not None for name in ("weight", "pos_weight"))
    if given.get("reduction") == "mean" and not weighted:
        if is_a(node, Family.CLASS_LOSS):
            task = Task.CLASSES
        elif plain(node).startswith("binary_cross_entropy"):
            task = Task.YES_OR_NO
        elif plain(node) == "mse_loss":
            task = Task.SQUARED_ERROR
    operands = node.tensors[:2]
    # `mse_loss(target, prediction)` is as good as the other way round.
    prediction = max(operands, key=lambda value: value.requires_grad)
    return Criterion(node, task, prediction, next((v for v in operands if v is not prediction), None), factor)


def _squared_error(history: History, node: Node, factor: float) -> Criterion | None:
    """`((prediction - target) ** 2).mean()`."""
    squares = plain(node) == "square" or (plain(node) == "pow" and node.args[1:] == (2,))
    difference = history.maker(node.inputs[0]) if squares and factor > 0 else None
    if difference is None or plain(difference) != "sub" or len(difference.tensors) != 2:
        return None
    target, prediction = sorted(difference.tensors, key=lambda value: value.requires_grad)
    if target.requires_grad or target.shape != prediction.shape:
        return None
    return Criterion(difference, Task.SQUARED_ERROR, prediction, target, factor)


def _log_likelihood(history: History, last: Node, factor: float) -> Criterion | None:
    """`-probabilities[rows, target].log().mean()`, with the logarithm before the picking or after it."""
    logs = is_a(last, Family.LOG)
    pick = history.maker(last.inputs[0]) if logs else last
    if pick is None or not is_a(pick, Family.PICKS) or len(pick.tensors) < 2:
        return None
    table, target = pick.tensors[0], pick.tensors[-1]
    maker = history.maker(table)
    if not logs and not (maker and (is_a(maker, Family.LOG) or plain(maker) == "log_softmax")):
        return None
    one_for_each_row = len(table.shape) == 2 and pick.shape in (table.shape[:1], (table.shape[0], 1))
    return Criterion(pick, Task.CLASSES, table, target, factor) if one_for_each_row else None

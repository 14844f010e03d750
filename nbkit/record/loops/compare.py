"""What one step has in common with the other steps of its loop, and what differs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import torch

from nbkit.graph.node import Built, Node, Value
from nbkit.graph.ops import Family, is_a
from nbkit.graph.structure import leaves
from nbkit.observe.finite import has_elements
from nbkit.record.loops.passes import Steps, Stretch

Number = int | float | complex | range | np.ndarray
# `Built` is among them so that the search does not go into it.
PYTHON_DATA = (int, float, complex, range, np.number, np.ndarray, Built)
# So many of the latest steps are compared, and as many again from all over the loop.
_COMPARED = 8


def numbers_in(node: Node) -> list[Number]:
    """The Python data among a node's arguments."""
    found = leaves((node.args, node.kwargs), PYTHON_DATA)
    return [item for item in found if not isinstance(item, Built)]


def same_numbers(ours: object, theirs: object) -> bool:
    if isinstance(ours, np.ndarray) or isinstance(theirs, np.ndarray):
        return np.array_equal(ours, theirs)  # type: ignore[arg-type]
    return bool(ours == theirs) or (ours != ours and theirs != theirs)


class Comparison:
    def __init__(self, steps: Steps, step: Stretch) -> None:
        self.steps, self.step = steps, step
        # The other steps that trained in the same way, in order.
        self.alike = [other for other in steps.held if other is not step and other.learning == step.learning]
        spread = self.alike[:: len(self.alike) // _COMPARED + 1]
        self.others = list(dict.fromkeys([*spread, *self.alike[-_COMPARED:]]))
        self.counterparts = cache(lambda other: other.counterparts(step))

    def twins(self, node: Node) -> Iterator[Node]:
        return filter(None, (other.twin(node, self.step) for other in self.others))

    def is_regular(self, node: Node) -> bool:
        """Whether every step runs it, unlike an evaluation in every hundredth. The first often differs."""
        first = self.steps.held[0]
        return all(other is first or other.twin(node, self.step) for other in self.others)

    def has_varying_numbers(self, node: Node, kinds: tuple[type, ...] = (object,)) -> bool:
        ours = numbers_in(node)
        return any(
            len(theirs) != len(ours)
            or any(isinstance(a, kinds) and not same_numbers(a, b) for a, b in zip(ours, theirs))
            for theirs in map(numbers_in, self.twins(node) if ours else ())
        )

    def varies(self, value: Value) -> bool:
        """Whether other steps had another tensor in the place of this one from outside."""
        others = (self.counterparts(other).get(value, value) for other in self.others)
        return any(other is not value and not self._is_same(value, other) for other in others)

    def _is_same(self, value: Value, other: Value) -> bool:
        if value.memory != other.memory:
            return _same_constant(value, other)
        # The pieces of `data.split(8)` share one memory.
        ours, theirs = value.tracked.ref(), other.tracked.ref()
        if all(type(tensor) is torch.Tensor and has_elements(tensor) for tensor in (ours, theirs)):
            return bool(ours.is_set_to(theirs))
        maker = self.step.training.program.producer.get(value)
        return maker is None or not (is_a(maker, Family.INDEX) or len(maker.outputs) > 1)

    @cached_property
    def handed_on(self) -> dict[Value, Value]:
        """For each value that this step has from the step before, the one that it hands to the next."""
        found: dict[Value, Value] = {}
        usual = {self.step, *self.alike}
        pairs = [pair for pair in pairwise(self.steps.held) if usual.issuperset(pair)]
        made = {value for node in self.step.body for value in node.outputs}
        # Several pairs, since a loop may start afresh with each epoch.
        for earlier, later in pairs[-3:]:
            ours = {theirs: value for value, theirs in self.counterparts(earlier).items()}
            for value, theirs in self.counterparts(later).items():
                source = ours.get(theirs, value)
                # Two models that take turns hand nothing to each other.
                if value not in made and source is not value and (source in made or not source.is_weight):
                    found[value] = source
        return found if pairs else self._handed_on_by_name(made)

    def _handed_on_by_name(self, made: set[Value]) -> dict[Value, Value]:
        """With one step to go by, only a variable that is read and then assigned shows it."""
        last = {v.name: v for node in self.step.body for v in node.outputs if v.name and node.scope is None}
        last |= {name: v for name, v in self.step.training.program.names.items() if v in made}
        outside = (value for node in self.step.body for value in node.inputs if value not in made)
        return {
            value: last[value.name]
            for value in outside
            if value.name in last
            and (value.shape, value.dtype) == (last[value.name].shape, last[value.name].dtype)
        }

    def latest(self, value: Value) -> Value:
        """What the loop last had in the place of one of this step's values, in a step that was whole or not."""
        last, rest = self.steps.held[-1], self.steps.rest
        made_by = next((node for node in self.step.body if value in node.outputs), None)
        if made_by is None:
            found = (other.counterparts(self.step).get(value) for other in (rest, last))
            return next(filter(None, found), value)
        line = self.step.training.line
        ours, whole, begun = (
            [node for node in step.body if (line(node), node.op) == (line(made_by), made_by.op)]
            for step in (self.step, last, rest)
        )
        # One pass can come to a line several times, once for each weight say.
        each = len(ours) // math.gcd(len(ours), len(self.step.backward) or 1)
        twins = [*ours, *whole, *begun] if len(begun) % each == 0 else [*ours, *whole]
        twin = twins[ours.index(made_by) - len(ours)]
        return dict(zip(made_by.outputs, twin.outputs)).get(value, value)


def _same_constant(value: Value, other: Value) -> bool:
    """`torch.Tensor([1, 2])` is a new input in each pass."""
    if not (value.live and other.live and value.live.constant):
        return False
    ours, theirs = value.live.get(), other.live.get()
    return ours is not None and (theirs is None or torch.equal(ours, theirs))

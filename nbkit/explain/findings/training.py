"""How one training run went: its vital signs, joined to the nodes of its last step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median

import torch

from nbkit.explain.clues import made_here
from nbkit.explain.explanation import Clue
from nbkit.explain.history import History
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, arguments, facts, is_a, plain
from nbkit.graph.origin import Site
from nbkit.observe.monitor import optimizer_of
from nbkit.observe.signs import layer_name
from nbkit.observe.trainings import scaling_of
from nbkit.observe.vitals import Change, Reading, Vitals

# The targets of this many passes say what guessing would score.
_POOLED = 32
# The loss has not yet settled, so that a rise is no turn.
_SETTLING = 5
_CLEARLY_WORSE = 2.0


@dataclass(frozen=True)
class Turn:
    """Where a run that was going well stopped doing so."""

    step: int
    before: float
    after: float
    sudden: bool
    rate: Change | None = None


class Training:
    def __init__(self, history: History, site: Site, vitals: Vitals) -> None:
        self.history, self.site, self.vitals = history, site, vitals
        passes = (node for node in history.program.nodes if node.kind is Kind.BACKWARD and not node.error)
        # Empty if the recording has forgotten them.
        self.passes = [node for node in passes if node.site is site]
        self.points = vitals.loss.points()
        losses = [loss for _, loss in self.points] or [math.nan]
        self.start = math.nan if vitals.first_loss is None else vitals.first_loss
        self.end = fmean(losses[-max(len(losses) // 10, 1) :])
        self.peak = max([*losses, *(jump.after for jump in vitals.jumps)])
        # A loss that can be negative, as in reinforcement learning, has no level to compare with.
        self.has_level = self.start > 0 and all(loss >= 0 for loss in losses)

    @property
    def backward(self) -> Node:
        return self.passes[-1]

    @cached_property
    def loss(self) -> Value:
        scaling = scaling_of(self.backward, self.history.before(self.backward))
        return (scaling or self.backward).inputs[0]

    @cached_property
    def weights(self) -> dict[str, Value]:
        """The largest weight of each layer behind the loss."""
        trained = [
            v for v in self.history.upstream([self.loss], _is_tracked) if v.is_weight and v.requires_grad
        ]
        return {layer_name(weight): weight for weight in sorted(trained, key=lambda v: len(v.shape))}

    @cached_property
    def update(self) -> Node | None:
        """The node that last changed the weights after one of these backward passes."""
        for backward in reversed(self.passes):
            filled = set(backward.writes) or {-value.memory for value in self.weights.values()}
            for node in self.history.after(backward):
                if node.kind is Kind.BACKWARD and node.site is self.site:
                    break
                if node.site.run is self.site.run and any(m > 0 and -m in filled for m in node.writes):
                    return node
        return None

    @property
    def rate(self) -> float | None:
        """The last learning rate: the optimizer's, or else the update against the gradient."""
        if rates := self.rates:
            return rates[-1][1]
        optimizer = self.update and optimizer_of(self.update)
        rate = optimizer.param_groups[0].get("lr") if optimizer else None
        return None if rate is None else float(rate)

    @cached_property
    def rates(self) -> list[tuple[int, float]]:
        if points := self.vitals.rate.points():
            return points
        if self.passes and self.update and optimizer_of(self.update):
            return []
        measured = [(reading.step, _measured_rate(reading)) for reading in self.vitals.readings]
        return [(step, rate) for step, rate in measured if rate is not None]

    @cached_property
    def criterion(self) -> tuple[Node, float] | None:
        """The loss function whose mean is the loss, and the number by which that was multiplied."""
        node, factor = self.history.maker(self.loss) if self.passes else None, 1.0
        while node is not None and facts(node).symbol in ("*", "/", "*=", "/=") and not facts(node).reflected:
            number = arguments(node).get("other")
            if not isinstance(number, (int, float)) or number <= 0:
                return None
            factor *= number if plain(node) == "mul" else 1 / number
            node = self.history.maker(node.inputs[0])
        if node is None or not is_a(node, Family.LOSS):
            return None
        given = arguments(node)
        weighted = any(given.get(name) is not None for name in ("weight", "pos_weight"))
        return (node, factor) if given.get("reduction") == "mean" and not weighted else None

    @cached_property
    def uniform(self) -> float | None:
        """The loss of giving every class the same probability."""
        if self.criterion is None:
            return None
        node, factor = self.criterion
        if is_a(node, Family.CLASS_LOSS):
            classes = node.inputs[0].shape[:2][-1]
            return factor * math.log(classes) if isinstance(classes, int) and classes > 1 else None
        return factor * math.log(2) if plain(node).startswith("binary_cross_entropy") else None

    @cached_property
    def chance(self) -> float | None:
        """The loss of the best guess that ignores the input."""
        if self.criterion is None or (targets := self._targets(self.criterion[0])) is None:
            return self.uniform
        node, factor = self.criterion
        if plain(node) == "mse_loss":
            return factor * targets.float().var(dim=0, correction=0).mean().item() or None
        if self.uniform is None or (is_a(node, Family.CLASS_LOSS) and targets.is_floating_point()):
            return self.uniform
        if not is_a(node, Family.CLASS_LOSS):
            shares = targets.float().mean(dim=0)
            return (
                factor * (torch.special.entr(shares) + torch.special.entr(1 - shares)).mean().item() or None
            )
        counts = targets[targets != arguments(node).get("ignore_index")].unique(return_counts=True)[1]
        # A small sample misses some classes, and so looks easier to guess than it is.
        bias = (len(counts) - 1) / (2 * max(int(counts.sum()), 1))
        entropy = torch.special.entr(counts / counts.sum()).sum().item() + bias
        return min(factor * entropy, self.uniform) or None

    def _targets(self, criterion: Node) -> torch.Tensor | None:
        calls = [node for node in self.history.program.nodes if node.site is criterion.site and node.outputs]
        values = [arguments(node).get("target") for node in calls[-_POOLED:] if node.op == criterion.op]
        found = [self.history.trace.tensor(value) for value in values if isinstance(value, Value)]
        tensors = [torch.atleast_1d(tensor.detach()) for tensor in found if tensor is not None]
        alike = [tensor for tensor in tensors if tensor.shape[1:] == tensors[-1].shape[1:]]
        return torch.cat(alike) if alike else None

    @property
    def has_learned(self) -> bool:
        """Whether the loss ends clearly below where it began, and below guessing."""
        return self.end < 0.9 * min(self.start, self.chance or math.inf)

    @cached_property
    def turn(self) -> Turn | None:
        vitals = self.vitals
        for jump in sorted(vitals.jumps):
            earlier = [loss for step, loss in self.points if step + vitals.loss.width <= jump.step]
            later = [loss for step, loss in self.points if step + vitals.loss.width > jump.step]
            span = max(len(self.points) // 20, 3)
            if jump.step >= _SETTLING and earlier and len(later) >= 2:
                level = median(earlier[-span:])
                if 0 < level < _CLEARLY_WORSE * self.start and not median(
                    later[:span]
                ) <= _CLEARLY_WORSE * max(level, jump.before):
                    return Turn(jump.step, level, jump.after, True, self._rise_before(jump.step))
        if vitals.broke_at is not None:
            finite = [loss for _, loss in self.points if math.isfinite(loss)]
            rise = self._rise_before(vitals.broke_at)
            return Turn(vitals.broke_at, finite[-1], math.nan, True, rise) if finite else None
        return self._slow_turn()

    def _slow_turn(self) -> Turn | None:
        span = len(self.points) // 10
        if span < 3 or not self.has_level:
            return None
        stretches = [self.points[at : at + span] for at in range(0, len(self.points) - span + 1, span)]
        best, step = min((fmean(loss for _, loss in stretch), stretch[-1][0]) for stretch in stretches)
        if best < self.start / _CLEARLY_WORSE and self.end > max(_CLEARLY_WORSE * best, self.start / 4):
            return Turn(step, best, self.end, False, self._rise_before(step + span * self.vitals.loss.width))
        return None

    def _rise_before(self, step: int) -> Change | None:
        """A rise of the learning rate shortly before a step."""
        rises = self.vitals.rate_rises
        if not self.vitals.rate.means:
            pairs = pairwise(self.rates)
            rises = [Change(at, old, new) for (_, old), (at, new) in pairs if new > 3 * old > 0]
        near = [rise for rise in rises if step - max(step // 4, 10) <= rise.step <= step]
        return max(near, key=lambda rise: rise.factor, default=None)

    def initialised(self, weight: Value) -> list[Clue]:
        """The last line to set a weight before training."""
        history = self.history
        note = f"{history.code(weight)} gets its first values here"
        update = self.update.site if self.update else None
        writers = [
            n for n in history.before(self.passes[0]) if weight.memory in n.writes and n.site is not update
        ]
        made = [clue.site for clue in made_here(history, weight, note)]
        return [Clue(site, note) for site in ([writers[-1].site] if writers else made)]

    def around(self, step: int) -> tuple[Reading, Reading] | None:
        """The last reading before a step, and the first from it on."""
        earlier = [reading for reading in self.vitals.readings if reading.step < step]
        later = [reading for reading in self.vitals.readings if reading.step >= step]
        return (earlier[-1], later[0]) if earlier and later else None


def _is_tracked(value: Value) -> bool:
    return value.requires_grad


def _measured_rate(reading: Reading) -> float | None:
    rates = [signs.update / signs.slope for signs in reading.layers.values() if signs.update and signs.slope]
    finite = [rate for rate in rates if math.isfinite(rate)]
    return float(f"{median(finite):.2g}") if finite else None

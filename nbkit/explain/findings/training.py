"""How one training run went: its vital signs, joined to the nodes of its last step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median, stdev
from typing import NamedTuple

import torch

from nbkit.explain.clues import made_here
from nbkit.explain.explanation import Clue
from nbkit.explain.findings.criterion import Criterion, criterion_of
from nbkit.explain.history import History, is_from_outside
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Family, is_a, plain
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
_MOSTLY = 0.9
# How many steps it takes to judge a run at all.
FEW = 10
AGAIN = "Then make the model again, since its weights keep the damage."


class Update(NamedTuple):
    """The size of one layer's update, against its weights."""

    ratio: float
    layer: str
    step: int


@dataclass(frozen=True)
class Turn:
    """Where a run that was going well stopped doing so."""

    step: int
    before: float
    after: float
    sudden: bool
    rate: Change | None = None


class Training:
    def __init__(self, history: History, site: Site, vitals: Vitals, continues: bool) -> None:
        """`continues` is whether an earlier run has trained some of these weights."""
        self.history, self.site, self._continues = history, site, continues
        # A weight in a list or in a plain object had no name when it was measured.
        unnamed = (v for v in history.program.producer if v.is_weight and not (v.tracked.name or v.name))
        self._names = {
            layer_name(v): name for v in unnamed if v.live and (name := history.name(v)) != v.live.role
        }
        readings = [
            replace(
                reading, layers={self._names.get(name, name): signs for name, signs in reading.layers.items()}
            )
            for reading in vitals.readings
        ]
        self.vitals = replace(vitals, readings=readings)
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
        layers = {layer_name(weight): weight for weight in sorted(trained, key=lambda v: len(v.shape))}
        return {self._names.get(name, name): weight for name, weight in layers.items()}

    @cached_property
    def updates(self) -> list[Node]:
        """For each of these backward passes that an update followed, the first node to change a weight."""
        found, filled = [], set()
        for node in self.history.program.nodes:
            if node.kind is Kind.BACKWARD and node.site is self.site:
                filled = set(node.writes) or {-value.memory for value in self.weights.values()}
            elif node.site.run is self.site.run and any(m > 0 and -m in filled for m in node.writes):
                found.append(node)
                filled = set()
        return found

    @property
    def update(self) -> Node | None:
        return self.updates[-1] if self.updates else None

    @property
    def keeps_updating(self) -> bool:
        """Whether there have been a few updates. `fit` runs the passes that are held again and again."""
        return len(self.updates) * self.vitals.steps >= 3 * len(self.passes)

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
    def criterion(self) -> Criterion | None:
        return criterion_of(self.history, self.loss) if self.passes else None

    @cached_property
    def chance(self) -> float | None:
        """The loss of the best guess that ignores the input."""
        criterion = self.criterion
        if criterion is None or criterion.target is None or criterion.factor < 0:
            return None
        node, position = criterion.node, criterion.node.inputs.index(criterion.target)
        calls = [n for n in self.history.program.nodes if n.site is node.site and n.op == node.op]
        found = [self.history.trace.tensor(n.inputs[position]) for n in calls[-_POOLED:] if n.outputs]
        tensors = [torch.atleast_1d(tensor.detach()) for tensor in found if tensor is not None]
        alike = [tensor for tensor in tensors if tensor.shape[1:] == tensors[-1].shape[1:]]
        return criterion.chance(torch.cat(alike)) if alike else criterion.uniform

    @cached_property
    def latest(self) -> Reading:
        """The last reading that has something to tell: it is finite, and came early enough to see an update."""
        readings = self.vitals.readings
        finite = [
            r for r in readings if all(math.isfinite(s.gradient) for s in r.layers.values())
        ] or readings
        return next((reading for reading in reversed(finite[-4:]) if reading.moved), finite[-1])

    def largest_update(self, readings: Sequence[Reading]) -> Update:
        """Weights that begin at zero are left out at first: any update is large against those."""
        at_zero = {name for name, signs in self.vitals.readings[0].layers.items() if not signs.weight}
        found = [
            Update(signs.ratio, name, reading.step)
            for reading in readings
            for name, signs in reading.layers.items()
            if signs.ratio and math.isfinite(signs.ratio) and not (name in at_zero and reading.step < 2)
        ]
        return max(found, default=Update(0.0, "", 0))

    def stuck_layer(self, reading: Reading) -> tuple[str, str] | None:
        """The first layer whose units are nearly all dead or saturated, and a sentence that says so."""
        for name, signs in reading.layers.items():
            if signs.stuck is not None and signs.stuck > _MOSTLY:
                return (
                    name,
                    f"{signs.stuck:.0%} of the {signs.activation} units after `{name}` are {signs.stuck_as}.",
                )
        return None

    @cached_property
    def is_new(self) -> bool:
        """Whether its weights were made while recording, and neither loaded nor trained before this run."""
        weights = self.weights.values()
        if self._continues or any(is_from_outside(weight) or weight.tracked.copied for weight in weights):
            return False
        memories = {weight.memory for weight in weights}
        writers = (n for n in self.history.before(self.passes[0]) if not memories.isdisjoint(n.writes))
        return not any(is_a(n, Family.LOADS) and n.inputs[-1].live is not None for n in writers)

    @cached_property
    def changes_the_input(self) -> bool:
        """Whether the model stays fixed and something else is optimised, as in an attack or style transfer."""
        nodes = self.history.after(self.passes[0])
        written = {memory for node in nodes if node.site.run is self.site.run for memory in node.writes}
        model = [
            v.memory for v in self.history.upstream([self.loss]) if v.live and v.live.role == "parameter"
        ]
        return bool(model) and written.isdisjoint(model)

    @property
    def ascends(self) -> bool:
        """Whether the updates go along the gradient, and not against it."""
        layers = (signs for reading in self.vitals.readings for signs in reading.layers.values())
        slants = [signs.uphill for signs in layers if signs.uphill is not None]
        return len(slants) >= 3 and median(slants) > 0.3

    @cached_property
    def chases_itself(self) -> bool:
        """Whether the targets come from a network too, as in Q-learning, where the loss need not fall."""
        target = self.criterion and self.criterion.target
        makers = map(self.history.maker, self.history.upstream([target or self.loss]))
        layers = [node for node in makers if node and node.scope and any(v.is_weight for v in node.inputs)]
        if target:
            return bool(layers)
        detached = [v for v in self.history.upstream([self.loss]) if not (v.requires_grad or v.is_weight)]
        return not set(layers).isdisjoint(map(self.history.maker, self.history.upstream(detached)))

    @property
    def sweeps_the_rate(self) -> bool:
        """A search for the best rate raises it by a factor at each step, until the loss blows up."""
        rates = [rate for _, rate in self.rates]
        rising = len(rates) >= FEW and all(later > earlier > 0 for earlier, later in pairwise(rates))
        return rising and rates[-1] > 10 * rates[len(rates) // 2]

    @property
    def warms_up(self) -> bool:
        """Whether the optimizer's learning rate is still on its way up."""
        rates = self.vitals.rate.means
        return len(rates) > 3 and rates[-1] > rates[len(rates) * 3 // 4 - 1] > rates[0]

    @property
    def may_be_falling(self) -> bool:
        """Whether the last quarter of the run is lower than the one before, or too noisy to tell."""
        losses = [loss for _, loss in self.points]
        quarter = len(losses) // 4
        earlier, later = losses[-2 * quarter : -quarter], losses[-quarter:]
        doubt = 2 * stdev(later) * math.sqrt(2 / quarter)
        # Near the level of guessing, the last small gains say nothing.
        least = 0.005 * fmean(later) if self.end < 1.5 * (self.chance or math.inf) else 0.0
        return fmean(earlier) - fmean(later) > max(least, doubt) or doubt > 0.04 * fmean(later)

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
        writers = [
            node
            for node in history.before(self.passes[0])
            if weight.memory in node.writes
            and node.site is not (self.update and self.update.site)
            and not (plain(node).endswith("requires_grad") or is_a(node, Family.CAST))
        ]
        # `w.requires_grad = True` makes a weight of numbers that are already there.
        made = history.program.producer[weight]
        start = made.inputs[0] if plain(made).endswith("requires_grad") else weight
        sites = [writers[-1].site] if writers else [clue.site for clue in made_here(history, start, note)]
        return [Clue(site, note) for site in sites]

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

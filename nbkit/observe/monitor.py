"""Taking the vital signs of a loop while it trains.

Most steps note only the loss and the learning rate. The layers are read at steps that lie ever
further apart, about 40 times in 100,000 steps, and wherever the loss jumps. An update is measured as
the change in the weights from one backward pass to a later one, so it does not matter who wrote it.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence

import torch

from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.origin import Site
from nbkit.graph.program import Program
from nbkit.observe import signs
from nbkit.observe.signs import Trained
from nbkit.observe.trace import now
from nbkit.observe.vitals import Change, Reading, Signs, Vitals, keep_largest

# The next reading comes after another 1/_THINNING of the steps so far.
_THINNING = 3
_READINGS = 96
_EARLY = 4
# How many losses may stay on a GPU before they are read.
_UNREAD = 64
# How many steps a reading waits for an update.
_PATIENCE = 256
_SEARCHED = 20_000
_FOLLOWED = 20_000
# A jump multiplies the loss by this much, and is far outside its usual scatter.
_JUMP, _SCATTERS = 2.0, 4.0
_SMOOTHING = 0.2


class Monitor:
    """Fills the `Vitals` of one backward pass in one loop."""

    def __init__(self, site: Site, weights: Sequence[Value]) -> None:
        self.site = site
        # Those of the gradients that it fills.
        self.memories = frozenset(-weight.memory for weight in weights)
        # When it began, and when it took its last step or reading.
        self.began = self.active = now()
        # For `fit`: the program that ran.
        self.program: Callable[[], Program | None] = lambda: None
        # Whether the next step is to be read, so that `saw` wants its forward pass.
        self.due = False
        self._vitals = Vitals()
        self._next = 0
        self._optimizer: Callable[[], torch.optim.Optimizer | None] | None = None
        self._rate: float | None = None
        self._unread: list[torch.Tensor] = []
        self._level = self._scatter = 0.0
        # The reading that waits for its update, and a sample of each layer's weight and gradient at that time.
        self._waiting: Reading | None = None
        self._samples: dict[str, torch.Tensor] = {}
        self._slopes: dict[str, torch.Tensor] = {}
        # By memory: the layer that a weight belongs to, and the last layer behind a result.
        self._layer_of: dict[int, str] = {}
        self._behind: dict[int, str] = {}
        self._spreads: dict[str, torch.Tensor] = {}
        self._stuck: dict[str, tuple[str, torch.Tensor]] = {}

    @property
    def vitals(self) -> Vitals:
        self._read_losses()
        return self._vitals

    @vitals.setter
    def vitals(self, vitals: Vitals) -> None:
        self._vitals = vitals

    def saw(self, node: Node, memory: int, output: torch.Tensor) -> None:
        """A result that requires a gradient, in a forward pass that is `due`."""
        if memory in self._layer_of or len(self._behind) > _FOLLOWED or not output.numel():
            return
        operands = node.inputs
        own = max(
            (v for v in operands if v.memory in self._layer_of), key=lambda v: len(v.shape), default=None
        )
        layer = next((self._behind[v.memory] for v in operands if v.memory in self._behind), None)
        if own is not None:
            name = self._layer_of[own.memory]
            if name not in self._spreads:
                self._spreads[name] = signs.spread_of(output)
            # A bias or a normalisation does not take the activation away from the layer before it.
            layer = name if len(own.shape) > 1 or layer is None else layer
        if layer is None:
            return
        if (share := signs.stuck_share(node, output)) is None:
            self._behind[memory] = layer
        else:
            self._stuck.setdefault(layer, (node.op.rstrip("_"), share))
            self._behind.pop(memory, None)

    def step(
        self,
        loss: torch.Tensor,
        trained: Callable[[], list[Trained]],
        nodes: Sequence[Node],
        scale: torch.Tensor | None = None,
    ) -> None:
        """A backward pass has run, after `nodes`, on `loss` times a gradient scaler's `scale`."""
        vitals = self._vitals
        step = vitals.steps
        vitals.steps += 1
        jumped = False
        if loss.is_cpu:
            jumped = self._note_loss(step, loss.item())
        else:
            self._unread.append(loss.detach().reshape(()).clone())
            if len(self._unread) >= _UNREAD:
                self._read_losses()
        waited = step - self._waiting.step if self._waiting else 0
        reads = step >= self._next or (jumped and len(vitals.readings) < _READINGS)
        # Under accumulation the weights are looked at after 1, 2, 4, ... passes.
        if reads or waited.bit_count() == 1:
            self.active = now()
            layers = signs.by_layer(trained())
            self._measure_update(layers, waited, nodes)
            if reads:
                self._read(step, layers, scale)
                self._next = step + 1 + (0 if jumped else step // _THINNING)
        self.due = step + 1 >= self._next
        if self._optimizer is not None and (optimizer := self._optimizer()) is not None:
            self._note_rate(step, optimizer.param_groups[0].get("lr"))

    def _note_loss(self, step: int, loss: float) -> bool:
        """Returns whether it jumped."""
        vitals = self._vitals
        vitals.loss.add(loss)
        vitals.last_loss = loss
        if step == 0:
            vitals.first_loss = self._level = loss
        if not math.isfinite(loss):
            first = vitals.broke_at is None
            vitals.broke_at = step if first else vitals.broke_at
            return first
        level, rise = self._level, loss - self._level
        jumped = rise > (_JUMP - 1) * abs(level) and rise > _SCATTERS * self._scatter
        self._level = level + _SMOOTHING * rise if math.isfinite(level) else loss
        self._scatter += _SMOOTHING * (abs(loss - self._level) - self._scatter)
        return jumped and keep_largest(vitals.jumps, Change(step, level, loss))

    def _read_losses(self) -> None:
        unread, self._unread = self._unread, []
        for step, loss in enumerate(signs.as_numbers(unread), self._vitals.steps - len(unread)):
            self._note_loss(step, loss)

    def _note_rate(self, step: int, rate: object) -> None:
        # A rate that is a tensor on a GPU is not worth waiting for.
        if not (isinstance(rate, (int, float)) or (isinstance(rate, torch.Tensor) and rate.is_cpu)):
            return
        number = float(rate)
        if self._rate is None:
            self._vitals.rate.start = step
        elif number > _JUMP * self._rate > 0:
            keep_largest(self._vitals.rate_rises, Change(step, self._rate, number))
        self._rate = number
        self._vitals.rate.add(number)

    def _read(self, step: int, layers: dict[str, list[Trained]], scale: torch.Tensor | None) -> None:
        self._samples = {name: signs.sample_of(group[0].tensor) for name, group in layers.items()}
        # The first few updates tell which way they go.
        early = layers.items() if step < _EARLY else ()
        self._slopes = {
            name: signs.sample_of(g[0].gradient) for name, g in early if not g[0].gradient.is_sparse
        }
        scalars = [signs.norm(weight.gradient) for group in layers.values() for weight in group]
        scalars += map(signs.norm, self._samples.values())
        scalars += [*self._spreads.values(), *(share for _, share in self._stuck.values())]
        scalars += [] if scale is None else [scale.reshape(())]
        read = signs.as_numbers(scalars)
        factor = 1.0 if scale is None else read.pop() or 1.0
        numbers = iter(read)
        gradients = {name: [next(numbers) / factor for _ in group] for name, group in layers.items()}
        found = {
            name: Signs(
                gradient=math.hypot(*gradients[name]),
                weight=signs.root_mean_square(next(numbers), len(self._samples[name])),
                slope=signs.root_mean_square(gradients[name][0], group[0].tensor.numel()),
            )
            for name, group in layers.items()
        }
        for name, spread in zip(self._spreads, numbers):
            if name in found:
                found[name].spread = spread
        for (name, (activation, _)), share in zip(self._stuck.items(), numbers):
            if name in found:
                found[name].activation, found[name].stuck = activation, share
        in_order = {name: found[name] for name in self._spreads if name in found} | found
        self._waiting = Reading(step, in_order)
        self._vitals.readings.append(self._waiting)
        self._layer_of = {w.value.memory: name for name, group in layers.items() for w in group}
        self._behind, self._spreads, self._stuck = {}, {}, {}

    def _measure_update(self, layers: dict[str, list[Trained]], waited: int, nodes: Sequence[Node]) -> None:
        if (reading := self._waiting) is None:
            return
        after = {name: signs.sample_of(layers[name][0].tensor) for name in self._samples if name in layers}
        changes = {
            name: sample - self._samples[name]
            for name, sample in after.items()
            if sample.shape == self._samples[name].shape
        }
        for name, length in zip(changes, signs.as_numbers([*map(signs.norm, changes.values())])):
            reading.layers[name].update = signs.root_mean_square(length, len(changes[name]))
        sloped = [name for name in changes if name in self._slopes and reading.layers[name].update]
        cosines = [signs.cosine(changes[name], self._slopes[name]) for name in sloped]
        for name, cosine in zip(sloped, signs.as_numbers(cosines)):
            reading.layers[name].uphill = cosine if math.isfinite(cosine) else None
        reading.waited = waited
        if reading.moved or waited >= _PATIENCE:
            self._waiting, self._samples, self._slopes = None, {}, {}
        if reading.moved and self._optimizer is None:
            optimizer = self._optimizer_among(nodes)
            self._optimizer = (lambda: None) if optimizer is None else weakref.ref(optimizer)

    def _optimizer_among(self, nodes: Sequence[Node]) -> torch.optim.Optimizer | None:
        """The first one to update these weights after an earlier step. A GAN's loop has two."""
        found = None
        for node in reversed(nodes[-_SEARCHED:]):
            if found is not None and node.kind is Kind.BACKWARD and node.site is self.site:
                break
            if (optimizer := optimizer_of(node)) and any(-memory in self.memories for memory in node.writes):
                found = optimizer
        return found


def optimizer_of(node: Node) -> torch.optim.Optimizer | None:
    """The optimizer, if this node is its step."""
    updates = node.kind is Kind.UPDATE and not node.resets and not node.error and node.args
    return node.args[0] if updates and isinstance(node.args[0], torch.optim.Optimizer) else None

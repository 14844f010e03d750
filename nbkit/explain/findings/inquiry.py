"""All that the checks of one report have to go on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch

from nbkit.explain.findings.probe import Clock, Probe, Unchecked
from nbkit.explain.findings.training import Training
from nbkit.explain.history import History
from nbkit.explain.optimizers import is_step
from nbkit.graph.node import Value
from nbkit.graph.program import Program
from nbkit.observe.monitor import Monitor
from nbkit.observe.trace import Trace


class Inquiry(History):
    """A history, with the vital signs of its trainings and the time for some trials."""

    def __init__(self, program: Program, trace: Trace, monitors: Sequence[Monitor] = ()) -> None:
        super().__init__(program, trace)
        self._monitors = [
            m for m in monitors if m.vitals.steps and not (m.site.run.replaced and not m.program())
        ]
        self._trained = [m for m in monitors if any(reading.moved for reading in m.vitals.readings)]
        self._clock = Clock()
        self._trials: dict[Training, Trace] = {}
        # What is worth knowing, but is no likely mistake.
        self.remarks: list[str] = []

    @cached_property
    def trainings(self) -> list[Training]:
        """The latest training. There are several if one loop takes turns between losses, as a GAN's does."""
        # One backward pass after a training, to look at a gradient, is no new training.
        loops = [monitor for monitor in self._monitors if monitor.vitals.steps > 1] or self._monitors
        trained = [monitor for monitor in loops if monitor in self._trained]
        if not loops:
            return []
        latest = loops[-1]
        if trained and latest not in trained and not latest.memories.isdisjoint(trained[-1].memories):
            # Nor is an attack on the trained model, or a saliency map.
            latest = latest if latest.memories <= trained[-1].memories else trained[-1]
        together = [m for m in loops if m is latest or (m.active > latest.began and m.began < latest.active)]
        return [self._training(monitor) for monitor in together]

    def _training(self, monitor: Monitor) -> Training:
        replayed = monitor.program()
        earlier = (other for other in self._trained if other.active < monitor.began)
        continues = any(not other.memories.isdisjoint(monitor.memories) for other in earlier)
        history = self if replayed is None else History(replayed, self.trace)
        return Training(history, monitor.site, monitor.vitals, continues)

    @property
    def no_training(self) -> str:
        """Why there are no vital signs."""
        if any(node.opaque and is_step(node) for node in self.program.nodes):
            return "an optimizer that calls its closure several times, as LBFGS does, is not measured"
        return "no training loop has run"

    def probe(self, *roots: Value, history: History | None = None) -> Probe:
        return Probe(history or self, roots, self._clock)

    def trial_of(self, training: Training) -> Trace:
        """The values and gradients of a training's last pass, with the weights as they are now."""
        if training not in self._trials:
            self._trials[training] = self.probe(training.loss, history=training.history).gradients(
                training.loss
            )
        return self._trials[training]

    def contents(self, *values: Value) -> list[torch.Tensor]:
        """What some values held: as they were kept, or else from a trial."""
        kept = [self.trace.tensor(value) for value in values]
        if missing := [value for value, tensor in zip(values, kept) if tensor is None]:
            trace = self.probe(*missing).values(missing)
            kept = [trace.tensor(value) if tensor is None else tensor for value, tensor in zip(values, kept)]
        tensors = [tensor.detach() for tensor in kept if tensor is not None]
        if len(tensors) < len(values):
            raise Unchecked("the model's results are too large to keep")
        return tensors

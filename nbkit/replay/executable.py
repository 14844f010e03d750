"""The one way to run a program: these values fed, those fetched, and any observers watching."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.graph.prune import skip_producers
from nbkit.graph.structure import replace
from nbkit.observe.observer import Observer
from nbkit.observe.trace import Failure, Recorded, Stopped
from nbkit.replay import codegen, feeds, guards
from nbkit.replay.conditions import Conditions
from nbkit.replay.observing import Observing, Wanted, wanted_by
from nbkit.replay.resizing import way_to_free
from nbkit.replay.runnable import check_runnable
from nbkit.replay.streams import SameDraws
from nbkit.replay.trial import has_effects, run_and_undo

Results = tuple[Any, ...]
_CACHED = 16


class Executable:
    """Made once, then run many times. It keeps the generated code for each way of being observed."""

    # Whether a `Sentinel` looks for NaNs in the last result too, and not only in the gradients.
    checks_result = True

    def __init__(self, program: Program, fed: Sequence[Value], fetched: Sequence[Value]) -> None:
        self.program, self.fed, self.fetched = program, tuple(fed), tuple(fetched)
        if program.incomplete:
            raise Refusal(f"This graph cannot run: {program.incomplete}.")
        given = set(fed)
        middle = any(program.producer[value].kind is not Kind.INPUT for value in fed)
        nodes = skip_producers(program, given, fetched) if middle else program.nodes
        used = {value for node in nodes if not node.error for value in node.inputs}.union(fetched)
        self.nodes = [
            node
            for node in nodes
            if not node.error and not (node.func is None and node.result and node.result not in used)
        ]
        check_runnable(program, self.nodes, given)
        self.strict = frozenset(
            v for v in fed if program.producer[v].op == "placeholder" or program.is_state(v)
        )
        self.checks_fit = bool(self.strict) or any(value.has_free_size for value in fed)
        self.differentiates = any(node.kind is Kind.BACKWARD or node.opaque for node in self.nodes)
        self.effects = has_effects(self.nodes) or any(v.memory in n.writes for n in self.nodes for v in fed)
        self.conditions = Conditions([n for n in self.nodes if n not in program.silent], program)
        self._codes: dict[Hashable, tuple[codegen.Code, Wanted]] = {}

    def run(self, tensors: Sequence[torch.Tensor], *observers: Observer) -> Results:
        """Run for real, with a tensor for each fed value. Raises `Stopped` if a node fails."""
        return self._execute(self._prepare(tensors), observers, trial=False)

    def trial(
        self, tensors: Sequence[torch.Tensor], *observers: Observer, same_draws: bool = True
    ) -> Results:
        """Run, and undo every effect. Without `same_draws`, the streams are drawn from as they are now."""
        tensors = self._prepare(tensors)

        def run() -> Results:
            results = self._execute(
                tensors, (SameDraws(), *observers) if same_draws else observers, trial=True
            )
            # A result may be state, or share its memory, and that is about to be restored.
            return replace(results, torch.Tensor, torch.clone) if self.effects else results

        return run_and_undo(self.nodes, dict(zip(self.fed, tensors)), run)

    def nodes_to_run(self, trial: bool) -> Sequence[Node]:
        """A subclass may carry the program out by other nodes."""
        return self.nodes if trial else guards.checked_early(self.program, self.nodes)

    def _prepare(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Check everything that can be checked before the first node runs."""
        if self.checks_fit:
            feeds.check_fit(dict(zip(self.fed, tensors)), self.strict)
        self.conditions.check()
        if not self.differentiates:
            return tensors
        return [
            tensor.detach().requires_grad_() if _needs_grad(value, tensor) else tensor
            for value, tensor in zip(self.fed, tensors)
        ]

    def _code(self, observers: Sequence[Observer], trial: bool) -> tuple[codegen.Code, Wanted]:
        key: Hashable = (trial, *[observer.selection for observer in observers])
        if key in self._codes:
            return self._codes[key]
        nodes = self.nodes_to_run(trial)
        wanted = wanted_by(observers, nodes)
        if any(observer.selection is None for observer in observers):
            key = (trial, frozenset(wanted.items()))
        if key not in self._codes:
            if len(self._codes) >= _CACHED:
                self._codes.clear()
            self._codes[key] = codegen.generate(nodes, self.fed, self.fetched, wanted), wanted
        return self._codes[key]

    def _execute(
        self, tensors: Sequence[torch.Tensor], observers: Sequence[Observer], trial: bool
    ) -> Results:
        observers = (*observers, *self.conditions.observers)
        code, wanted = self._code(observers, trial)
        call = Observing(observers, wanted) if wanted else None
        try:
            if self.differentiates and not torch.is_grad_enabled():
                with torch.inference_mode(False), torch.enable_grad():
                    return code.function(call, *tensors)
            return code.function(call, *tensors)
        except (Refusal, Stopped):
            raise
        except Exception as error:
            if (located := code.locate(error)) is None:
                raise
            node, operands = located
            if isinstance(error, guards.Differs):
                advice = way_to_free(self.nodes, node, dict(zip(self.fed, tensors)))
                raise guards.refusal(
                    self.program, self.nodes_to_run(trial), node, error.args[0], trial, advice
                ) from None
            if node.kind is Kind.INPUT:
                raise Refusal(f"`{node.name}`, used at {node.site.quote()}, is no longer there.") from None
            fed = dict(zip(self.fed, tensors))
            failure = Failure(self.program, Recorded(), node, error, "graph replay", operands, fed)
            raise Stopped(failure) from error
        finally:
            for observer in observers:
                observer.close()


def _needs_grad(value: Value, tensor: torch.Tensor) -> bool:
    return (
        value.requires_grad
        and not tensor.requires_grad
        and (tensor.is_floating_point() or tensor.is_complex())
    )

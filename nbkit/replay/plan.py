"""One way to run a program: these values fed, those fetched. Made once, then called many times."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbkit.explain.incidents import Incident, replays
from nbkit.explain.report import NodeError
from nbkit.graph.depend import descendants
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.program import Program
from nbkit.graph.prune import skip_producers
from nbkit.graph.structure import replace
from nbkit.replay import codegen, feeds, guards, streams
from nbkit.replay.conditions import Conditions
from nbkit.replay.trial import has_effects, undone

# call(node, operands, func, *args, **kwargs) runs an intercepted node.
Interceptor = Callable[..., Any]


class Plan:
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
        self._check_runnable(given)
        self.strict = frozenset(
            v for v in fed if program.producer[v].op == "placeholder" or program.is_state(v)
        )
        self.checks_fit = bool(self.strict) or any(value.examples for value in fed)
        self.differentiates = any(node.kind is Kind.BACKWARD or node.opaque for node in self.nodes)
        self.effects = has_effects(self.nodes) or any(v.memory in n.writes for n in self.nodes for v in fed)
        self.conditions = Conditions([n for n in self.nodes if n not in program.silent], program.flags)
        self._codes: dict[Any, codegen.Code] = {}

    def code(self, intercept: Callable[[Node], bool]) -> codegen.Code:
        if intercept not in self._codes:
            self._codes[intercept] = codegen.generate(self.nodes, self.fed, self.fetched, intercept)
        return self._codes[intercept]

    def with_nodes(self, nodes: list[Node]) -> Plan:
        """This plan, carried out by other nodes."""
        plan = copy.copy(self)
        plan.nodes, plan._codes = nodes, {}
        return plan

    def prepare(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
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

    def execute(
        self, code: codegen.Code, tensors: Sequence[torch.Tensor], call: Interceptor | None, trial: bool
    ) -> tuple[Any, ...]:
        """Run generated code, and put an error into words."""
        try:
            if self.differentiates and not torch.is_grad_enabled():
                with torch.inference_mode(False), torch.enable_grad():
                    return code.function(call, *tensors)
            return code.function(call, *tensors)
        except (Refusal, NodeError):
            raise
        except Exception as error:
            if (located := code.locate(error)) is None:
                raise
            node, operands = located
            if isinstance(error, guards.Differs):
                raise guards.refusal(self.program, self.nodes, node, error.args[0], trial) from None
            if node.kind is Kind.INPUT:
                raise Refusal(f"`{node.name}`, used at {node.site.quote()}, is no longer there.") from None
            from nbkit.explain.failure import Failure, explain_failure

            fed = dict(zip(self.fed, tensors))
            report = explain_failure(Failure(self.program, node, error, "graph replay", operands, fed))
            replays.last = Incident(self.program, report)
            raise NodeError(report) from error

    def trial(
        self,
        tensors: Sequence[torch.Tensor],
        intercept: Callable[[Node], bool] | None = None,
        call: Interceptor | None = None,
    ) -> tuple[Any, ...]:
        """Run with the recorded draws, and undo every effect."""
        tensors = self.prepare(tensors)
        code = self.code(intercept or draws)
        with undone(self.nodes, dict(zip(self.fed, tensors))):
            results = self.execute(code, tensors, call or repeating, trial=True)
            # A result may be state, or share its memory, and that is about to be restored.
            return replace(results, torch.Tensor, torch.clone) if self.effects else results

    def _check_runnable(self, given: set[Value]) -> None:
        unfed = [n for n in self.nodes if n.op == "placeholder" and n.result not in given]
        if unfed:
            names = ", ".join(dict.fromkeys(f"`{node.name}`" for node in unfed))
            raise Refusal(
                f"This graph needs a value for {names}. Feed it, as in `run({{{unfed[0].name!r}: ...}})`.\n"
                f"Declared at {unfed[0].site.quote()}"
            )
        for node in self.nodes:
            if node.result is not None and given.issuperset(node.outputs):
                continue
            if node.kind is Kind.LOST:
                raise Refusal(f"The replay cannot follow {node.site.quote()}\nThe reason: {node.reason}.")
            if node.live is not None and node.live.get() is None:
                raise Refusal(
                    f"The input {f'`{node.name}` ' if node.name else ''}of {node.site.quote()}\nno longer exists, "
                    "and the recording let go of it to stay within `nbkit.workspace().budget`. "
                    "Feed it, or prune the graph to a later result."
                )
            if node.opaque and (hidden := given.intersection(node.touches)):
                raise Refusal(
                    f"`{hidden.pop().name}` cannot be fed: the function called at {node.site.quote()}\n"
                    "reaches it on its own. Pass it to that function as an argument."
                )
        self._check_not_behind_state(given)
        self._check_not_behind_input(given)

    def _check_not_behind_input(self, given: set[Value]) -> None:
        """A batch is an input of its own, and would not follow a feed of the data that it came from."""
        handed_out = [n for n in self.nodes if n.live and n.live.behind and n.result not in given]
        if not (handed_out and given):
            return
        behind = {value: value for value in given} | descendants(self.program.nodes, given)
        for node in handed_out:
            assert node.live is not None
            if source := next((behind[value] for value in node.live.behind if value in behind), None):
                raise Refusal(
                    f"The input of {node.site.quote()}\nmay have been made from `{source.name}` by a loader, "
                    "a copy, a file or another replay, which this replay cannot follow. "
                    f"Feed {f'`{node.name}`' if node.name else 'it'} too."
                )

    def _check_not_behind_state(self, given: set[Value]) -> None:
        """A trained leaf that was copied from a fed value is state, and would not follow it."""
        startup = self.program.startup
        if startup is None or given.isdisjoint(startup.producer):
            return
        fed = [value for value in given if not self.program.is_state(value)]
        for value, source in descendants(startup.nodes, fed).items():
            if value.live and value.live.role == "leaf" and value in self.program.producer:
                raise Refusal(
                    f"`{value.name}` was made from `{source.name}` at {startup.producer[value].site.quote()}\n"
                    f"It is trained, so it is state, and would not follow a fed `{source.name}`. "
                    "Record again with this input."
                )


def _needs_grad(value: Value, tensor: torch.Tensor) -> bool:
    return (
        value.requires_grad
        and not tensor.requires_grad
        and (tensor.is_floating_point() or tensor.is_complex())
    )


def draws(node: Node) -> bool:
    return node.random and node.kind is not Kind.SETTING


def repeating(node: Node, operands: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The interceptor that repeats a node's recorded draws."""
    if draws(node):
        streams.repeat(node)
    return func(*args, **kwargs)

"""Calls that are recorded whole, because their insides cannot be replayed one op at a time.

Custom autograd Functions, function transforms and optimizer closures are one node each, and a
replay calls them again. A spy watches the recorded call for what it does.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Op
from nbkit.graph.structure import leaves, replace
from nbkit.record.builder import Operands, Standin
from nbkit.record.closures import capture
from nbkit.record.deferred.graph_mode import GraphMode
from nbkit.record.recorder import Recorder, active
from nbkit.record.sizes import propagate
from nbkit.record.sizes.examples import Meta
from nbkit.record.sizes.infer import Output, Question
from nbkit.record.sizes.symbols import with_numbers
from nbkit.record.spy import Spy, is_fake, note_reach, observe
from nbkit.source.stack import CodeSite


class Pullback(Standin):
    """The function that `torch.func.vjp` returns. Calling it is a node too."""

    def __init__(self, function: Callable[..., Any], value: Value, owner: object) -> None:
        self.function, self.value, self.owner = function, value, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None or recorder.recording is not self.owner:
            return self.function(*args, **kwargs)
        return record_call(recorder, "pullback", operator.call, (self, *args), kwargs, recorder.site())


def record_call(
    recorder: Recorder,
    name: str,
    func: Any,
    args: Any,
    kwargs: Any,
    site: CodeSite,
    like: Any = None,
    call: Callable[[], Any] | None = None,
) -> Any:
    """Record `func(*args, **kwargs)` as one node.

    In place of `func`, graph mode can run `like`, and immediate mode `call`.
    """
    __tracebackhide__ = True
    made: list[Node] = []

    def run(node: Node, operands: Operands) -> Any:
        __tracebackhide__ = True
        made.append(node)
        node.opaque = True
        return observe(recorder, node, operands, call or (lambda: func(*with_numbers(args), **kwargs)), site)

    def infer(node: Node, operands: Operands) -> list[Any]:
        assert isinstance(recorder, GraphMode)
        made.append(node)
        return _infer(recorder, node, operands, like or func, site)

    with compat.set_aside(recorder):
        captured, options = capture((args, kwargs), recorder.tracker.known)
        result = recorder.compute(Op(name), func, captured, options, site, run=run, infer=infer)
    if name != "vjp":
        return result
    value = Value((), None, None, False, site)
    value.tracked.examples = None if recorder.runs else (result[1],)
    made[0].result = (made[0].result[0], value, *made[0].result[2:])
    return (result[0], Pullback(result[1], value, recorder.recording), *result[2:])


def _infer(recorder: GraphMode, node: Node, operands: Operands, func: Any, site: CodeSite) -> list[Any]:
    node.opaque = True
    inference = recorder.recording.inference
    examples = recorder.examples(operands)
    # The user's function runs once, in the first world that all its operands have.
    worlds = max(map(len, examples.values()), default=1)
    world = next(w for w in range(worlds) if all(e[w % len(e)] is not None for e in examples.values()))
    fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if is_fake(tensor) or compat.is_transformed(tensor):
            return tensor
        if id(tensor) not in fakes:
            value = recorder.tracker.known(tensor)
            known = (
                value.tracked.examples[world % len(value.tracked.examples)]
                if value and value.tracked.examples
                else None
            )
            with compat.without_transforms():
                fakes[id(tensor)] = (tensor, (known or Meta.of(tensor)).build())
        return fakes[id(tensor)][1]

    spy = Spy(fake)

    def spied(*args: Any, **kwargs: Any) -> Any:
        with spy:
            return func(*args, **kwargs)

    chosen = {value: (found[world % len(found)],) for value, found in examples.items()}
    question = Question("call", spied, node.args, node.kwargs, chosen, node.ambient)
    (answer,) = inference.answers(question, first_is_real=True, cached=False)[:1]
    node.random = spy.random
    note_reach(recorder, node, operands, spy, site)
    changed = [
        list(operands)[o.alias].memory for o in leaves(answer, Output) if o.same and o.alias is not None
    ]
    node.writes = (*node.writes, *changed) if node.op.endswith("apply") else node.writes

    def in_world(other: int) -> Any:
        def guessed(output: Output) -> Output:
            meta = propagate.guess(output.meta, world, list(examples.values()))[other]
            return Output(meta or output.meta, output.alias, output.same)

        return replace(answer, Output, guessed)

    return [in_world(other) for other in range(worlds)] if worlds > 1 else [answer]

"""Calls that are recorded whole, because their insides cannot be replayed one op at a time.

Custom autograd Functions, function transforms and optimizer closures are one node each, and a
replay calls them again. A spy watches the recorded call for tensors that it reaches on its own.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbkit import compat
from nbkit.graph.node import Node, Value
from nbkit.graph.ops import Op, describe
from nbkit.graph.structure import leaves, replace
from nbkit.record.builder import Operands, Standin
from nbkit.record.closures import capture
from nbkit.record.deferred.graph_mode import GraphMode
from nbkit.record.recorder import Recorder, active
from nbkit.record.sizes import propagate
from nbkit.record.sizes.examples import Meta
from nbkit.record.sizes.infer import Output, Question
from nbkit.record.sizes.symbols import Symbol, number_of, with_numbers
from nbkit.replay import streams
from nbkit.source.stack import Place


class Spy(TorchFunctionMode):
    """Notes the tensors that a call uses, writes and makes. `fake` swaps in tensors without data."""

    def __init__(self, fake: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        self.fake = fake
        self.used: dict[int, weakref.ref[torch.Tensor]] = {}
        self.made: dict[int, weakref.ref[torch.Tensor]] = {}
        self.written: set[int] = set()
        self.random = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = describe(func), kwargs or {}
        for tensor in leaves((args, kwargs), torch.Tensor):
            if id(tensor) not in self.made or self.made[id(tensor)]() is not tensor:
                self.used[id(tensor)] = weakref.ref(tensor)
        self.written.update(map(id, leaves(op.written(args, kwargs), torch.Tensor)))
        self.random = self.random or bool(op.draws and op.draws(args, kwargs))
        if leaves((args, kwargs), Symbol):
            args, kwargs = replace((args, kwargs), Symbol, number_of)
        if self.fake is not None:
            args, kwargs = replace((args, kwargs), torch.Tensor, self.fake)
        result = func(*args, **kwargs)
        if op.name != "grad":
            for tensor in leaves(result, torch.Tensor):
                if id(tensor) not in self.used or self.used[id(tensor)]() is not tensor:
                    self.made[id(tensor)] = weakref.ref(tensor)
        return result

    @staticmethod
    def survivors(table: dict[int, weakref.ref[torch.Tensor]]) -> list[torch.Tensor]:
        alive = [tensor for ref in table.values() if (tensor := ref()) is not None]
        return [tensor for tensor in alive if not compat.is_transformed(tensor) and not _is_fake(tensor)]


class Pullback(Standin):
    """The function that `torch.func.vjp` returns. Calling it is a node too."""

    def __init__(self, function: Callable[..., Any], value: Value, owner: object) -> None:
        self.function, self.value, self.owner = function, value, owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder = active()
        if recorder is None or recorder.recording is not self.owner:
            return self.function(*args, **kwargs)
        return record_call(recorder, "pullback", operator.call, (self, *args), kwargs, recorder.place())


def record_call(
    recorder: Recorder, name: str, func: Any, args: Any, kwargs: Any, place: Place, like: Any = None
) -> Any:
    """Record `func(*args, **kwargs)` as one node. In graph mode `like` can run in place of `func`."""
    __tracebackhide__ = True
    made: list[Node] = []

    def run(node: Node, operands: Operands) -> Any:
        __tracebackhide__ = True
        made.append(node)
        return _run(recorder, node, operands, lambda: func(*with_numbers(args), **kwargs), place)

    def infer(node: Node, operands: Operands) -> list[Any]:
        assert isinstance(recorder, GraphMode)
        made.append(node)
        return _infer(recorder, node, operands, like or func, place)

    with compat.set_aside(recorder):
        captured, options = capture((args, kwargs), recorder.tracker.known)
        result = recorder.compute(Op(name), func, captured, options, place, run=run, infer=infer)
    if name != "vjp":
        return result
    value = Value((), None, None, False, place)
    value.tracked.examples = None if recorder.runs else (result[1],)
    made[0].result = (made[0].result[0], value, *made[0].result[2:])
    return (result[0], Pullback(result[1], value, recorder.recording), *result[2:])


def _run(recorder: Recorder, node: Node, operands: Operands, call: Callable[[], Any], place: Place) -> Any:
    __tracebackhide__ = True
    node.opaque = True
    recorder.recording.watch.check()
    versions = {value: compat.version(real) for value, real in operands.items() if value.dtype is not None}
    before = streams.save(streams.sources(node))
    with Spy() as spy:
        result = call()
    if streams.moved(before):
        node.random, node.draws = True, before
    spy.written.update(
        id(operands[v]) for v, version in versions.items() if compat.version(operands[v]) != version
    )
    note_reach(recorder, node, operands, spy, place)
    returned = set(map(id, leaves(result, torch.Tensor)))
    for tensor in spy.survivors(spy.made):
        if id(tensor) not in returned:
            recorder.tracker.escaped[id(tensor)] = (weakref.ref(tensor), place)
    return result


def _infer(recorder: GraphMode, node: Node, operands: Operands, func: Any, place: Place) -> list[Any]:
    node.opaque = True
    inference = recorder.recording.inference
    examples = recorder.examples(operands)
    # The user's function runs once, in the first world that all its operands have.
    worlds = max(map(len, examples.values()), default=1)
    world = next(w for w in range(worlds) if all(e[w % len(e)] is not None for e in examples.values()))
    fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        if _is_fake(tensor) or compat.is_transformed(tensor):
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
    note_reach(recorder, node, operands, spy, place)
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


def note_reach(recorder: Recorder, node: Node, operands: Operands, spy: Spy, place: Place) -> None:
    given = {id(real): value for value, real in operands.items()}
    reached = {id(t): recorder.value_of(t, place) for t in spy.survivors(spy.used) if id(t) not in given}
    node.touches = tuple(value for value in reached.values() if value.memory > 0)
    node.__dict__.pop("inputs", None)
    node.writes = tuple(value.memory for key, value in (given | reached).items() if key in spy.written)
    for value in node.touches:
        if value.live is None or value.live.role == "placeholder":
            recorder.lose(
                place,
                f"the function called there reaches {f'`{value.name}`' if value.name else 'a tensor'}, made at "
                f"{value.site.source}, on its own. Pass it to that function as an argument",
            )


def _is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, compat.FakeTensor) and not hasattr(tensor, "has_no_value")

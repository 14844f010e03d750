"""`optimizer.step(closure)`. A closure that is called once, and first, is recorded op by op.

Any other is part of the optimizer's own work, as in LBFGS: the step is one node, which calls it again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.node import Built, Kind, Node
from nbkit.graph.ops import Op
from nbkit.graph.structure import leaves
from nbkit.record.calls import record_call
from nbkit.record.closures import capture
from nbkit.record.immediate import Immediate
from nbkit.record.recorder import Recorder
from nbkit.record.spy import Spy, note_reach
from nbkit.source.stack import CodeSite

Closure = Callable[[], object]


def step_with_closure(
    recorder: Recorder,
    site: CodeSite,
    optimizer: Optimizer,
    step: Callable[[Closure], object],
    closure: Closure,
) -> tuple[Node, object]:
    __tracebackhide__ = True
    method = type(optimizer).step
    parameter = inspect.signature(method).parameters.get("closure")
    optional = parameter is not None and parameter.default is None
    if optional and method.__module__.startswith("torch.optim."):
        return _torchs_own(recorder, site, optimizer, step, closure)
    own = _own_tensors(recorder, optimizer)
    if optional and isinstance(recorder, Immediate):
        node, result = _watched(recorder, site, optimizer, step, closure)
    else:
        call = (optimizer, "step", closure)
        result = record_call(recorder, "step", primitives.call_method, call, {}, site, like=_call_closure)
        node = next(node for node in reversed(recorder.recording.nodes) if node.site is site and node.opaque)
    node.kind = Kind.UPDATE
    if node.opaque:
        own |= _own_tensors(recorder, optimizer)
        node.touches = tuple(value for value in node.touches if id(value.tracked.ref()) not in own)
        recorder.recording.handed.note(node, site, recorder.tracker.known)
    return node, result


def _own_tensors(recorder: Recorder, optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """Its history and the gradients. The step reaches these on its own, and they are no inputs."""
    with compat.set_aside(recorder):
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if recorder.runs]
    return {id(tensor): tensor for tensor in leaves([*optimizer.state.values(), gradients], torch.Tensor)}


def _torchs_own(
    recorder: Recorder,
    site: CodeSite,
    optimizer: Optimizer,
    step: Callable[[Closure], object],
    closure: Closure,
) -> tuple[Node, object]:
    """These call the closure before all else and only return its loss, so a replay needs none."""
    __tracebackhide__ = True
    with compat.set_aside(recorder):
        if recorder.runs:
            result = step(lambda: _recorded(recorder, closure))
        else:
            with torch.enable_grad():
                result = _recorded(recorder, closure)
        return recorder.effect(
            Kind.UPDATE, "step", primitives.call_method, (optimizer, "step"), {}, site
        ), result


def _watched(
    recorder: Immediate,
    site: CodeSite,
    optimizer: Optimizer,
    step: Callable[[Closure], object],
    closure: Closure,
) -> tuple[Node, object]:
    """Only running it shows how another optimizer uses its closure."""
    __tracebackhide__ = True
    spy, losses = Spy(), []
    calls = 0

    def watched() -> object:
        __tracebackhide__ = True
        nonlocal calls
        calls += 1
        if calls > 1 or spy.written:
            return closure()
        with compat.set_aside(spy):
            losses.append(_recorded(recorder, closure))
        return losses[0]

    with compat.set_aside(recorder):
        with spy:
            result = step(watched)
        again = capture(closure, recorder.tracker.known) if calls > len(losses) else None
        call = (optimizer, "step", Built(_answering, (losses, again)))
        node, operands = recorder.begin(Op("step"), primitives.call_method, call, {}, site)
        if again is None:
            recorder.append(node)
            return node, result
        node.opaque, node.random = True, spy.random
        note_reach(recorder, node, operands, spy, site)
        return node, recorder.record(node, operands, result, site)


def _answering(losses: list[object], closure: Closure | None) -> Closure:
    """A closure whose first call has been made already, by the nodes before the step."""
    return lambda: losses.pop() if losses or closure is None else closure()


def _recorded(recorder: Recorder, closure: Closure) -> object:
    """Call the closure in the recorder's sight."""
    __tracebackhide__ = True
    compat.push_mode(recorder)
    try:
        return closure()
    finally:
        compat.remove_mode(recorder)
        # The weights that would explain a NaN are about to change.
        recorder.recording.watch.check()


def _call_closure(optimizer: Optimizer, name: str, closure: Closure) -> object:
    with torch.enable_grad():
        return closure()

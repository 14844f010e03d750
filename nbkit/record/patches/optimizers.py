"""Patches for optimizers and schedulers. They keep Python state, so each call is one node."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.overrides import TorchFunctionMode

from nbkit import compat
from nbkit.graph import primitives
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Op
from nbkit.graph.wrappers import unwrapped
from nbkit.record.builder import PLAIN
from nbkit.record.deferred import tensors as deferred
from nbkit.record.patches.closure_steps import step_with_closure
from nbkit.record.patches.patching import Patches, routed
from nbkit.record.recorder import Recorder, active
from nbkit.record.recording import LastStep
from nbkit.record.sizes.symbols import with_numbers
from nbkit.record.tracker import Tracker
from nbkit.replay.restart import restart_optimizer, restart_scheduler
from nbkit.source.constructors import made_at
from nbkit.source.stack import CodeSite

_NO_SIZES = PLAIN | {torch.Tensor}


def install(patches: Patches) -> None:
    patches.set(Optimizer, "__getattribute__", _looking_up({"step": _step, "zero_grad": _zero_grad}))
    patches.set(LRScheduler, "__getattribute__", _looking_up({"step": _schedule}))
    patches.wrap(torch.nn.Module, "zero_grad", _zero_module_grad)
    patches.set(Optimizer, "add_param_group", _adding(Optimizer.add_param_group))
    patches.wrap(compat.LoaderIterator, "__next__", _next_batch)


def _looking_up(handlers: dict[str, Callable[..., Any]]) -> Any:
    """Every subclass has its own `step`, and a scheduler puts another on the instance: catch the lookup."""

    def getattribute(self: Any, name: str) -> Any:
        found = object.__getattribute__(self, name)
        if name not in handlers or (recorder := active()) is None or recorder.site().hidden:
            return found
        if isinstance(self, Optimizer) and unwrapped(self) is not self:
            return found
        return routed(found, partial(handlers[name], self))

    return getattribute


class _Loading(TorchFunctionMode):
    """Stands in for the recorder while a loader makes a batch, whose many small ops are not recorded."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if args and id(args[0]) in self._tracker.table:
            self._tracker.expose(args[:1])
        if kwargs or not _NO_SIZES.issuperset(map(type, args)):
            args, kwargs = with_numbers((args, kwargs))
        return func(*args, **kwargs) if kwargs else func(*args)


def _next_batch(recorder: Recorder, site: CodeSite, original: Any, iterator: object) -> object:
    __tracebackhide__ = True
    with compat.set_aside(recorder), _Loading(recorder.tracker):
        batch = original(iterator)
    recorder.recording.handed.loaded(compat.dataset_of(iterator), batch)
    return batch


def _adding(original: Any) -> Any:
    def add_param_group(optimizer: Optimizer, group: Any) -> None:
        original(optimizer, group)
        if (recorder := active()) is not None:
            made_at.setdefault(optimizer, recorder.site())
            known = [recorder.tracker.known(p) for p in optimizer.param_groups[-1]["params"]]
            _on_restart([value for value in known if value], optimizer, restart_optimizer)

    return add_param_group


def _parameters(recorder: Recorder, site: CodeSite, optimizer: Optimizer) -> tuple[Value, ...]:
    return tuple([recorder.value_of(p, site) for group in optimizer.param_groups for p in group["params"]])


def _step(
    optimizer: Optimizer, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    closure = kwargs.get("closure", args[0] if args else None)
    with compat.set_aside(recorder):
        values = _parameters(recorder, site, optimizer)
        _note_options(recorder, site, optimizer, values)
        if recorder.runs:
            deferred.make_real([group["params"] for group in optimizer.param_groups])
            recorder.recording.watch.check()
    if callable(closure):
        node, result = step_with_closure(recorder, site, optimizer, original, closure)
    else:
        node, result = _call(recorder, site, optimizer, "step", original, args, kwargs)
    # It reads the gradients. It also writes them if it calls its closure in a replay, or unscales them.
    gradients = (
        tuple(-value.memory for value in values) if node.opaque or compat.scaling_of(optimizer) else ()
    )
    _touch(recorder, node, values, (*(value.memory for value in values), *gradients))
    recorder.filled(node)
    return result


def _zero_grad(
    optimizer: Optimizer, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any
) -> None:
    with compat.set_aside(recorder):
        values = _parameters(recorder, site, optimizer)
    _clear(recorder, _call(recorder, site, optimizer, "zero_grad", original, args, kwargs)[0], values)


def _zero_module_grad(
    recorder: Recorder, site: CodeSite, original: Any, module: torch.nn.Module, *args: Any, **kwargs: Any
) -> None:
    with compat.set_aside(recorder):
        values = tuple(
            recorder.value_of(p, site) for p in module.parameters() if not torch.nn.parameter.is_lazy(p)
        )
    _clear(
        recorder,
        _call(recorder, site, module, "zero_grad", partial(original, module), args, kwargs)[0],
        values,
    )


def _clear(recorder: Recorder, node: Node, values: tuple[Value, ...]) -> None:
    _touch(recorder, node, values, tuple([-value.memory for value in values]))
    node.resets = True
    recorder.cleared(node, to_none=all((*node.args[2:], *node.kwargs.values())))


def _schedule(
    scheduler: Any, recorder: Recorder, site: CodeSite, original: Any, *args: Any, **kwargs: Any
) -> None:
    optimizer = unwrapped(scheduler.optimizer)
    with compat.set_aside(recorder):
        values = _parameters(recorder, site, optimizer)
        if any(value.live and id(scheduler) not in value.live.restarts for value in values):
            start = copy.deepcopy((scheduler.state_dict(), _options(optimizer)))
            _on_restart(values, scheduler, partial(restart_scheduler, *start))
    node, _ = _call(recorder, site, scheduler, "step", original, args, kwargs)
    node.op = "scheduler.step"
    if optimizer in (seen := recorder.optimizers):
        seen[optimizer].options = _options(optimizer)


def _call(
    recorder: Recorder, site: CodeSite, target: Any, name: str, run: Any, args: Any, kwargs: Any
) -> tuple[Node, Any]:
    __tracebackhide__ = True
    with compat.set_aside(recorder):
        scaling = compat.scaling_of(target) if name == "step" else {}
        func = primitives.call_scaled if scaling else primitives.call_method
        node, operands = recorder.begin(Op(name), func, (target, name, *args), kwargs | scaling, site)
        node.kind = Kind.UPDATE
        try:
            result = run(*args, **kwargs) if recorder.runs else None
        except Exception as error:
            recorder.fail(node, error, operands)
            raise
        recorder.append(node)
    return node, result


def _touch(recorder: Recorder, node: Node, values: tuple[Value, ...], writes: tuple[int, ...]) -> None:
    node.touches = tuple(dict.fromkeys((*values, *node.touches))) if node.touches else values
    node.writes = (*node.writes, *writes)
    node.__dict__.pop("inputs", None)
    recorder.wrote(node.writes)


def _options(optimizer: Optimizer) -> list[dict[str, Any]]:
    plain = (int, float, tuple)
    return [
        {key: item for key, item in group.items() if isinstance(item, plain)}
        for group in optimizer.param_groups
    ]


def _note_options(
    recorder: Recorder, site: CodeSite, optimizer: Optimizer, values: tuple[Value, ...]
) -> None:
    """Code that sets `group["lr"]` by hand is seen only by what it changed. Those numbers are frozen."""
    options, seen = _options(optimizer), recorder.optimizers
    last = seen.get(optimizer)
    if last is not None and last.run is site.run and last.options == options:
        return
    node = Node("set_options", primitives.set_options, (optimizer, options), {}, None, site)
    node.kind = Kind.SETTING
    recorder.append(node)
    if last is None or last.run is not site.run:
        node.optional = True
        seen[optimizer] = LastStep(site.run, options, node)
        _on_restart(values, optimizer, restart_optimizer)
    else:
        last.options, last.first.optional = options, False


def _on_restart(values: Any, target: Any, restart: Callable[[Any], None]) -> None:
    ref = weakref.ref(target)

    def call() -> None:
        if (alive := ref()) is not None:
            restart(alive)

    for value in values:
        if value.live is not None:
            value.live.restarts[id(target)] = call

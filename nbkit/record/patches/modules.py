"""Patches for `nn.Module`: which module is running, and the state that it keeps outside tensors."""

from __future__ import annotations

import dataclasses
from functools import partial
from itertools import takewhile
from sys import _getframe
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from nbkit import compat
from nbkit.compat import mode_at, mode_count
from nbkit.graph import primitives
from nbkit.graph.errors import Refusal
from nbkit.graph.live import Tracked
from nbkit.graph.node import Kind, Node, Value
from nbkit.graph.ops import Op
from nbkit.graph.origin import ModuleInfo, Scope
from nbkit.graph.structure import leaves
from nbkit.record import naming
from nbkit.record.deferred.graph_mode import GraphMode
from nbkit.record.patches.patching import Patches, routed
from nbkit.record.recorder import Recorder, active
from nbkit.record.shortcut import Shortcut
from nbkit.record.spy import Spy
from nbkit.record.tracker import new_value
from nbkit.source.constructors import made_at
from nbkit.source.stack import CodeSite
from nbkit.source.variables import gives_up_argument


def install(patches: Patches) -> None:
    patches.set(Module, "__call__", _calling(Module.__call__, patches))
    patches.set(Module, "__setattr__", _assigning(Module.__setattr__))
    patches.set(Module, "training", property(_read_training, _write_training))
    patches.wrap(Module, "__init__", _construct)
    patches.wrap(Module, "register_buffer", _register_buffer)
    patches.wrap(Module, "train", _train)
    patches.wrap(Module, compat.MODULE_CONVERSION, _convert)


def _construct(
    recorder: Recorder, site: CodeSite, original: Any, module: Module, /, *a: Any, **k: Any
) -> None:
    """A layer with no weights makes no node, but a report may have to point at its constructor."""
    original(module, *a, **k)
    if type(module).__module__.startswith("torch.nn"):
        made_at[module] = site


def _calling(original: Any, patches: Patches) -> Any:
    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # This is `active()`, without the call if ours is the innermost mode.
        recorder = mode_at(count - 1) if (count := mode_count()) else None
        if type(recorder) is not Shortcut:
            recorder = active()
        # Closed, it can still be called from under another library's patch, which a newer one then covers.
        if recorder is None or patches.closed:
            return original(module, *args, **kwargs)
        stack, tracker = recorder.recording.stack, recorder.tracker
        info = tracker.modules.get(module) or _meet(recorder, module)
        site = stack.site(_getframe(1), info)
        base, scope = stack.base, stack.scope
        if scope is None and recorder.rebound:
            _read_buffers_anew(recorder, (args, kwargs))
        if type(recorder) is GraphMode and isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
            _refuse_lazy(module, site)
        try:
            training, plain = module.__dict__["training"], is_torchs and compat.only_forwards(module)
        except KeyError:
            training, plain = module.training, False
        own = Scope(info, scope, site, training)
        # Two frames fewer to run, and to walk for each op.
        run = module.forward if plain else partial(original, module)
        try:
            stack.base, stack.scope, stack.module_call = site, own, code
            result = run(*args, **kwargs) if kwargs else run(*args)
        except Exception as error:
            _blame_layer(recorder, module, error, (args, kwargs), site)
            raise
        finally:
            stack.base, stack.scope = base, scope
        value = tracker.known(result)
        own.result = value.tracked if value is not None else _identities(recorder, result)
        if args and result is args[0] and value is not None:
            _note_passing(recorder, own, site)
        if site.target is not None:
            tracker.name_result(site.target, result, site.target_is_top)
        return result

    code, is_torchs = call.__code__, original is compat.PLAIN_CALL
    return call


def _identities(recorder: Recorder, result: object) -> tuple[tuple[Tracked, ...], ...] | None:
    """For each item of a tuple, a dict or a dataclass: its first tensor, or all if it is a plain tuple of them."""
    if dataclasses.is_dataclass(result) and not isinstance(result, dict):
        result = [getattr(result, field.name, None) for field in dataclasses.fields(result)]
    if not isinstance(result, (tuple, list, dict)):
        return None
    found = []
    for item in result.values() if isinstance(result, dict) else result:
        tensors = leaves(item, torch.Tensor)
        is_flat = isinstance(item, tuple) and all(isinstance(part, torch.Tensor) for part in item)
        values = [recorder.tracker.known(tensor) for tensor in (tensors if is_flat else tensors[:1])]
        if None in values[:1]:
            # A later tensor must not be taken for the first.
            break
        found.append(tuple(value.tracked for value in takewhile(bool, values) if value))
    return tuple(found)


def _note_passing(recorder: Recorder, scope: Scope, site: CodeSite) -> None:
    """A call that returns its argument, as `nn.Identity` does, may have no node to be found by."""
    scope.passed_on, nodes = True, recorder.recording.nodes
    if scope.parent is not None:
        scope.parent.passing += (scope,)
        scope.taken_over = site.tail.caller is not None and gives_up_argument(site.tail.caller)
    elif not (nodes and nodes[-1].scope and nodes[-1].scope.outermost is scope):
        with compat.set_aside(recorder):
            node = recorder.effect(Kind.SETTING, "pass", primitives.nothing, (), {}, site)
        node.scope, node.quiet = scope, True


def _meet(recorder: Recorder, module: Module) -> ModuleInfo:
    tracker, scope = recorder.tracker, recorder.recording.stack.scope
    with compat.set_aside(recorder):
        if scope is None:
            tracker.meet_modules(naming.namespaces())
        if tracker.modules.get(module) is None:
            parent = scope.module.get() if scope else None
            spaces = naming.namespaces() if parent is None else [compat.children_of(parent), vars(parent)]
            name = naming.path_to(module, spaces) or type(module).__name__
            tracker.meet(module, f"{scope.module.path}.{name}" if scope else name, by_user=False)
    info = tracker.modules.get(module)
    assert info is not None
    return info


def _refuse_lazy(module: Any, site: CodeSite) -> None:
    if module.has_uninitialized_params():
        raise Refusal(
            f"`{type(module).__name__}` draws its weights at its first call, which graph mode cannot put off: "
            f"{site.quote()}\nCall it once with `%mode off` or `%immediate_on` first."
        )


def _blame_layer(
    recorder: Recorder, module: Module, error: Exception, arguments: Any, site: CodeSite
) -> None:
    """A library's layer rejected its input in Python, before any op failed: `LSTM` checks its state."""
    if isinstance(error, Refusal) or hasattr(error, "nbkit_report") or site.hidden:
        return
    entry = error.__traceback__
    while entry is not None:
        filename = entry.tb_frame.f_code.co_filename
        if not naming.is_library(filename) and not naming.is_ours(filename):
            return
        entry = entry.tb_next
    with compat.set_aside(recorder):
        node, operands = recorder.begin(Op(type(module).__name__), None, arguments[0], arguments[1], site)
        own = [tensor for _, _, tensor in naming.tensors_of(module)]
        node.touches = tuple(recorder.value_of(tensor, site) for tensor in own)
        recorder.fail(node, error, operands | dict(zip(node.touches, own)))


def _assigning(original: Any) -> Any:
    recorded, counted = routed(original, _assign), routed(original, _assign_number)

    def assign(module: Module, name: str, value: Any) -> None:
        if isinstance(value, compat.FakeTensor) and _in_fake_call():
            return
        if isinstance(value, (int, float, np.number)) and name != "training":
            return counted(module, name, value)
        replaces_tensor = value is None and isinstance(primitives.get_attribute(module, name), torch.Tensor)
        (recorded if replaces_tensor or isinstance(value, torch.Tensor) else original)(module, name, value)

    return assign


def _assign_number(
    recorder: Recorder, site: CodeSite, original: Any, module: Module, name: str, new: float
) -> None:
    old = vars(module).get(name, getattr(type(module), name, None))
    original(module, name, new)
    functions = {frame.function for frame in site.tail.code_frames}
    in_forward = recorder.recording.stack.scope is not None or "forward" in functions
    if in_forward and "__init__" not in functions and isinstance(old, int | float | np.number | None):
        recorder.reads.number(module, name, old, new, site)


def _in_fake_call() -> bool:
    return any(isinstance(mode, Spy) and mode.fake is not None for mode in compat.active_modes())


def _register_buffer(
    recorder: Recorder,
    site: CodeSite,
    original: Any,
    module: Module,
    name: str,
    tensor: Any,
    persistent: bool = True,
) -> None:
    def register(module: Module, name: str, tensor: Any) -> None:
        original(module, name, tensor, persistent)

    _assign(recorder, site, register, module, name, tensor, registers=True)


def _assign(
    recorder: Recorder,
    site: CodeSite,
    original: Any,
    module: Module,
    name: str,
    tensor: Any,
    registers: bool = False,
) -> None:
    tracker, old = recorder.tracker, primitives.get_attribute(module, name)
    before = tracker.known(old)
    constructing = recorder.recording.stack.scope is None and (
        (registers and old is None)
        or any(frame.function == "__init__" for frame in site.tail.code_frames[-3:])
    )
    with compat.set_aside(recorder):
        if (
            old is tensor
            or isinstance(tensor, torch.nn.Parameter)
            or isinstance(old, torch.nn.Parameter)
            or constructing
        ):
            original(module, name, tensor)
            if old is not tensor and before is not None and before.live is not None and before.live.created:
                before.live.slot = None
            value = tracker.known(tensor)
            if constructing and value is not None and (value.live is None or value.live.constant):
                value = tracker.promote(tensor, value)
            if value is not None and (info := tracker.modules.get(module)) is not None:
                tracker.seat(value, info, name)
            return
        if before is None and isinstance(old, torch.Tensor):
            before = recorder.value_of(old, site)
        _read_through_module(recorder, before, module, name)
        original(module, name, tensor)
        if isinstance(recorder, GraphMode):
            primitives.set_attribute(module, name, old)
            recorder.overlay(module, name, tensor)
        node = recorder.effect(
            Kind.SETTING, "set_attribute", primitives.set_attribute, (module, name, tensor), {}, site
        )
        # The old tensor has to be read before it is replaced.
        node.touches = (before,) if before is not None and before.live is not None else ()
        if recorder.runs and tensor is not None and name in compat.buffers_of(module):
            recorder.rebound.append(tensor)


def _read_through_module(recorder: Recorder, old: Value | None, module: Module, name: str) -> None:
    """After `h = cell.h; cell.h = f(h)`, a replay has to take `h` from the module too."""
    assigned = recorder.recording.assigned.setdefault(module, set())
    if name not in assigned and old and old.live and old.live.role == "input" and not old.declared:
        old.live.role, old.live.slot = "buffer", (module, name)
    assigned.add(name)


def _read_buffers_anew(recorder: Recorder, arguments: Any) -> None:
    """Each call of a model reads its buffers as state, not as the end of a chain through all calls."""
    tracker, rebound = recorder.tracker, recorder.rebound
    given = set(map(id, leaves(arguments, torch.Tensor))) if rebound else ()
    for tensor in rebound:
        if id(tensor) not in given and tracker.known(tensor) not in tracker.names.values():
            tracker.unbind(tensor)
    rebound.clear()


def _train(recorder: Recorder, site: CodeSite, original: Any, module: Module, mode: bool = True) -> Module:
    with compat.set_aside(recorder):
        result = original(module, mode)
        recorder.effect(Kind.SETTING, "train" if mode else "eval", original, (module, mode), {}, site)
    return result


def _read_training(module: Module) -> bool:
    if "training" not in module.__dict__:
        # Python goes on to `__getattr__`, which is where a scripted module keeps it.
        raise AttributeError("training")
    training = module.__dict__["training"]
    recorder = active()
    if recorder is not None and not (site := recorder.site()).hidden and site.tail.branches_on_training:
        scope = recorder.recording.stack.scope
        if scope is None:
            # No op here would carry the flag, so a node has to.
            node = recorder.effect(Kind.SETTING, "training", primitives.nothing, (), {}, site)
            info = recorder.tracker.modules.get(module) or _meet(recorder, module)
            scope = node.scope = Scope(info, None, site, training)
            node.quiet = True
        if training:
            scope.branch = site
    return training


def _write_training(module: Module, training: bool) -> None:
    recorder = active() if "training" in module.__dict__ else None
    module.__dict__["training"] = training
    if recorder is not None and not (site := recorder.site()).hidden:
        recorder.effect(
            Kind.SETTING, "set_training", primitives.set_attribute, (module, "training", training), {}, site
        )


def _convert(
    recorder: Recorder, site: CodeSite, original: Any, root: Module, change: Any, *args: Any, **kwargs: Any
) -> Module:
    """`model.to(...)`: one node for each parameter or buffer that changes, which stays the same state."""
    tracker = recorder.tracker
    with compat.set_aside(recorder):
        held = {
            id(tensor): (module, name, tensor, tracker.known(tensor))
            for module in root.modules()
            for role, name, tensor in naming.tensors_of(module)
            if role != "attribute"
        }
        if recorder.runs:
            recorder.recording.watch.check()
            original(root, change, *args, **kwargs)
        for module, name, tensor, old in held.values():
            if not recorder.runs:
                _convert_later(recorder, site, tensor, change)
            elif old is not None and old.live is not None:
                _converted(recorder, site, old, getattr(module, name))
    return root


def _converted(recorder: Recorder, site: CodeSite, old: Value, tensor: torch.Tensor) -> None:
    if (tensor.dtype, tensor.device) != (old.dtype, old.device):
        assert old.live is not None
        value = new_value(tensor, old.site)
        value.live, old.live.tensor = old.live, tensor
        recorder.tracker.rebind(tensor, old, value)
        node = Node("to", primitives.convert, (old, tensor.dtype, tensor.device), {}, value, site)
        node.writes = (old.memory,)
        recorder.append(node)


def _convert_later(recorder: Recorder, site: CodeSite, tensor: torch.Tensor, change: Any) -> None:
    old = recorder.value_of(tensor, site)
    sample = change(torch.empty(0, dtype=old.dtype, device=old.device))
    if (sample.dtype, sample.device) != (old.dtype, old.device):
        op = Op("to", writes=lambda args, kwargs: args[0])
        recorder.compute(op, primitives.convert, (tensor, sample.dtype, sample.device), {}, site)

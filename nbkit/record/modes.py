"""The mode, and putting a recorder to work for it."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from nbkit import compat
from nbkit.record import naming
from nbkit.record.deferred import realize
from nbkit.record.deferred.graph_mode import GraphMode
from nbkit.record.deferred.tensors import Deferred
from nbkit.record.patches import modules, optimizers, tensors
from nbkit.record.patches.patching import Patches
from nbkit.record.recorder import Recorder, active
from nbkit.record.recording import Recording
from nbkit.record.shortcut import Shortcut
from nbkit.record.sizes.symbols import Symbol, number_of

_YOUNG_OBJECTS = 10_000
MODES = ("off", "immediate", "graph")


class _State:
    mode = "off"
    recording: Recording
    recorder: Recorder | None = None
    # Set while the recorder is at work. In a notebook it rests between cells, so that widgets stay out.
    patches: Patches | None = None
    resting = False
    # The running cell, and the recordings that it has begun a run in.
    cell: tuple[Hashable, int | None] | None = None
    begun: list[Recording] = []  # noqa: RUF012


state = _State()
# Called with the new mode whenever it changes.
listeners: list[Callable[[str], None]] = []


def get_mode() -> str:
    """The current mode: "off", "immediate" or "graph"."""
    return state.mode


def set_mode(mode: str) -> None:
    """Switch to "off", "immediate" or "graph". The recording is kept."""
    _check(mode)
    if mode != state.mode:
        _stop(for_good=True)
        state.mode = mode
        for listener in list(listeners):
            listener(mode)
    _start()


class mode:
    """Use a mode for a block.

    >>> import torch, nbkit
    >>> with nbkit.mode("graph"):
    ...     print(torch.zeros(2, 3) @ torch.zeros(3, 4))
    tensor(shape=(2, 4), dtype=float32, not computed)
    """

    def __init__(self, mode: str) -> None:
        _check(mode)
        self._mode = mode
        self._outer: list[Any] = []

    def __enter__(self) -> None:
        before = state.mode
        set_mode(self._mode)
        stack = state.recording.stack
        self._outer.append((before, stack, stack.stop, stack.base))
        if stack.scope is None:
            stack.start_at(sys._getframe(1))

    def __exit__(self, *error: Any) -> None:
        before, stack, stack.stop, stack.base = self._outer.pop()
        set_mode(before)


def _check(mode: Any) -> None:
    if mode not in MODES:
        raise ValueError(f'The mode is "off", "immediate" or "graph"; got {mode!r}.')


def record_into(recording: Recording) -> None:
    _stop(for_good=True)
    state.recording = recording
    _start()


def begin_cell(key: Hashable, number: int | None) -> None:
    end_cell()
    state.cell, state.resting = (key, number), False
    _start()


def end_cell() -> None:
    """Safe to call twice: IPython can end a cell that it never began."""
    _stop(for_good=False)
    for recording in state.begun:
        recording.end_cell()
    state.cell, state.begun, state.resting = None, [], True


def leave_notebook() -> None:
    end_cell()
    set_mode("off")
    state.resting = False


def _start() -> None:
    if state.mode == "off" or state.resting or state.patches is not None:
        return
    recording = state.recording
    if state.cell is not None and recording not in state.begun:
        state.begun.append(recording)
        recording.begin_cell(*state.cell)
    if state.recorder is None:
        state.recorder = Shortcut(recording) if state.mode == "immediate" else GraphMode(recording, make_real)
    state.patches = Patches()
    for part in (tensors, modules, optimizers):
        part.install(state.patches)
    _collect_less_often(state.patches)
    recording.tracker.begin(naming.namespaces())
    state.recorder.enter()
    compat.push_mode(state.recorder)


def _collect_less_often(patches: Patches) -> None:
    """Nodes form no cycles, yet making them would start the garbage collector every 200 ops."""
    young, *older = gc.get_threshold()
    if 0 < young < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS, *older)
        patches.callback(gc.set_threshold, young, *older)


def _stop(for_good: bool) -> None:
    recorder, patches = state.recorder, state.patches
    state.patches = None
    if for_good:
        state.recorder = None
    if recorder is not None and patches is not None:
        compat.remove_mode(recorder)
        patches.close()
        recorder.leave(for_good)
        recorder.tracker.read_variables(naming.namespaces())
    elif recorder is not None and for_good:
        recorder.leave(for_good)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Plain torch for a block: nbkit's own work is never recorded."""
    recorder = state.recorder
    if recorder is None or state.patches is None:
        yield
        return
    with compat.set_aside(recorder):
        recorder.leave(for_good=False)
        try:
            yield
        finally:
            recorder.enter()


def make_real(recording: Recording, tensor: Deferred) -> None:
    with paused():
        realize.realize(recording, tensor, in_graph_mode=state.mode == "graph" and state.patches is not None)


def _apply(func: Callable[..., Any], args: tuple[Any, ...], fixes: bool) -> Any:
    recorder = active()
    if recorder is None or (place := recorder.place()).hidden:
        return func(*(number_of(arg) if isinstance(arg, Symbol) else arg for arg in args))
    with compat.set_aside(recorder):
        return recorder.reads.arithmetic(func, args, fixes, place)


Symbol.apply = staticmethod(_apply)

"""The mode, and putting a recorder to work for it.

Callers only say what they want, in a `State`. `_settle` then makes it so, from wherever things
stand, which is what makes an interrupt harmless: it is simply called again.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

from nbkit import compat
from nbkit.record import naming, selfcheck
from nbkit.record.deferred import realize
from nbkit.record.deferred.graph_mode import GraphMode
from nbkit.record.deferred.tensors import Deferred
from nbkit.record.patches import installed
from nbkit.record.recorder import Recorder, active
from nbkit.record.recording import Cell, Recording
from nbkit.record.shortcut import Shortcut
from nbkit.record.sizes.symbols import Symbol, number_of

MODES = ("off", "immediate", "graph")


class State:
    """What is recorded, and into what."""

    mode = "off"
    recording: Recording
    cell: Cell | None = None
    # In a notebook the recorder rests between cells, so that widgets stay out.
    resting = False
    # Torch keeps its modes for each thread, so only this thread can start or stop the recorder.
    thread: threading.Thread | None = None
    recorder: Recorder | None = None
    # Whether putting the recorder to work has begun, and whether that was completed.
    started = False
    working = False

    @property
    def patches(self) -> bool:
        return True

    def is_elsewhere(self) -> bool:
        """Whether it is another thread that runs the cells, or that is recording."""
        thread = self.thread
        return thread is not None and thread is not threading.current_thread() and thread.is_alive()


class _Local(threading.local):
    # Set within `apart`, for this thread alone.
    state: State | None = None


state = State()
_local = _Local()
# The recordings in which the running cell has begun a run.
_begun: WeakSet[Recording] = WeakSet()
# Called with the new mode whenever it changes.
listeners: list[Callable[[str], None]] = []


def current() -> State:
    return _local.state or state


def get_mode() -> str:
    """The current mode: "off", "immediate" or "graph"."""
    return current().mode


def set_mode(mode: str) -> None:
    """Switch to "off", "immediate" or "graph". The recording is kept.

    Called from another thread than the one that runs a cell, it holds from the next cell on.
    """
    _check(mode)
    own = current()
    changed = mode != own.mode
    _settle(own, mode=mode)
    for listener in list(listeners) if changed and own is state else ():
        listener(mode)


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
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        with contextlib.ExitStack() as undo:
            if current().is_elsewhere():
                undo.enter_context(apart(_beside(state, self._mode)))
            undo.callback(set_mode, get_mode())
            set_mode(self._mode)
            stack = current().recording.stack
            if stack.scope is None and self._mode != "off":
                undo.callback(setattr, stack, "stop", stack.stop)
                undo.callback(setattr, stack, "base", stack.base)
                stack.start_at(sys._getframe(1))
            self._exits.append(undo.pop_all())

    def __exit__(self, *error: Any) -> None:
        self._exits.pop().close()


def _check(mode: Any) -> None:
    if mode not in MODES:
        raise ValueError(f'The mode is "off", "immediate" or "graph"; got {mode!r}.')


def _beside(other: State, mode: str) -> Recording:
    """Where a second thread records. Two threads' ops in one recording would have no order."""
    recording = other.recording
    if mode == "off" or not other.started:
        return recording
    warnings.warn(
        "Another thread is recording into this workspace, so this block's nodes are not kept. "
        "Use `nbkit.trace`, or `with nbkit.workspace(name):` around the block.",
        stacklevel=3,
    )
    return Recording(recording.limit, recording.budget.size, recording.reporter)


@contextlib.contextmanager
def apart(recording: Recording) -> Iterator[None]:
    """Give this thread a mode and a recording of its own for a block. The mode starts as "off"."""
    outer, own = _local.state, State()
    own.recording, own.cell = recording, current().cell
    with paused():
        try:
            _local.state = own
            yield
        finally:
            _local.state = outer
            _settle(own, mode="off")


def is_apart() -> bool:
    return _local.state is not None


def record_into(recording: Recording) -> None:
    _settle(current(), recording=recording)


def begin_cell(cell: Cell) -> None:
    # A console on the same kernel can run a cell on a second thread. That one is not recorded.
    if state.cell is None or not state.is_elsewhere():
        end_cell()
        _settle(state, cell=cell, resting=False)


def end_cell() -> None:
    """Safe to call twice: IPython can end a cell that it never began."""
    if state.cell is not None and state.is_elsewhere():
        return
    _settle(state, cell=None, resting=True, thread=threading.current_thread())
    for recording in list(_begun):
        recording.end_cell()
    _begun.clear()


def leave_notebook() -> None:
    end_cell()
    set_mode("off")
    _settle(state, resting=False)


def _settle(own: State, **wanted: object) -> None:
    try:
        vars(own).update(wanted)
        _adjust(own)
    except KeyboardInterrupt:
        _adjust(own)
        raise


def _adjust(own: State) -> None:
    if own.is_elsewhere():
        return
    recorder, wanted = own.recorder, own.mode != "off" and not own.resting
    outdated = recorder is not None and (recorder.mode, recorder.recording) != (own.mode, own.recording)
    if outdated or not (wanted and own.working and own.thread is threading.current_thread()):
        _stop(own, for_good=outdated)
    in_notebook = own.resting or own.cell is not None
    own.thread = threading.current_thread() if wanted or in_notebook else None
    if wanted and not own.working:
        _start(own)


def _start(own: State) -> None:
    recording = own.recording
    if own.cell is not None and recording not in _begun:
        _begun.add(recording)
        recording.begin_cell(own.cell)
    if own.recorder is None:
        own.recorder = Shortcut(recording) if own.mode == "immediate" else GraphMode(recording, make_real)
    own.started = True
    installed.acquire(own)
    if reason := selfcheck.distrust():
        own.recorder.lose(recording.stack.site(sys._getframe()), reason)
    recording.tracker.begin(naming.namespaces())
    own.recorder.enter()
    compat.push_mode(own.recorder)
    own.working = True


def _stop(own: State, for_good: bool) -> None:
    recorder, own.working = own.recorder, False
    if recorder is not None:
        compat.remove_mode(recorder)
    installed.release(own)
    if recorder is not None and (own.started or for_good):
        recorder.leave(for_good)
        if own.started:
            recorder.tracker.read_variables(naming.namespaces())
    own.started = False
    if for_good:
        own.recorder = None


def _at_work() -> Recorder | None:
    own = current()
    return own.recorder if own.working and not own.is_elsewhere() else None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Plain torch for a block: nbkit's own work is never recorded."""
    if (recorder := _at_work()) is None:
        yield
        return
    with compat.set_aside(recorder):
        try:
            recorder.leave(for_good=False)
            yield
        finally:
            recorder.enter()


def make_real(recording: Recording, tensor: Deferred) -> None:
    with paused():
        realize.realize(recording, tensor, in_graph_mode=isinstance(_at_work(), GraphMode))


def _apply(func: Callable[..., Any], args: tuple[Any, ...], fixes: bool) -> Any:
    recorder = active()
    if recorder is None or (site := recorder.site()).hidden:
        return func(*(number_of(arg) if isinstance(arg, Symbol) else arg for arg in args))
    with compat.set_aside(recorder):
        return recorder.reads.arithmetic(func, args, fixes, site)


Symbol.apply = staticmethod(_apply)

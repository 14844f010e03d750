"""The front of `get_graph(step=...)` and `Graph.fit`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from functools import partial

from nbkit.api import workspaces
from nbkit.api.targets import Target, with_targets
from nbkit.explain.report import Incident, NodeError
from nbkit.graph.errors import Refusal
from nbkit.graph.node import Value
from nbkit.graph.program import Program
from nbkit.graph.reach import reach
from nbkit.observe.trace import Stopped, Trace
from nbkit.observe.trainings import Pulse
from nbkit.record import modes
from nbkit.record.loops.cut import step_of
from nbkit.replay import fit as loop
from nbkit.replay.fit import Fetched
from nbkit.replay.replayer import Replayer
from nbkit.replay.stepper import Stepper


def one_step(number: int, targets: Sequence[Target], cells: Sequence[int] | None) -> Program:
    if type(number) is not int:
        raise TypeError(
            f"`step` is the number of a step, counted from 0, or -1 for the last; got {number!r}."
        )
    find = partial(with_targets, targets=targets) if targets else None
    program = step_of(workspaces.recording_of(), number, find, cells)
    for remark in program.step.remarks if program.step else ():
        warnings.warn(remark, stacklevel=3)
    return program


def fit(
    replayer: Replayer,
    batches: Iterable[object],
    epochs: int,
    fetch: str | Sequence[str] | None,
    workers: int,
    assume: bool,
) -> Fetched | list[Fetched] | None:
    __tracebackhide__ = True
    loop.check_arguments(batches, epochs)
    if type(workers) is not int or workers < 1:
        raise ValueError(f"`workers` is a whole number, 1 or more; got {workers!r}.")
    names = [] if fetch is None else [fetch] if isinstance(fetch, str) else fetch
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"`fetch` is a name, a list of names or None; got a {type(fetch).__name__}.")
    with modes.paused():
        stepper = Stepper(*_reaching(replayer.program, names), replayer._kind, assume)
        pulse = Pulse(workspaces.recording_of().watch.trainings, replayer.program)
        columns = (
            _alone(stepper, batches, epochs, pulse)
            if workers == 1
            else _together(stepper, batches, epochs, pulse, workers, assume)
        )
    return None if fetch is None else columns[0] if isinstance(fetch, str) else columns


def _reaching(program: Program, names: Sequence[str]) -> tuple[Program, list[Value]]:
    for name in names if program.step else ():
        try:
            program.locate(name)
        except Refusal as refusal:
            recorded = workspaces.recording_of().nodes
            if any(n.name == name for n in recorded) and not any(v.name == name for v in program.producer):
                hint = f"A step leaves logging out, unless it is asked for: `get_graph({name!r}, step=-1)`."
                refusal.args = (f"{refusal}\n{hint}",)
            raise
    program, fetched, _ = reach(program, names)
    return program, fetched


def _alone(stepper: Stepper, batches: Iterable[object], epochs: int, pulse: Pulse) -> list[Fetched]:
    __tracebackhide__ = True
    incidents = workspaces.current()._incidents
    try:
        columns = loop.fit(stepper, batches, epochs, pulse)
    except Stopped as stop:
        raise incidents.error_for(stop.failure) from stop.__cause__
    finally:
        stepper.assumed.warn(stacklevel=5)
    incidents.replay = stepper.spoiled and Incident(*stepper.spoiled)
    return columns


def _together(
    stepper: Stepper, batches: Iterable[object], epochs: int, pulse: Pulse, workers: int, assume: bool
) -> list[Fetched]:
    __tracebackhide__ = True
    from nbkit.parallel.leader import Leader

    leader, report = Leader(stepper, workers, pulse, assume), None
    try:
        return leader.fit(batches, epochs)
    except NodeError as error:
        report = error.report
        raise
    finally:
        stepper.assumed.warn(stacklevel=5)
        if report is None and leader.spoiled:
            _, report = leader.spoiled
        workspaces.current()._incidents.replay = (
            Incident(stepper.program, Trace(), report) if report else None
        )

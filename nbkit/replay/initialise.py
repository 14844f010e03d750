"""Running a startup: make the state anew, then move it into the live tensors."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from nbkit import compat
from nbkit.graph.errors import Refusal
from nbkit.graph.live import has_no_value
from nbkit.graph.node import Kind, Value
from nbkit.graph.program import Program
from nbkit.graph.startup import made_by, startup_for
from nbkit.replay import streams
from nbkit.replay.executable import Executable

# Up to this many bytes, all waiting state is made together, in the order that eager code draws it.
_TOGETHER = 1 << 30


def run_startup(
    startup: Program, fed: Mapping[Value, torch.Tensor], wanted: Collection[Value] | None = None
) -> None:
    """Initialise in place: all that the startup makes or, for the first time, just the `wanted` state."""
    values = [v for v in made_by(startup).values() if wanted is None or v in wanted]
    _check_memory([value for value in values if value.live and value.live.pending])
    executable = Executable(startup.but(flags=()), list(fed), values)
    # A draw that was already looked at must come out the same, without rewinding the user's stream.
    rewinds = wanted is not None and any(streams.draws(node) and node.draws for node in executable.nodes)
    with (
        streams.untouched(streams.of_nodes(executable.nodes) if rewinds else ()),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        made = executable.run(list(fed.values()), *([] if wanted is None else [streams.SameDraws()]))
    for value, tensor in zip(values, made):
        _install(value, tensor)
    if wanted is None:
        for restart in {
            key: call for v in values if v.live for key, call in v.live.restarts.items()
        }.values():
            restart()


def start_waiting(program: Program, needed: Collection[Value]) -> None:
    """Run the startup of any state among `needed` that graph mode made and nothing has used yet."""
    first = [value for value in needed if program.is_state(value) and value.live and value.live.pending]
    if not first:
        return
    made = made_by(program.startup or program)
    if lost := next((value for value in first if value.live not in made), None):
        raise Refusal(
            f"{f'`{lost.name}`' if lost.name else 'State'} made at {lost.site.quote()}\ncannot be initialised: "
            "its nodes depend on a placeholder, or have been forgotten. Run that line again."
        )
    waiting = [value for live, value in made.items() if live.pending]
    small = _size(made.values()) <= _TOGETHER
    if not small:
        # One statement, such as a model's constructor, is still made whole.
        statements = {value.site.frames[:1] for value in first}
        lives = {value.live for value in first}
        waiting = [v for v in waiting if v.live in lives or v.site.frames[:1] in statements]
    seeded = any(node.kind is Kind.SETTING for node in (program.startup or program).nodes)
    in_step = len(waiting) == len(made) or (small and seeded)
    part = startup_for(program, waiting, in_step)
    run_startup(part, {}, set(waiting))


def prepared(
    program: Program, fed: Sequence[Value], fetched: Sequence[Value], kind: type[Executable] = Executable
) -> Executable:
    """An executable whose state exists, even if graph mode made it."""
    executable = kind(program, fed, fetched)
    start_waiting(
        program, [n.result for n in executable.nodes if n.kind is Kind.INPUT and n.result not in fed]
    )
    return executable


def _install(value: Value, made: torch.Tensor) -> None:
    assert value.live is not None
    # A parametrization takes the weight that it replaces out of its module.
    tensor: Any = value.live.tensor if value.live.get() is None else value.live.get()
    if tensor is None:
        return
    if has_no_value(tensor):
        tensor.become(made)
        value.tracked.examples = None
        value.tracked.version = value.live.first_version = compat.version(tensor)
    else:
        with torch.no_grad():
            if tensor.shape == made.shape and tensor.layout is torch.strided:
                tensor.copy_(made)
            else:
                tensor.data = made.to(tensor.device)
        tensor.grad = None
    value.live.pending = False


def _size(values: Any) -> int:
    return sum(
        math.prod(size for size in value.shape if isinstance(size, int)) * value.dtype.itemsize
        for value in values
    )


def _check_memory(values: Collection[Value]) -> None:
    """A model that only fits in graph mode should not take the kernel down with it."""
    needed = _size(value for value in values if value.device is not None and value.device.type == "cpu")
    if needed > _TOGETHER and hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as limit:
            total = min(total, int(limit.read()))
        if needed > 0.9 * total:
            raise Refusal(
                f"The state made at {next(iter(values)).site.frames[0]} needs {needed / 1e9:.1f} GB, and this "
                f"machine has {total / 1e9:.1f} GB. It can be called and drawn in graph mode, but not run."
            )

"""From what a user asks for, a name or a tensor, to the part of a program that makes it."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from nbkit.graph.addresses import Address, Located
from nbkit.graph.errors import Refusal
from nbkit.graph.excerpt import excerpts
from nbkit.graph.node import Node, Value
from nbkit.graph.program import Program
from nbkit.graph.prune import prune
from nbkit.graph.reach import reach
from nbkit.observe.trace import Recorded
from nbkit.record.outdated import warn_if_hidden
from nbkit.record.recording import Recording

Target = Address | torch.Tensor


def pruned(program: Program, targets: Sequence[Target]) -> Program:
    program, values = with_targets(program, targets)
    return prune(program, values)


class Excerpted(NamedTuple):
    # It is right about the targets alone.
    program: Program
    pruned: Program


def from_excerpt(
    recording: Recording, targets: Sequence[Target], also: Collection[Value]
) -> Excerpted | None:
    """None if the targets take the whole recording."""
    # A label counts through all the nodes.
    if any(isinstance(target, str) and ("#" in target or "%" in target) for target in targets):
        return None
    for excerpt in excerpts(recording.nodes, [*recording.tracker.names.values(), *also]):
        program = recording.program(also=also, only=excerpt.nodes)
        with contextlib.suppress(Refusal):
            part = pruned(program, targets)
            inner = [program.resolve(t) for t in targets if isinstance(t, str) and t not in program.names]
            if excerpt.holds_all_of(part) and all(v.is_weight or excerpt.is_last(v) for v in inner):
                return Excerpted(program, part)
    return None


def with_targets(program: Program, targets: Sequence[Target]) -> tuple[Program, list[Value]]:
    """The program in which each target is a named value, and those values."""
    names: list[str] = []
    for target in targets:
        if isinstance(target, torch.Tensor):
            value, suffix = holding(program, target)
            name = next((name for name, named in program.names.items() if named is value), None)
            if name is None:
                name = (
                    value.name if value.name and value.name not in program.names else f"output_{len(names)}"
                )
                name = name.removesuffix("_0") if len(targets) == 1 else name
                program = program.but(names={**program.names, name: value})
            names.append(name + suffix)
        elif isinstance(target, (str, Node)):
            names.append(target if isinstance(target, str) else program.addresses.of(program.resolve(target)))
        else:
            raise TypeError(f"A target is an address, a node or a tensor; got a {type(target).__name__}.")
    program, values, _ = reach(program, names)
    return program.but(names={**program.names, **dict(zip(names, values))}), list(dict.fromkeys(values))


def holding(program: Program, tensor: torch.Tensor) -> tuple[Value, str]:
    """The latest value that is this tensor, or whose gradient it is."""
    values, seen = list(program.producer)[::-1], Recorded()
    if value := next(
        (v for v in values if v.tracked.ref() is tensor or (v.live and v.live.get() is tensor)), None
    ):
        return value, ""
    if value := next((v for v in values if v.live is not None and seen.own_gradient(v) is tensor), None):
        return value, ".grad"
    raise Refusal("That tensor is not in the recording. Was it made in mode `off`, or in another workspace?")


def addressed(recording: Recording, address: Address) -> Located:
    """What an address means to `nbkit.fetch`. Labels such as `%17` are those of the whole graph's listing."""
    names = recording.tracker.names
    warn_if_hidden(recording, address)
    if isinstance(address, str) and address in names:
        return Located(names[address])
    return recording.program().locate(address)

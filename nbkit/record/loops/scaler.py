"""A `GradScaler` skips the update when a gradient has overflowed, which it provokes now and then.

Recorded, that is a read of a flag and a branch. A step would refuse at the first overflow, so it tests
the flag itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from nbkit.graph.node import Node
from nbkit.graph.step import step_unless
from nbkit.record.loops.passes import place_of, steps_optimizer

_SCALER = torch.amp.GradScaler.__module__


def scaled_steps(nodes: Sequence[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Each optimizer step that a scaler took, with the guards on the flags that it read first."""
    reads: list[Node] = []
    for node in nodes:
        code_frames = place_of(node).code_frames
        if not code_frames or code_frames[-1].package != _SCALER:
            continue
        if node.guard is not None and node.guard.what == "value":
            reads.append(node)
        elif steps_optimizer(node) and reads and not any((*node.args[2:], *node.kwargs.values())):
            yield node, reads
            reads = []


def skipping(step: Node, reads: Sequence[Node]) -> Node:
    return step.copy(func=step_unless, args=(step.args[0], [read.inputs[0] for read in reads]))

"""Following free sizes through an op whose real result is at hand."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbkit.graph.node import Kind, Node, Returning, Value
from nbkit.graph.structure import leaves
from nbkit.record.recording import Recording
from nbkit.record.sizes.examples import WORLDS, Meta
from nbkit.record.sizes.infer import Output, Question


def follow(recording: Recording, node: Node, operands: Mapping[Value, Any]) -> None:
    """Give the node's results their examples, and names for the sizes that are free."""
    outputs = node.outputs
    try:
        examples = {v: v.tracked.examples or (Meta.of(real),) for v, real in operands.items()}
        real = [Meta.of(value.tracked.ref()) for value in outputs]
    except (NotImplementedError, AttributeError):
        return
    vague = any(value.tracked.vague for value in operands)
    inferred = None
    # The user's functions must not run again, so their results are guessed.
    if not node.opaque and node.kind is not Kind.BACKWARD and not node.sends:
        with contextlib.suppress(Exception):
            question = Question(node.op, returning(node), node.args, node.kwargs, examples, node.ambient)
            inferred = recording.inference.answers(question, first_is_real=True)
    for index, (value, meta) in enumerate(zip(outputs, real)):
        if inferred is None:
            found = guess(meta, 0, list(examples.values()))
        else:
            answers = [leaves(answer, Output) for answer in inferred]
            # The number of results can depend on the size too, as for `split`.
            found = [meta, *(a[index].meta if len(a) == len(outputs) else None for a in answers[1:])]
            vague = vague or any(output.vague for output in answers[0])
        settle(recording, value, found, vague)
        if len(value.tracked.examples or ()) == 1:
            value.tracked.examples = None


def returning(node: Node) -> Any:
    """A function that returns the node's result, where its own function only changes its argument."""
    return Returning(node.func) if node.returns_first else node.func


def guess(meta: Meta, world: int, operands: Sequence[Sequence[Any]]) -> list[Meta | None]:
    """Take each size of a result that equals a free size of an operand to be that free size."""
    free: dict[int, list[int | None]] = {}
    for examples in operands:
        if len(examples) > 1 and isinstance(examples[world], Meta):
            for dim, size in enumerate(examples[world].shape):
                sizes = [m.shape[dim] if m and dim < len(m.shape) else None for m in examples]
                if len(set(sizes) - {None}) > 1:
                    free.setdefault(size, sizes)
    shapes = [[free[size][other] if size in free else size for size in meta.shape] for other in range(WORLDS)]
    return [None if None in shape else meta.resized(shape) for shape in shapes]  # type: ignore[arg-type]


def settle(recording: Recording, value: Value, examples: Sequence[Meta | None], vague: bool) -> None:
    """Give a value its examples; just one, if its shape is the same in every world."""
    shape = recording.free_sizes.shape(examples, vague) if len(examples) > 1 else None
    if shape is None or all(isinstance(size, int) for size in shape):
        value.tracked.examples = (next(meta for meta in examples if meta),)
        value.shape = torch.Size(value.tracked.examples[0].shape)
    else:
        value.shape, value.tracked.examples, value.tracked.vague = shape, tuple(examples), vague


def without_grad(examples: Sequence[Meta | None]) -> tuple[Meta | None, ...]:
    return tuple(meta and meta._replace(requires_grad=False, leaf=True) for meta in examples)

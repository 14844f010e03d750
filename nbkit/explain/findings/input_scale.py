"""Inputs that are too large for weights as torch initialises them: a cause behind many symptoms."""

from __future__ import annotations

from collections.abc import Sequence

from nbkit.explain.clues import made_here
from nbkit.explain.explanation import Cause, Clue
from nbkit.explain.history import History, only_rearranges
from nbkit.graph.node import Value
from nbkit.graph.ops import plain
from nbkit.observe.evidence import readable

# A root mean square. Standardised data has 1, and pixels from 0 to 255 have about 100.
_LARGE = 15.0


def unscaled_input(history: History, results: Sequence[Value]) -> Cause | None:
    """The data behind some results that meets a weight, if its numbers are large."""
    return next(filter(None, (_judge(history, batch) for batch in history.inputs_of_layers(results))), None)


def _judge(history: History, batch: Value) -> Cause | None:
    trail = [batch]
    while (node := history.maker(trail[-1])) and only_rearranges(node) and plain(node) != "clone":
        trail.append(node.inputs[0])
    held = (history.trace.tensor(value) for value in trail)
    tensor = next((tensor for tensor in held if tensor is not None and readable(tensor)), None)
    if tensor is None or not batch.dtype or not batch.dtype.is_floating_point or tensor.numel() < 2:
        return None
    numbers = tensor.detach().float()
    if not numbers.isfinite().all() or numbers.square().mean().sqrt() < _LARGE:
        return None
    data = next((value for value in reversed(trail) if value.name), trail[-1])
    span = f"runs from {numbers.min().item():.4g} to {numbers.max().item():.4g}"
    name = data.name if data.name and data.name.isidentifier() else "x"
    how = (
        f"({name} - {name}.mean(0)) / {name}.std(0)"
        if len(batch.shape) <= 2
        else f"({name} - {name}.mean()) / {name}.std()"
    )
    return Cause(
        [Clue(clue.site, clue.note) for clue in made_here(history, data, span)],
        f"The input {history.code(data)} {span}, and the weights and the learning rate expect numbers "
        f"near 1. Standardise it, as in `{how}`, and make the model again.",
    )

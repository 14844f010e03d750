"""The explorer's side panel, as HTML. Every text that comes from the user is escaped here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

import torch

from nbkit.draw import labels, style, text
from nbkit.draw.outline import Outline
from nbkit.draw.source import frame_html, stack_html
from nbkit.graph.node import Node, Value, type_text
from nbkit.notebook import explorer_charts

_MOST_OPERANDS = 8
_MOST_RESULTS = 2
# A parameter with more elements would slow every step down.
_QUICK = 1 << 22
_KEYS = {
    "↑ ↓": "go from box to box",
    "Enter": "inspect, unfold or fold",
    "← →": "step through a trial",
    "Space": "play",
    "[ ]": "another pass or block",
    "+ − 0": "zoom, fit",
    "Shift+arrows": "pan",
    "/": "search",
}


def help_html(problem: str) -> str:
    return (
        _alert(problem)
        + "<p>Click a node to inspect it, a blue box to unfold it, and a frame's title to fold it. "
        + "Drag to pan; scroll to zoom.</p><h5>Keys</h5>"
        + _facts(_KEYS.items())
    )


def node_html(outline: Outline, node: Node, problem: str, turn: str, reached: bool, gradients: bool) -> str:
    """`turn` says which repeat this is. A trial may not yet have `reached` the node, or its `gradients`."""
    seen = outline.seen(node)
    parts = [f"<h4>{escape(labels.single(outline, seen).headline)}</h4>"]
    if node.scope is not None:
        parts.append(_note(f"in {node.module} ({node.scope.module.kind})"))
    parts.append(
        _alert(problem or (reached and outline.error(node)) or outline.marks.get(node) or node.reason)
    )
    if outline.trace.gradient_trouble(node) and reached:
        parts.append(_alert("In the backward pass, this op turns finite gradients into NaN or infinity."))
    parts.append(frame_html(node.source))
    if turn:
        parts.append(
            '<div class="nbkit-turn"><button data-do="earlier" aria-label="Earlier repeat">‹</button> '
            f'<button data-do="later" aria-label="Later repeat">›</button> {escape(turn)}</div>'
        )
    for value in seen.outputs[:_MOST_RESULTS] if reached else ():
        if value.dtype is not None:
            parts.append(_value_and_gradient(outline, seen, value, gradients))
    if seen.inputs:
        parts.append(f"<h5>Operands</h5>{_operands(seen)}")
    # A module's parameters have no box to click.
    for original, value in zip(node.inputs[:_MOST_OPERANDS], seen.inputs):
        if original in outline.tucked and not seen.deferred and _is_quick(outline.trace.tensor(value)):
            inside = _value_and_gradient(outline, seen, value, gradients)
            parts.append(
                f"<details><summary>{escape(labels.short_name(node, value))}</summary>{inside}</details>"
            )
    if len(node.stack) > 1:
        parts.append(f"<h5>Call stack</h5>{stack_html(node)}")
    return "".join(parts)


def _is_quick(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.numel() <= _QUICK


def _value_and_gradient(outline: Outline, node: Node, value: Value, gradients: bool) -> str:
    gradient = outline.trace.gradient(value) if gradients else None
    more = "" if gradient is None else f"<h5>Gradient</h5>{_tensor(gradient, style.GRADIENT)}"
    return _result(outline, node, value) + more


def _result(outline: Outline, node: Node, value: Value) -> str:
    tensor = outline.trace.tensor(value)
    is_now = tensor is not None and value.live is not None and not outline.replayed
    heading = f"<h5>Value{', as it is now' if is_now else ''}</h5><div>{escape(type_text(value))}</div>"
    if tensor is not None:
        return heading + _tensor(tensor, "#2f7de1")
    if outline.replayed:
        return heading + _note("Too large to keep.")
    missing = "Not computed" if node.deferred or node.op == "placeholder" else "Not kept"
    return heading + _note(f"{missing}. Step through a trial to see it.")


def _tensor(tensor: torch.Tensor, colour: str) -> str:
    if not text.is_readable(tensor):
        return _note("This kind of tensor has no summary.")
    if contents := text.numbers(tensor):
        return f"<pre>{escape(contents)}</pre>"
    numbers = explorer_charts.real_numbers(tensor)
    finite = numbers[numbers.isfinite()]
    facts = {"showing": "magnitudes"} if tensor.is_complex() else {}
    if finite.numel():
        facts["mean ± std"] = f"{finite.mean():.4g} ± {finite.std(correction=0):.4g}"
        facts["range"] = f"{finite.min():.4g} to {finite.max():.4g}"
    for name, found in (("zeros", numbers == 0), ("NaN", numbers.isnan()), ("infinite", numbers.isinf())):
        if count := int(found.sum()):
            facts[name] = f"{count:,} of {numbers.numel():,}"
    return _facts(facts.items()) + explorer_charts.chart(numbers, colour)


def _operands(node: Node) -> str:
    shown = node.inputs[:_MOST_OPERANDS]
    rows = [
        (labels.short_name(node, value) if value.name else f"operand {number}", type_text(value))
        for number, value in enumerate(shown, 1)
    ]
    more = len(node.inputs) - len(shown)
    return _facts(rows) + (_note(f"and {more:,} more") if more else "")


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    cells = (f'<span class="nbkit-where">{escape(k)}</span><span>{escape(v)}</span>' for k, v in facts)
    return f'<div class="nbkit-facts">{"".join(cells)}</div>'


def _note(words: str) -> str:
    return f'<div class="nbkit-where">{escape(words)}</div>'


def _alert(words: str | None) -> str:
    return f'<pre class="nbkit-alert">{escape(words)}</pre>' if words else ""

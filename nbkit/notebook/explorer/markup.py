"""The small pieces of the explorer's side panel. Every text that comes from the user is escaped here."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

import torch

from nbkit.draw import text
from nbkit.notebook.explorer import charts

# A tensor with more elements gets no summary in a list, where it would slow every step down.
_QUICK = 1 << 20
_LISTED = 8


def tensor_html(tensor: torch.Tensor, colour: str) -> str:
    """The numbers if they are few, and else statistics and a chart."""
    if not text.is_readable(tensor):
        return note("This kind of tensor has no summary.")
    if contents := text.numbers(tensor):
        return f"<pre>{escape(contents)}</pre>"
    numbers = charts.real_numbers(tensor)
    finite = numbers[numbers.isfinite()]
    found = {"showing": "magnitudes"} if tensor.is_complex() else {}
    if finite.numel():
        found["mean ± std"] = f"{finite.mean():.4g} ± {finite.std(correction=0):.4g}"
        found["range"] = f"{finite.min():.4g} to {finite.max():.4g}"
    for name, where in (("zeros", numbers == 0), ("NaN", numbers.isnan()), ("infinite", numbers.isinf())):
        if count := int(where.sum()):
            found[name] = f"{count:,} of {numbers.numel():,}"
    return facts(found.items()) + charts.chart(numbers, colour)


def brief(tensor: torch.Tensor | None) -> str:
    """A tensor in a few words; nothing if it is not at hand.

    >>> brief(torch.tensor([1.0, 2.5])), brief(torch.arange(100.0))
    ('[1, 2.5]', '0 to 99')
    """
    if tensor is None or not text.is_readable(tensor) or tensor.numel() > _QUICK:
        return ""
    if (contents := text.numbers(tensor, _LISTED)) or not tensor.numel():
        return contents or "empty"
    numbers = charts.real_numbers(tensor)
    if nans := int(numbers.isnan().sum()):
        return f"{nans:,} NaN"
    return f"{'magnitudes ' * tensor.is_complex()}{numbers.min():.4g} to {numbers.max():.4g}"


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    return grid((escape(name), escape(fact)) for name, fact in pairs)


def grid(rows: Iterable[tuple[str, str]]) -> str:
    """Two columns of HTML."""
    cells = (f'<span class="nbkit-where">{left}</span><span>{right}</span>' for left, right in rows)
    return f'<div class="nbkit-facts">{"".join(cells)}</div>'


def heading(words: str) -> str:
    return f"<h5>{escape(words)}</h5>"


def note(words: str) -> str:
    return f'<div class="nbkit-where">{escape(words)}</div>'


def alert(words: str | None) -> str:
    return f'<pre class="nbkit-alert">{escape(words)}</pre>' if words else ""


def link(words: str, position: int) -> str:
    """Selects the node at this position in the program."""
    return f'<button class="nbkit-link" data-do="go_to" data-to="{position}">{escape(words)}</button>'

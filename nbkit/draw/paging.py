"""Fitting a picture to a given page: by its direction and its folds first, and then by its scale."""

from __future__ import annotations

import re
from dataclasses import replace

from nbkit.draw import dot
from nbkit.draw.fitting import fitted
from nbkit.draw.outline import Outline
from nbkit.draw.render import render
from nbkit.draw.view import View

# Smaller than this, the text under a box's name cannot be read from the back of a room.
_READABLE = 0.8
_ATTEMPTS = 3


def view_of(outline: Outline) -> View:
    page, direction = outline.options.page_size, outline.options.direction
    if page is None:
        return fitted(outline)
    ways = [direction] if direction else ["down", "right"]
    found = [_on_page(outline.with_options(replace(outline.options, direction=way)), page) for way in ways]
    return max(found, key=lambda pair: (min(pair[1], _READABLE), len(pair[0].boxes), pair[1]))[0]


def _on_page(outline: Outline, page: tuple[int, int]) -> tuple[View, float]:
    """A view, and the scale at which it fits. The estimate that chose its folds may have been too small."""
    slack = 1 / _READABLE
    for _ in range(_ATTEMPTS):
        view = fitted(outline, (page[0] * slack, page[1] * slack))
        graph = dot.to_dot(view)
        graph.attr(size="")
        (svg,) = render(graph.source, "svg")
        width, height = map(int, re.findall(rb' (?:width|height)="(\d+)"', svg)[:2])
        scale = min(page[0] / width, page[1] / height, 1.0)
        if scale >= _READABLE:
            break
        slack *= scale / _READABLE * 0.95
    return view, scale

"""Whole pictures: as DOT, as a file, and as a notebook's output."""

from __future__ import annotations

import base64
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import graphviz

from nbkit.draw import dot, text
from nbkit.draw.outline import Outline
from nbkit.draw.paging import view_of
from nbkit.draw.render import RenderError, TooSlow, image_tag, render, with_palette
from nbkit.draw.view import View
from nbkit.graph.listing import listing
from nbkit.graph.program import Program

_SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".html")
# The listing rides along with every picture, for terminals, and must not bloat a notebook.
_LISTED_LINES = 200


def to_dot(outline: Outline) -> graphviz.Digraph:
    return dot.to_dot(view_of(outline))


def to_file(outline: Outline, path: str | os.PathLike[str]) -> None:
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"A picture's file name ends in one of {', '.join(_SUFFIXES)}; got {file.name!r}.")
    view = view_of(outline)
    if suffix == ".dot":
        content = dot.to_dot(view).source.encode()
    elif suffix == ".html":
        from nbkit.draw.page import page

        view, (svg,) = rendered(view, "svg")
        content = page(view, svg.decode(), file.stem).encode()
    else:
        # Twice the pixels, for slides.
        _, (content,) = rendered(view, suffix[1:], dpi=144 if suffix == ".png" else None)
    file.write_bytes(content)


def mimebundle(program: Program, view: Callable[[], View]) -> dict[str, str]:
    """SVG for notebooks, PNG for GitHub, and the listing for terminals."""
    bundle = {"text/plain": _short_listing(program)}
    try:
        _, (svg, png) = rendered(view(), "svg", "png", dpi=72)
    except Exception as error:
        why = error if isinstance(error, RenderError) else f"nbkit could not draw this graph: {error!r}."
        warnings.warn(f"{why} Showing the listing instead of the picture.", stacklevel=2)
        return bundle
    bundle["text/html"] = image_tag(svg, f"A graph of {text.count(len(program.shown), 'node')}")
    bundle["image/png"] = base64.b64encode(with_palette(png)).decode()
    return bundle


def rendered(view: View, *formats: str, dpi: int | None = None) -> tuple[View, list[bytes]]:
    """Render a view or, if that takes too long, a coarser one that says so."""

    def attempt(view: View, note: str = "") -> tuple[View, list[bytes]]:
        graph = dot.to_dot(view, note)
        if dpi is not None:
            graph.attr(dpi=str(dpi))
        return view, render(graph.source, *formats)

    try:
        return attempt(view)
    except TooSlow as error:
        coarse = view_of(
            view.outline.with_options(replace(view.outline.options, depth=None, parameters=False))
        )
        if len(coarse.boxes) >= len(view.boxes):
            raise
        return attempt(coarse, f"{error} This is a coarser picture.")


def _short_listing(program: Program) -> str:
    hidden = len(program.shown) - _LISTED_LINES
    if hidden <= 0:
        return listing(program)
    start = listing(program.but(nodes=program.shown[:_LISTED_LINES]))
    return f"{start}\n... and {hidden:,} more nodes; `print(graph)` lists them all"

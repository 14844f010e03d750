"""The table that `%workspace` shows."""

from __future__ import annotations

import html
from dataclasses import dataclass

import torch

from nbkit.api import workspaces
from nbkit.graph.errors import NOTHING_RECORDED
from nbkit.graph.live import has_no_value
from nbkit.graph.node import Value, dtype_text, shape_text
from nbkit.observe.trace import Trace
from nbkit.record import modes

_HEADINGS = ("name", "shape", "dtype", "summary", "origin")


@dataclass(frozen=True)
class Overview:
    title: str
    rows: list[tuple[str, ...]]

    def __repr__(self) -> str:
        table = [_HEADINGS, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in table)
        return "\n".join([self.title, *lines])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
                + "</tr>"
            )

        table = row(_HEADINGS, "th") + "".join(row(cells, "td") for cells in self.rows) if self.rows else ""
        return f"<p>{html.escape(self.title)}</p><table>{table}</table>"


def of_workspace(inner: bool = False) -> Overview:
    with modes.paused():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        values = recording.named()
        if inner:
            values |= {a: v for a, v in recording.program().addresses.all().items() if a not in values}
        rows = [
            (
                name,
                shape_text(value.shape),
                dtype_text(value.dtype),
                _summary(value, recording.trace),
                value.site.quote(),
            )
            for name, value in values.items()
        ]
    name = workspaces.current().name
    others = ", ".join(other for other in workspaces.named if other != name)
    title = f"Workspace {name}: {len(recording.nodes)} nodes, mode {modes.get_mode()}."
    title += f" Others: {others}." if others else ""
    return Overview(title if recording.nodes else f"{title} {NOTHING_RECORDED}", rows)  # type: ignore[arg-type]


def _summary(value: Value, trace: Trace) -> str:
    tensor = trace.tensor(value)
    if tensor is None:
        return (
            "placeholder"
            if value.live and value.placeholder
            else "not computed"
            if has_no_value(value.tracked.ref())
            else "not kept"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.numel() == 0:
        return ""
    numbers = (tensor.abs() if tensor.is_complex() else tensor).detach().float()
    if numbers.numel() == 1:
        return f"{numbers.item():.4g}"
    if nans := int(numbers.isnan().sum()):
        return f"{nans} NaN"
    return f"mean {numbers.mean():.3g}, {numbers.min():.3g} to {numbers.max():.3g}"

"""The table that `%workspace` shows."""

from __future__ import annotations

import html
from dataclasses import dataclass

import torch

from nbkit.api import workspaces
from nbkit.api.recall import at_hand
from nbkit.graph.errors import NOTHING_RECORDED
from nbkit.graph.live import has_no_value
from nbkit.graph.node import Value, dtype_text, shape_text
from nbkit.record import modes
from nbkit.record.outdated import outdated_values

_HEADINGS = ("name", "shape", "dtype", "summary", "origin", "outdated")


@dataclass(frozen=True)
class Overview:
    title: str
    # The headings, then a row for each value.
    table: list[tuple[str, ...]]

    def __repr__(self) -> str:
        table = self.table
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

        table = "".join(row(cells, "td" if number else "th") for number, cells in enumerate(self.table))
        return f"<p>{html.escape(self.title)}</p><table>{table}</table>"


def of_workspace(inner: bool = False) -> Overview:
    """With `inner`, the outputs of modules and the variables of functions too."""
    with modes.paused():
        workspaces.read_variables()
        recording = workspaces.recording_of()
        tensors = {name: (value, recording.trace.tensor(value)) for name, value in recording.named().items()}
        if inner:
            program = recording.program()
            for address, located in program.addresses.all().items():
                tensors.setdefault(address, (located.value, at_hand(program, located)))
        marks = outdated_values(recording, recording.nodes)
        rows = [
            (
                name,
                shape_text(value.shape),
                dtype_text(value.dtype),
                _summary(value, tensor),
                value.site.quote(),
                str(marks.get(value.tracked, "")),
            )
            for name, (value, tensor) in tensors.items()
        ]
    name = workspaces.current().name
    others = ", ".join(other for other in workspaces.named if other != name)
    title = f"Workspace {name}: {len(recording.nodes)} nodes, mode {modes.get_mode()}."
    title += f" Others: {others}." if others else ""
    width = len(_HEADINGS) - (not any(row[-1] for row in rows))
    table = [row[:width] for row in (_HEADINGS, *rows)] if rows else []
    return Overview(title if recording.nodes else f"{title} {NOTHING_RECORDED}", table)


def _summary(value: Value, tensor: torch.Tensor | None) -> str:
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

"""Shading boxes by what they cost."""

from __future__ import annotations

from collections import defaultdict

from nbkit.draw import style
from nbkit.draw.labels import Label
from nbkit.draw.view import Box, View
from nbkit.observe.costs import Cost, bytes_text, flops_text, seconds_text


class Shading:
    """A box has the cost of all that it stands for: what is folded in it, and its repeats."""

    def __init__(self, view: View) -> None:
        costs = view.outline.notes.costs
        by_box = defaultdict(list)
        for node, box in view.box_of.items():
            if node in costs:
                by_box[box].append(costs[node])
        totals = {box: Cost.total(parts) for box, parts in by_box.items()}
        self._amounts: dict[Box, float]
        if view.outline.options.color == "memory":
            self._amounts = {box: cost.bytes + cost.state_bytes for box, cost in totals.items()}
            self._title, self._text = "Memory of new results", lambda amount: bytes_text(round(amount))
        elif any(cost.seconds is not None for cost in totals.values()):
            self._amounts = {box: cost.seconds or 0.0 for box, cost in totals.items()}
            has_backward = any(cost.backward_seconds for cost in totals.values())
            self._title, self._text = "Time" + ", forward and backward" * has_backward, seconds_text
        else:
            self._amounts = {box: cost.flops for box, cost in totals.items()}
            self._title = "FLOPs, since a graph with no values has no time"
            self._text = lambda amount: flops_text(round(amount))
        self._most, self._all = max(self._amounts.values(), default=0), sum(self._amounts.values())

    def shade(self, box: Box, label: Label) -> None:
        amount = self._amounts.get(box, 0)
        label.fill = style.SHADES[round(amount / self._most * (len(style.SHADES) - 1)) if amount else 0]
        if amount:
            label.rows.append(("cost", f"{self._text(amount)}  ·  {amount / self._all:.0%}"))

    def legend(self) -> str:
        """The cells of a table's row."""
        swatches = "".join(f'<td bgcolor="{shade}" width="18"> </td>' for shade in style.SHADES)
        ends = f"{self._title}: {self._text(self._all)} in all", self._text(self._most)
        return f"<td>{ends[0]}     0 </td>{swatches}<td> {ends[1]}</td>"

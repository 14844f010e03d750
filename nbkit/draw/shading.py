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
        box = None
        for node in view.outline.program.nodes:
            is_drawn = node in view.outline.position
            box = view.box_of[node] if is_drawn else box
            # Plumbing that is left out counts with the op before it.
            if node in costs and box is not None and (is_drawn or node in view.outline.bypassed):
                by_box[box].append(costs[node])
        totals = {box: Cost.total(parts) for box, parts in by_box.items()}
        self._amounts: dict[Box, float]
        if view.outline.options.color == "memory":
            self._amounts = {box: cost.bytes + cost.state_bytes for box, cost in totals.items()}
            has_state = any(cost.state_bytes for cost in totals.values())
            self._title = "Memory of new results" + " and the optimizer's state" * has_state
            self._text = lambda amount: bytes_text(round(amount))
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
        if amount > self._most / 2:
            # The usual tones are too pale on a strong shade.
            label.rows = [("cost" if tone == "detail" else tone, row) for tone, row in label.rows]
        if amount:
            label.rows.append(("cost", f"{self._text(amount)}  ·  {amount / self._all:.0%}"))

    def legend(self) -> str:
        """The rows of a table."""
        swatches = "".join(f'<td bgcolor="{shade}" width="18"></td>' for shade in style.SHADES)
        top = f'<td width="6"></td><td align="left">{self._text(self._most)}</td>'
        scale = f'<tr><td width="16">0</td>{swatches}{top}</tr>'
        return (
            f'<tr><td align="left">{self._title}: {self._text(self._all)} in all</td></tr>'
            f'<tr><td><table border="0" cellspacing="0" align="left" fixedsize="true" width="200" height="20">'
            f"{scale}</table></td></tr>"
        )

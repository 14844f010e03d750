"""What `Graph.cost` returns: costs added up by line, module or op, as text and as a table with bars."""

from __future__ import annotations

import html
import os
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch

from nbkit.graph.node import Kind, Node
from nbkit.graph.ops import Family, is_a, plain
from nbkit.observe.costs import Cost, bytes_text, flops_text, seconds_text
from nbkit.observe.ledger import Use
from nbkit.replay.costing import Measurement

_ROWS = 15
_NAME_WIDTH, _BAR_WIDTH, _TEXT_WIDTH = 56, 10, 120
_NAMED_OPS, _NAMED_HOLDERS = 10, 3
# In a narrow column the code of a line matters more than the name of its function.
_FUNCTION = re.compile(r"(?<=\d), in \S+:")
_CHECKPOINT = os.path.join("torch", "utils", "checkpoint.py")


def _module(node: Node) -> str:
    if node.kind is Kind.UPDATE and isinstance(node.args[0], torch.optim.Optimizer):
        return f"(optimizer.{node.op})"
    return node.module or ("(no module)" if node.kind is Kind.OP else f"({node.op})")


GROUPINGS: dict[str, Callable[[Node], str]] = {
    "line": lambda node: node.site.quote(),
    "module": _module,
    "op": plain,
}


@dataclass
class Row(Cost):
    """The cost of one line, module or op."""

    name: str = ""
    # How many nodes it covers.
    calls: int = 0


class _Column(NamedTuple):
    title: str
    amount: Callable[[Cost], float | None]
    text: Callable[..., str]
    # Translucent, so that it suits a light page and a dark one.
    colour: str

    def cell(self, cost: Cost) -> str:
        amount = self.amount(cost)
        return self.text(amount) if amount else "-"


_TIME = _Column("time", lambda cost: cost.seconds, seconds_text, "#e8820c66")
_FORWARD = _Column("forward", lambda cost: cost.forward_seconds, seconds_text, "")
_BACKWARD = _Column("backward", lambda cost: cost.backward_seconds, seconds_text, "")
_FLOPS = _Column("FLOPs", lambda cost: cost.flops, flops_text, "#2f86eb55")
_RESULTS = _Column("results", lambda cost: cost.bytes, bytes_text, "#2fa35255")
_SAVED = _Column("saved", lambda cost: cost.saved_bytes, bytes_text, "#b564d855")
_STATE = _Column("state", lambda cost: cost.state_bytes, bytes_text, "")


class CostTable:
    """`rows` has every row, dearest first, and `total` their sum. `alive` is what makes up `peak_bytes`.

    >>> import torch, nbkit
    >>> table = nbkit.trace(lambda x: (x @ x).relu(), torch.ones(8, 8), mode="graph").cost(by="op")
    >>> [(row.name, row.flops, row.bytes) for row in table.rows]
    [('matmul', 1024, 256), ('relu', 0, 256)]
    """

    def __init__(self, measurement: Measurement, by: str) -> None:
        groups: dict[str, list[Cost]] = defaultdict(list)
        for node, cost in measurement.costs.items():
            groups[GROUPINGS[by](node)].append(cost)
        self.by = by
        self.rows = [_row(name, costs) for name, costs in groups.items()]
        self.rows.sort(
            key=lambda row: (row.seconds or 0, row.flops, row.bytes + row.state_bytes), reverse=True
        )
        self.total = _row("total", list(measurement.costs.values()))
        self.peak_bytes, self.alive = measurement.peak.bytes, measurement.peak.alive
        self.without_formula = list(dict.fromkeys(map(plain, _dearest_first(measurement))))
        # Text only from here on: a node would keep its graph's tensors alive.
        self._peak, self._notes = _peak_lines(measurement, by), self._notes_on(measurement)

    def _headline(self) -> str:
        total = self.total
        time = "not run" if total.seconds is None else seconds_text(total.seconds)
        flops = f"{flops_text(total.flops)}{'' if total.flops >= 1000 else ' '}FLOPs, " if total.flops else ""
        return f"Cost by {self.by}: {time}, {flops}{bytes_text(self.peak_bytes)} at the peak"

    def _notes_on(self, measurement: Measurement) -> list[str]:
        nodes = measurement.costs
        if measurement.rounds:
            notes = [f"Times are medians of {measurement.rounds} trials after a warm-up."]
        else:
            notes = [
                "Nothing was run or allocated: this is worked out from shapes. Immediate mode gives times."
            ]
        if ops := self.without_formula:
            more = f" and {len(ops) - _NAMED_OPS} more" if len(ops) > _NAMED_OPS else ""
            notes.append(
                f"torch has no FLOP formula for {', '.join(ops[:_NAMED_OPS])}{more}; they count as 0."
            )
        if any(frame.file.endswith(_CHECKPOINT) for site in {n.site for n in nodes} for frame in site.frames):
            notes.append(
                "This is the cost without checkpointing: a replay keeps what a checkpoint would compute again."
            )
        if not measurement.rounds and any(is_a(node, Family.RECURRENT) for node in nodes):
            notes.append(
                "A recurrent layer's kernel keeps a workspace that shapes do not tell, so the peak is too low."
            )
        if measurement.assumed:
            notes.append(
                f"This is the recorded path. Python would now read another value at {measurement.assumed[0]}"
            )
        if self.by == "line" and self.rows:
            modules = {
                node.module for node in nodes if node.module and node.site.quote() == self.rows[0].name
            }
            if len(modules) > 1:
                notes.append(f"The first line runs {len(modules)} modules, which `--by module` tells apart.")
        return notes

    def _columns(self) -> list[_Column]:
        times = [_TIME, _FORWARD, _BACKWARD] if self.total.backward_seconds else [_TIME]
        return [column for column in (*times, _FLOPS, _RESULTS, _SAVED, _STATE) if column.amount(self.total)]

    def _shown(self) -> list[Row]:
        if len(self.rows) <= _ROWS:
            return self.rows
        rest = self.rows[_ROWS - 1 :]
        more = _row(f"{len(rest)} more, all in `.rows`", list(rest))
        more.calls = sum(row.calls for row in rest)
        return [*self.rows[: _ROWS - 1], more]

    def __str__(self) -> str:
        if not self.rows:
            return "This graph computes nothing, so it costs nothing."
        columns, shown = self._columns(), self._shown()
        names = [_cut(_FUNCTION.sub(":", row.name, 1), _NAME_WIDTH) for row in shown]
        width = max(map(len, [self.by, *names]))
        grid = [["ops", *(column.title for column in columns)]]
        grid += [[str(row.calls), *(column.cell(row) for column in columns)] for row in shown]
        widths = [max(map(len, cells)) + 2 for cells in zip(*grid)]
        shares = [_share(columns[0], row, self.total) if columns else 0 for row in shown]
        bars = [f"{share:5.0%} {'█' * round(share * _BAR_WIDTH)}" for share in shares]
        table = [
            f"{name:{width}}{''.join(map(str.rjust, cells, widths))}{bar}"
            for name, cells, bar in zip([self.by, *names], grid, ["", *bars])
        ]
        closing = [
            line
            for paragraph in (*self._peak, *self._notes)
            for line in textwrap.wrap(paragraph, _TEXT_WIDTH, subsequent_indent="    ")
        ]
        return "\n".join([self._headline(), "", *map(str.rstrip, table), "", *closing])

    __repr__ = __str__

    def _repr_html_(self) -> str | None:
        if not self.rows:
            return None
        columns = self._columns()
        titles = "".join(f'<th style="text-align:right">{column.title}</th>' for column in columns)
        rows = "".join(
            f'<tr><td style="text-align:left;font-family:monospace;max-width:44em">{html.escape(row.name)}</td>'
            f"<td>{row.calls}</td>{''.join(self._cell(column, row) for column in columns)}</tr>"
            for row in self._shown()
        )
        peak = "".join(f'<div style="white-space:pre-wrap">{_marked_up(line)}</div>' for line in self._peak)
        notes = "<br>".join(map(_marked_up, self._notes))
        return (
            f'<div><b>{self._headline()}</b><table style="margin:6px 0;table-layout:auto">'
            f'<thead><tr><th style="text-align:left">{self.by}</th><th>ops</th>{titles}</tr></thead>'
            f'<tbody>{rows}</tbody></table>{peak}<div style="opacity:.7;margin-top:6px">{notes}</div></div>'
        )

    def _cell(self, column: _Column, row: Row) -> str:
        share = f"{_share(column, row, self.total):.1%}"
        bar = (
            f"min-width:6em;background:linear-gradient(to right,{column.colour} {share},transparent {share})"
        )
        style = f"text-align:right;white-space:nowrap;{bar if column.colour else ''}"
        return f'<td style="{style}" title="{share} of the total">{column.cell(row)}</td>'


def _row(name: str, costs: list[Cost]) -> Row:
    return Row(**asdict(Cost.total(costs)), name=name, calls=len(costs))


def _marked_up(text: str) -> str:
    return re.sub("`(.+?)`", r"<code>\1</code>", html.escape(text))


def _cut(name: str, width: int) -> str:
    return name if len(name) <= width else f"{name[: width - 1]}…"


def _share(column: _Column, row: Row, total: Row) -> float:
    return (column.amount(row) or 0) / (column.amount(total) or 1)


def _dearest_first(measurement: Measurement) -> list[Node]:
    costs = measurement.costs
    return sorted(
        measurement.uncounted, key=lambda node: (costs[node].seconds, costs[node].bytes), reverse=True
    )


def _peak_lines(measurement: Measurement, by: str) -> list[str]:
    """When memory peaks, what it is used for then, and which rows made the most of it."""
    peak = measurement.peak
    device = "" if peak.device.type == "cpu" else f" on {peak.device}"
    when = f", in `{peak.node.op}` at {peak.node.source}" if peak.node else ""
    uses = ", ".join(
        f"{use} {bytes_text(size)}" for use, size in peak.alive.items() if size > peak.bytes / 1000
    )
    holders: Counter[str] = Counter()
    for block in peak.blocks:
        if block.use in (Use.RESULT, Use.SAVED) and block.node.kind is Kind.OP:
            holders[GROUPINGS[by](block.node)] += block.size
    return [
        f"Memory peaks at {bytes_text(peak.bytes)}{device}{when}.",
        f"Alive then: {uses}.",
        *(
            f"  {bytes_text(size)} made by {_cut(name, _TEXT_WIDTH - 20)}"
            for name, size in holders.most_common(_NAMED_HOLDERS)
            if size > peak.bytes / 1000
        ),
    ]

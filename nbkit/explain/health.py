"""The report on a training run: its curves, its layers, and the findings."""

from __future__ import annotations

import html
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbkit.explain.explanation import LINES, Explanation, note_lines, render, wrap
from nbkit.explain.findings.checks import Findings
from nbkit.explain.findings.loss_curve import what_changed
from nbkit.explain.findings.step_sizes import HEALTHY
from nbkit.explain.findings.training import Training, Turn
from nbkit.explain.report import Report, boxed
from nbkit.observe.vitals import Signs

_COLUMNS = ("layer", "gradient", "update/weight", "output spread", "dead or saturated")
_KEY = (
    f"gradient: its norm, which should be of a like size in all layers. update/weight: healthy {HEALTHY}. "
    "output spread: the standard deviation, healthy near 1. Dead and saturated units pass no gradient back."
)
_FEWEST_ROWS, _LINES_DRAWN = 3, 4

Lines = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class _Chart:
    title: str
    lines: Lines
    # What to give as its first and last value, if not its first and last point.
    ends: tuple[float, float] | None = None
    shares: bool = False

    def row(self, steps: Sequence[float]) -> str:
        """Its first line as text, with a character for the same steps as in every other row."""
        from nbkit.draw.chart import sparkline

        line = next(iter(self.lines.values()))
        held = [line[max(bisect_right(line, step, key=lambda point: point[0]) - 1, 0)][1] for step in steps]
        first, last = self.ends or (line[0][1], line[-1][1])
        return f"{sparkline(held)}  {first:.3g} -> {last:.3g}"


@dataclass(frozen=True)
class _Page:
    """Only text and numbers, so that a report keeps no model alive."""

    headline: str
    charts: Sequence[_Chart]
    turn: str
    marks: dict[float, str]
    # The header first.
    rows: Sequence[Sequence[str]]
    verdict: str
    blames: bool

    def text(self, full: bool = False) -> str:
        # The table says more of the layers than a line of text can.
        charts = [chart for chart in self.charts if not chart.title.endswith("by layer")]
        width, steps = max(len(chart.title) for chart in charts), [x for x, _ in charts[0].lines["loss"]]
        top = [self.headline, "", *(f"{chart.title:{width}}  {chart.row(steps)}" for chart in charts)]
        top += wrap(self.turn)
        bottom = ["", *self.verdict.splitlines()]
        room = len(self.rows) if full else max(LINES - len(top) - len(bottom) - 1, _FEWEST_ROWS + 1)
        lines = [*top, "", *_aligned(_shortened(self.rows, room)), *bottom]
        return "\n".join([*lines, "", *wrap(_KEY)] if full else lines[:LINES])

    def html(self) -> str:
        from nbkit.draw.chart import line_chart

        def row(cells: Sequence[str], tag: str) -> str:
            sides = ("left", *["right"] * (len(cells) - 1))
            style = "padding:1px 10px;text-align:"
            return "<tr>" + "".join(
                f'<{tag} style="{style}{s}">{html.escape(c)}</{tag}>' for c, s in zip(cells, sides)
            )

        # The gradient has a chart by layer.
        drawn = [chart for chart in self.charts if not chart.title.startswith("gradient norm")]
        charts = " ".join(line_chart(c.title, c.lines, marks=self.marks, shares=c.shares) for c in drawn)
        table = row(self.rows[0], "th") + "".join(row(cells, "td") for cells in self.rows[1:])
        return (
            f"<p><b>{html.escape(self.headline)}</b></p>"
            f'<div style="display:flex;flex-wrap:wrap;gap:8px;align-items:flex-start">{charts}</div>'
            f"<p>{html.escape(self.turn)}</p>"
            f'<div style="max-height:22em;overflow:auto"><table style="margin:0">{table}</table></div>'
            f'<p style="font-size:85%;opacity:.75;max-width:60em">{html.escape(_KEY)}</p>'
            f"{boxed(self.verdict, self.blames)}"
        )


def without_training(reason: str) -> Report:
    how = "Run a loop that calls `backward()` on a single number after `%immediate_on`, or call `fit` on a graph."
    return Report("\n".join([*wrap(f"There are no vital signs: {reason}."), *wrap(how)]))


def report(trainings: Sequence[Training], findings: Findings) -> Report:
    first = trainings[0]
    turned = next((training for training in trainings if training.turn), None)
    turn = turned.turn if turned else None
    guess = f"; guessing gives {first.chance:.3g}" if len(trainings) == 1 and first.chance else ""
    steps = f"{first.vitals.steps:,} step{'' if first.vitals.steps == 1 else 's'}"
    told = what_changed(turned, turn) if turned and turn else ""
    page = _Page(
        f"Training at {first.site.source}: {steps}, loss {first.start:.3g} -> {first.end:.3g}{guess}",
        _charts(trainings),
        ""
        if any(
            told in paragraph
            for explanation in findings.explanations[:1]
            for paragraph in explanation.closing
        )
        else told,
        {turn.step: f"step {turn.step:,}"} if turn else {},
        _rows(trainings),
        _verdict(findings),
        bool(findings.explanations),
    )
    others = [render(explanation, full=True) for explanation in findings.explanations]
    full = replace(page, verdict="\n\n".join(others) or page.verdict).text(full=True)
    return Report(
        page.text(), findings.explanations[0].node if findings.explanations else None, full, html=page.html
    )


def _charts(trainings: Sequence[Training]) -> list[_Chart]:
    def label(training: Training, what: str) -> str:
        return what if len(trainings) == 1 else f"{what}, line {training.site.source.line}"

    charts = []
    for training in trainings:
        guess = [
            (step, training.chance)
            for step, _ in (training.points[0], training.points[-1])
            if training.chance
        ]
        lines: Lines = {"loss": [*training.points], **({"guessing": [*guess]} if guess else {})}
        charts.append(_Chart(label(training, "loss"), lines, (training.start, training.end)))
    training = trainings[0]
    if training.rates:
        charts.append(_Chart(label(training, "learning rate"), {"rate": [*training.rates]}))
    readings = training.vitals.readings
    norms = [(r.step, math.hypot(*(signs.gradient for signs in r.layers.values()))) for r in readings]
    charts.append(_Chart(label(training, "gradient norm"), {"all layers": [*norms]}))
    names = list(readings[-1].layers)
    # The first, the last, and some evenly between them.
    shown = dict.fromkeys(
        names[round(at * (len(names) - 1) / (_LINES_DRAWN - 1))] for at in range(_LINES_DRAWN) if names
    )
    for title, attribute in (
        ("gradient", "gradient"),
        ("update/weight", "ratio"),
        ("output spread", "spread"),
        ("dead or saturated", "stuck"),
    ):
        lines = {
            name: [
                (r.step, y)
                for r in readings
                if (y := getattr(r.layers.get(name), attribute, None)) is not None
                and (r.moved or attribute != "ratio")
            ]
            for name in shown
        }
        if lines := {name: _broken_at(training.turn, line) for name, line in lines.items() if line}:
            charts.append(_Chart(f"{title} by layer", lines, shares=attribute == "stuck"))
    return charts


def _broken_at(turn: Turn | None, line: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Readings are far apart, and a line from the last healthy one would date the trouble too early."""
    at = bisect_left([step for step, _ in line], turn.step) if turn and turn.sudden else 0
    return [*line[:at], (line[at][0], math.nan), *line[at:]] if 0 < at < len(line) else line


def _rows(trainings: Sequence[Training]) -> list[Sequence[str]]:
    layers: dict[str, Signs] = {}
    step = 0
    for training in trainings:
        reading = training.latest
        step = max(step, reading.step)
        layers |= {
            name: signs for name, signs in reading.layers.items() if name not in layers or signs.update
        }
    return [
        (f"layer, at step {step:,}", *_COLUMNS[1:]),
        *(_cells(name, signs) for name, signs in layers.items()),
    ]


def _cells(name: str, signs: Signs) -> Sequence[str]:
    numbers = [
        "-" if number is None else f"{number:.2g}" for number in (signs.gradient, signs.ratio, signs.spread)
    ]
    stuck = f"{signs.stuck:.0%} {signs.stuck_as} ({signs.activation})" if signs.activation else "-"
    return name, *numbers, stuck


def _shortened(rows: Sequence[Sequence[str]], room: int) -> Sequence[Sequence[str]]:
    if len(rows) <= room:
        return rows
    last = (room - 2) // 2
    return [*rows[: room - 1 - last], (f"... {len(rows) - room + 1} more; see `--full`",), *rows[-last:]]


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(row[column]) for row in rows if len(row) > 1) for column in range(len(_COLUMNS))]
    return [
        "  ".join(
            cell.rjust(width) if at else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths))
        )
        for row in rows
    ]


def _verdict(findings: Findings) -> str:
    if not findings.explanations:
        return "\n".join(["Nothing looks wrong.", *findings.all_clear()])
    first, *others = findings.explanations
    return "\n".join([*_brief(first), *(other.as_one_more() for other in others[:2])])


def _brief(explanation: Explanation) -> list[str]:
    """The explanation without its stack and operands, which `%why` shows."""
    quoted = [(explanation.node.source, "")] if explanation.node else []
    quoted += [(clue.site.source, clue.note) for clue in explanation.clues if not clue.obvious][:2]
    width = max((len(str(frame)) for frame, _ in quoted), default=0)
    lines = [explanation.headline]
    for frame, note in quoted:
        lines += [
            f"  {frame!s:{width}}  {frame.text.strip()}",
            *note_lines(note, width + 4),
        ]
    return lines + [line for paragraph in explanation.closing for line in wrap(paragraph)]

"""The report on a training run: its curves, its layers, and the findings."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbkit.explain.findings.course import Course
from nbkit.explain.findings.flow import stuck_word
from nbkit.explain.findings.progress import what_changed
from nbkit.explain.mistakes import Findings
from nbkit.explain.report import Report
from nbkit.explain.story import LINES, Story, render, wrap
from nbkit.observe.vitals import Signs

NO_TRAINING = (
    "No training has been recorded. Run your loop after `%immediate_on`, or call `fit` on a graph.\n"
    "A loop counts once it calls `backward()` on a single number."
)
_COLUMNS = ("layer", "gradient", "update/weight", "output spread", "dead or saturated")
_KEY = (
    "gradient: its norm, which should be of a like size in all layers. update/weight: healthy near 0.001. "
    "output spread: the standard deviation, healthy near 1. Dead and saturated units pass no gradient back."
)
_FEWEST_ROWS, _LINES_DRAWN = 3, 4

Lines = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class _Chart:
    title: str
    lines: Lines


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

    def text(self, full: bool = False) -> str:
        from nbkit.draw.chart import sparkline

        # The table says more of the layers than a line of text can.
        series = [(c.title, [y for _, y in line]) for c in self.charts for line in list(c.lines.values())[:1]]
        series = [(title, numbers) for title, numbers in series if not title.endswith("by layer")]
        width = max(len(title) for title, _ in series)
        top = [self.headline, ""]
        top += [f"{title:{width}}  {sparkline(ys)}  {ys[0]:.3g} -> {ys[-1]:.3g}" for title, ys in series]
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

        charts = " ".join(line_chart(chart.title, chart.lines, marks=self.marks) for chart in self.charts)
        table = row(self.rows[0], "th") + "".join(row(cells, "td") for cells in self.rows[1:])
        return (
            f"<p><b>{html.escape(self.headline)}</b></p>"
            f'<div style="display:flex;flex-wrap:wrap;gap:8px;align-items:flex-start">{charts}</div>'
            f"<p>{html.escape(self.turn)}</p>"
            f'<div style="max-height:22em;overflow:auto"><table style="margin:0">{table}</table></div>'
            f'<p style="font-size:85%;opacity:.75;max-width:60em">{html.escape(_KEY)}</p>'
            f'<pre style="white-space:pre;overflow-x:auto">{html.escape(self.verdict)}</pre>'
        )


def report(courses: Sequence[Course], findings: Findings) -> Report:
    first = courses[0]
    turned = next((course for course in courses if course.turn), None)
    turn = turned.turn if turned else None
    guess = f"; guessing gives {first.chance:.3g}" if len(courses) == 1 and first.chance else ""
    steps = f"{first.vitals.steps:,} step{'' if first.vitals.steps == 1 else 's'}"
    told = what_changed(turned, turn) if turned and turn else ""
    page = _Page(
        f"Training at {first.site.source}: {steps}, loss {first.start:.3g} -> {first.end:.3g}{guess}",
        _charts(courses),
        ""
        if any(told in paragraph for story in findings.stories[:1] for paragraph in story.closing)
        else told,
        {turn.step: f"step {turn.step:,}"} if turn else {},
        _rows(courses),
        _verdict(findings),
    )
    others = [render(story, full=True) for story in findings.stories]
    full = replace(page, verdict="\n\n".join(others) or page.verdict).text(full=True)
    return Report(page.text(), findings.stories[0].node if findings.stories else None, full, html=page.html)


def _charts(courses: Sequence[Course]) -> list[_Chart]:
    def label(course: Course, what: str) -> str:
        return what if len(courses) == 1 else f"{what}, line {course.site.source.line}"

    charts = []
    for course in courses:
        guess = [(step, course.chance) for step, _ in (course.points[0], course.points[-1]) if course.chance]
        lines: Lines = {"loss": [*course.points], **({"guessing": [*guess]} if guess else {})}
        charts.append(_Chart(label(course, "loss"), lines))
    course = courses[0]
    if course.rates:
        charts.append(_Chart(label(course, "learning rate"), {"rate": [*course.rates]}))
    readings = course.vitals.readings
    norms = [(r.step, math.hypot(*(signs.gradient for signs in r.layers.values()))) for r in readings]
    charts.append(_Chart(label(course, "gradient norm"), {"all layers": [*norms]}))
    names = list(readings[-1].layers)
    # The first, the last, and some evenly between them.
    shown = dict.fromkeys(
        names[round(at * (len(names) - 1) / (_LINES_DRAWN - 1))] for at in range(_LINES_DRAWN) if names
    )
    for title, attribute in (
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
        if lines := {name: line for name, line in lines.items() if line}:
            charts.append(_Chart(f"{title} by layer", lines))
    return charts


def _rows(courses: Sequence[Course]) -> list[Sequence[str]]:
    layers: dict[str, Signs] = {}
    step = 0
    for course in courses:
        readings = course.vitals.readings
        # Once everything is NaN, the layers have nothing more to tell.
        readings = [
            r for r in readings if all(math.isfinite(s.gradient) for s in r.layers.values())
        ] or readings
        # The last reading may have come too late to see an update.
        reading = next((reading for reading in reversed(readings[-4:]) if reading.moved), readings[-1])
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
    stuck = (
        f"{signs.stuck:.0%} {stuck_word(signs.activation)} ({signs.activation})" if signs.activation else "-"
    )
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
    if not findings.stories:
        return "\n".join(["Nothing looks wrong.", *findings.all_clear()])
    first, *others = findings.stories
    return "\n".join(
        [*_brief(first), *(f"Also: {s.mark}, at {s.node.source}." for s in others[:2] if s.node)]
    )


def _brief(story: Story) -> list[str]:
    """The story without its stack and operands, which `%why` shows."""
    quoted = [(story.node.source, "")] if story.node else []
    quoted += [(clue.site.source, clue.note) for clue in story.clues if not clue.obvious][:2]
    width = max((len(str(frame)) for frame, _ in quoted), default=0)
    lines = [story.headline]
    for frame, note in quoted:
        lines += [
            f"  {frame!s:{width}}  {frame.text.strip()}",
            *([f"  {'':{width}}  - {note}"] if note else []),
        ]
    return lines + [line for paragraph in story.closing for line in wrap(paragraph)]

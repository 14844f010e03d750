"""A small line chart: as SVG with no script, and as one line of text.

It has no background, and its colours can be read on light and on dark.
"""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence

from nbkit.draw.render import image_tag

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 300, 160
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 292, 32, 126
_INK, _MARK = "#808890", "#e5484d"
_COLOURS = ("#2f86eb", "#e8820c", "#2fa352", "#b564d8", "#14a3b0", "#d6609a")
_BARS = "▁▂▃▄▅▆▇█"
# Positive numbers that span more than this factor are drawn on a logarithmic scale.
_WIDE = 50
_LEGEND = 46


class _Scale:
    """Maps numbers to the range from 0 to 1."""

    def __init__(self, numbers: Sequence[float], may_log: bool = True) -> None:
        finite = [number for number in numbers if math.isfinite(number)] or [0.0]
        self.low, self.high = min(finite), max(finite)
        smallest = min((number for number in finite if number > 0), default=math.inf)
        self.log = may_log and self.low >= 0 and self.high > _WIDE * smallest
        if self.log:
            self.low = smallest

    def __call__(self, number: float) -> float:
        if math.isclose(self.low, self.high):
            return 0.5
        if self.log:
            low = math.log(self.low)
            return (math.log(max(number, self.low)) - low) / (math.log(self.high) - low)
        return (number - self.low) / (self.high - self.low)


def line_chart(
    title: str,
    lines: Mapping[str, Points],
    across: str = "step",
    marks: Mapping[float, str] | None = None,
    shares: bool = False,
) -> str:
    """An `<img>` with a line for each name. `marks` are labelled upright lines, by their position.

    With `shares`, the numbers are drawn from 0% to 100%.
    """
    points = [point for line in lines.values() for point in line]
    x_scale = _Scale([x for x, _ in points], may_log=False)
    y_scale = _Scale([0, 1] if shares else [y for _, y in points])

    def x_of(x: float) -> float:
        return round(_LEFT + x_scale(x) * (_RIGHT - _LEFT), 1)

    def y_of(y: float) -> float:
        return round(_BOTTOM - y_scale(y) * (_BOTTOM - _TOP), 1)

    parts = [
        _text(4, 12, title + (" (log scale)" if y_scale.log else ""), 'font-weight="bold"'),
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="{_INK}" opacity=".6"/>',
        *(
            _text(_LEFT - 4, y_of(y) + 3, f"{y:.0%}" if shares else f"{y:.3g}", 'text-anchor="end"')
            for y in {y_scale.low, y_scale.high}
        ),
        _text(_LEFT, _BOTTOM + 12, f"{x_scale.low:,.0f}"),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 12, across, 'text-anchor="middle"'),
        _text(_RIGHT, _BOTTOM + 12, f"{x_scale.high:,.0f}", 'text-anchor="end"'),
    ]
    for x, label in (marks or {}).items():
        at = min(max(x_of(x), _LEFT), _RIGHT)
        side = 'text-anchor="end" dx="-3"' if x_scale(x) > 0.5 else 'dx="3"'
        parts.append(f'<path d="M{at} {_TOP - 10}V{_BOTTOM}" stroke="{_MARK}" stroke-dasharray="3 2"/>')
        parts.append(_text(at, _TOP - 4, label, side, _MARK))
    legend = []
    for index, (name, line) in enumerate(lines.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        path, pen_down = "", False
        for x, y in line:
            if math.isfinite(y):
                # With round caps, `h0` draws a point that has no neighbours.
                path += f"L{x_of(x)} {y_of(y)}" if pen_down else f"M{x_of(x)} {y_of(y)}h0"
            pen_down = math.isfinite(y)
        style = 'fill="none" stroke-width="1.6" stroke-linecap="round" stroke-linejoin="round"'
        parts.append(f'<path d="{path}" stroke="{colour}" {style}/>')
        room = max(_LEGEND // len(lines), 4)
        short = name if len(name) <= room else f"…{name[1 - room :]}"
        legend.append(f'<tspan fill="{colour}" dx="6">{html.escape(short)}</tspan>')
    if len(lines) > 1:
        parts.append(f'<text x="0" y="{_HEIGHT - 6}">{"".join(legend)}</text>')
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="10">'
    return image_tag(f"{svg}{''.join(parts)}</svg>".encode(), f"{title}, by {across}")


def _text(x: float, y: float, text: str, attributes: str = "", colour: str = _INK) -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}" {attributes}>{html.escape(text)}</text>'


def sparkline(numbers: Sequence[float], width: int = 40) -> str:
    """The same for a terminal, in at most `width` characters. `!` stands for NaN or an infinity.

    >>> sparkline([8, 4, 2, 1, float("nan")])
    '█▄▂▁!'
    """
    count = min(len(numbers), width)
    groups = [numbers[at * len(numbers) // count : (at + 1) * len(numbers) // count] for at in range(count)]
    means = [sum(group) / len(group) for group in groups]
    scale = _Scale(means)
    return "".join(_BARS[round(scale(m) * (len(_BARS) - 1))] if math.isfinite(m) else "!" for m in means)

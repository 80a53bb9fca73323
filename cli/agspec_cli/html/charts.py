"""Charts as inline SVG, with sizes in pixels. The names of bars and series are escaped, since they come from logs."""

import math
from collections.abc import Mapping, Sequence
from html import escape

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#000000")
MAX_SERIES = len(_COLOURS)
_WIDTH = 720
_HEIGHT = 300
_LEFT = 56
_TOP = 16
_BOTTOM = 44
_RIGHT = 20

Point = tuple[float, float]


def bars(values: Mapping[str, float], unit: str) -> str:
    """Returns a bar chart, in which the first bar is highlighted."""
    scale = 470 / max(values.values())
    rows = [
        f'<text x="170" y="{28 * row + 19}" text-anchor="end">{escape(label)}</text>'
        f'<rect x="180" y="{28 * row + 4}" width="{value * scale:.1f}" height="20" '
        f'fill="{"#a9b4bf" if row else _COLOURS[0]}"/>'
        f'<text x="{186 + value * scale:.1f}" y="{28 * row + 19}">{value:.2f}{unit}</text>'
        for row, (label, value) in enumerate(values.items())
    ]
    return _svg(rows, 28 * len(values))


def lines(series: Mapping[str, Sequence[Point]], x_title: str, y_title: str, marks: Mapping[str, float]) -> str:
    """Returns a line chart. `marks` puts a dashed line at an x value, in the colour of the series that it names."""
    points = [point for each in series.values() for point in each]
    x_ticks = _ticks(max(2, *(x for x, _ in points)))
    y_ticks = _ticks(max(0.1, *(y for _, y in points)))
    floor = _HEIGHT - _BOTTOM

    def left(x: float) -> str:
        return f"{_LEFT + x / x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def top(y: float) -> str:
        return f"{floor - y / y_ticks[-1] * (floor - _TOP):.1f}"

    parts = [
        f'<path d="M{_LEFT} {top(y)}H{_WIDTH - _RIGHT}" stroke="#e1e5e9"/>'
        f'<text x="{_LEFT - 8}" y="{top(y)}" dy="4" text-anchor="end">{y:g}</text>'
        for y in y_ticks
    ]
    parts += [f'<text x="{left(x)}" y="{floor + 18}" text-anchor="middle">{x:g}</text>' for x in x_ticks if x % 1 == 0]
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{x_title}</text>')
    parts.append(f'<text transform="translate(14 {floor / 2}) rotate(-90)" text-anchor="middle">{y_title}</text>')
    legend = []
    for (label, each), colour in zip(series.items(), _COLOURS, strict=False):
        path = " ".join(f"{left(x)},{top(y)}" for x, y in each)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{left(x)}" cy="{top(y)}" r="2.5" fill="{colour}"/>' for x, y in each]
        if label in marks:
            parts.append(f'<path d="M{left(marks[label])} {_TOP}V{floor}" stroke="{colour}" stroke-dasharray="5 4"/>')
        legend.append(f'<span><b style="color:{colour}">●</b> {escape(label)}</span>')
    return _svg(parts, _HEIGHT) + f'<p class="legend">{"".join(legend)}</p>'


def _ticks(highest: float) -> list[float]:
    power = 10 ** math.floor(math.log10(highest / 5))
    stride = next(power * factor for factor in (1, 2, 5, 10) if highest / (power * factor) <= 7)
    return [round(stride * number, 6) for number in range(math.ceil(highest / stride) + 1)]


def _svg(parts: Sequence[str], height: int) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img">{"".join(parts)}</svg>'

"""gain_chart.py RESULTS: print the README's chart as SVG, from the JSON line that `make bench-replay` prints."""

import json
import sys
from pathlib import Path

# Each bar has a label, its column in the results, and a colour.
BARS = (
    ("vLLM's suffix drafter, tuned", "no history: peer, tuned", "#a9b4bf"),
    ("AgSpec", "no history: adaptive", "#0072b2"),
    ("AgSpec --share", "no history, shared", "#56b4e9"),
)
LOADS = ("Light load", "Under load")
ROW_HEIGHT = 28
BAR_LEFT = 230
PIXELS_PER_UNIT = 130  # A speed-up of 1 gets a bar this long.


def chart(speedups: dict[str, list[float]]) -> str:
    parts = ['<text x="12" y="24" font-weight="bold">Modelled speed-up over plain vLLM, on the first day</text>']
    top = ROW_HEIGHT + 8
    for number, load in enumerate(LOADS):
        parts.append(f'<text x="12" y="{top + 19}" font-weight="bold">{load}</text>')
        for label, column, colour in BARS:
            top += ROW_HEIGHT
            speedup = speedups[column][number]
            width = round(speedup * PIXELS_PER_UNIT)
            parts += [
                f'<text x="{BAR_LEFT - 10}" y="{top + 15}" text-anchor="end">{label}</text>',
                f'<rect x="{BAR_LEFT}" y="{top}" width="{width}" height="20" fill="{colour}"/>',
                f'<text x="{BAR_LEFT + width + 8}" y="{top + 15}">{speedup:.2f}&#215;</text>',
            ]
        top += ROW_HEIGHT
    size = f'width="730" height="{top + 4}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(chart(json.loads(Path(sys.argv[1]).read_bytes())["geometric_mean"]))

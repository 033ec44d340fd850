"""Draws the `peers` figures that --json wrote.

usage: python -m benchmarks.chart FIGURES.json > docs/peers.svg
"""

import json
import sys
from html import escape
from pathlib import Path

ROW, LABELS, BARS = 30, 330, 330


def draw(rates: dict[str, float]) -> str:
    height, longest = ROW * (len(rates) + 1) + 16, max(rates.values())
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABELS}" y="24" font-weight="bold">Photos a second</text>',
    ]
    for number, (name, rate) in enumerate(sorted(rates.items(), key=lambda pair: -pair[1]), 1):
        top, width = number * ROW + 8, round(BARS * rate / longest)
        colour = "#0f766e" if name.startswith("twinlens") else "#a8a29e"
        shapes += [
            f'<text x="{LABELS - 10}" y="{top + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{width}" height="22" fill="{colour}"/>',
            f'<text x="{LABELS + width + 8}" y="{top + 16}">{rate:.1f}</text>',
        ]
    size = f'width="{LABELS + BARS + 60}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
            *shapes,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    print(
        draw({row["server"]: row["images/s"] for row in json.loads(Path(sys.argv[1]).read_text())["peers"]})
    )

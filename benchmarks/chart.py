"""The results as an SVG bar chart: one panel, with a linear scale of its own, for each measure that has a peer."""

import math
from collections.abc import Iterator
from html import escape

from benchmarks.contenders import CONTENDERS
from benchmarks.figures import Figure
from benchmarks.table import shown

WIDTH = 760
MARGIN = 16
LINE = 22
BARS_LEFT = 160
LONGEST_BAR = 460
OURS_COLOUR = "#1f6feb"
PEER_COLOUR = "#9aa4af"


def render(groups: list[list[Figure]]) -> str:
    elements = []
    top = MARGIN
    for figures in groups:
        if not all(CONTENDERS[figure.contender].is_ours for figure in figures):
            elements += _panel(figures, top)
            top += (len(figures) + 1) * LINE + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" viewBox="0 0 {WIDTH} {top}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328">',
            # A background of its own keeps it legible on a dark page.
            '<rect width="100%" height="100%" fill="white"/>',
            *elements,
            "</svg>\n",
        ]
    )


def _panel(figures: list[Figure], top: int) -> Iterator[str]:
    measure = figures[0].measure
    title = f"{measure.title} ({'more' if measure.more_is_better else 'less'} is better)"
    yield f'<text x="{MARGIN}" y="{top + 13}" font-weight="bold">{escape(title)}</text>'
    lengths = [figure.median if math.isfinite(figure.median) else 0 for figure in figures]
    for line, (figure, length) in enumerate(zip(figures, lengths, strict=True), start=1):
        contender = CONTENDERS[figure.contender]
        y = top + line * LINE
        width = max(1, round(LONGEST_BAR * length / max(lengths))) if length else 0
        colour = OURS_COLOUR if contender.is_ours else PEER_COLOUR
        yield f'<text x="{BARS_LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(contender.label)}</text>'
        yield f'<rect x="{BARS_LEFT}" y="{y}" width="{width}" height="{LINE - 5}" fill="{colour}"/>'
        yield f'<text x="{BARS_LEFT + width + 6}" y="{y + 13}">{escape(shown(figure))}</text>'

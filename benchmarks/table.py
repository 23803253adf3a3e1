"""The results as Markdown: with their targets for the terminal, and without for the docs."""

import math
from collections.abc import Iterable, Iterator
from itertools import compress

from benchmarks.contenders import CONTENDERS, named
from benchmarks.figures import Figure, Measure

#: A comparison marks what is worse by more than this.
TOLERANCE = 0.1


def verdicts(groups: list[list[Figure]]) -> str:
    """Everything that is known of each figure, for the terminal."""
    lines = ["| measure | contender | median (range) | ratio | target | notes |", "|---|---|--:|--:|---|---|"]
    for title, figure, ratio in _entries(groups):
        contender, notes = named(figure.contender), "; ".join(filter(None, [figure.caveat, figure.note]))
        verdict = _judge(figure, ratio) if contender.is_ours else ""
        lines.append(_line([title, contender.label, _spread(figure), _ratio(ratio), verdict, notes]))
    return "\n".join(lines)


def for_docs(sections: dict[str, list[list[Figure]]]) -> str:
    """A table under each heading that has figures, and the contenders' settings."""
    parts = [f"## {heading}\n\n{_docs_table(groups)}" for heading, groups in sections.items() if groups]
    present = {figure.contender for groups in sections.values() for figures in groups for figure in figures}
    settings = [f"- **{each.label}**: {each.settings}." for each in CONTENDERS.values() if each.name in present]
    return "\n\n".join([*parts, "## Contenders", "\n".join(settings)]) + "\n"


def _docs_table(groups: list[list[Figure]]) -> str:
    head = [["measure", "contender", "figure", "ratio", "notes"], ["---", "---", "--:", "--:", "---"]]
    rows = [
        [title, named(figure.contender).label, shown(figure), _ratio(ratio), figure.caveat]
        for title, figure, ratio in _entries(groups)
    ]
    used = [any(column) for column in zip(*rows, strict=True)]
    return "\n".join(_line(compress(row, used)) for row in head + rows)


def _entries(groups: list[list[Figure]]) -> Iterator[tuple[str, Figure, float | None]]:
    """Each figure, after its measure's title if it is the first, and with its ratio to the best peer if it is ours."""
    for figures in groups:
        best_peer = _best_peer(figures)
        for position, figure in enumerate(figures):
            ratio = figure.median / best_peer if best_peer and named(figure.contender).is_ours else None
            yield "" if position else figure.measure.title, figure, ratio


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _ratio(ratio: float | None) -> str:
    return quantity(ratio, "x") if ratio is not None and math.isfinite(ratio) else ""


def compare(groups: list[list[Figure]]) -> str:
    """Each of our figures beside the same at another revision. Empty if there are none."""
    lines = []
    for figures in groups:
        by_name = {figure.contender: figure for figure in figures}
        for then in figures:
            name, _, revision = then.contender.partition("@")
            if revision and (now := by_name.get(name)):
                cells = now.measure.title, named(name).label, _spread(now), revision, _spread(then), _change(now, then)
                lines.append(_line(cells))
    head = ["| measure | contender | now | revision | then | change |", "|---|---|--:|---|--:|---|"]
    return "\n".join([*head, *lines]) if lines else ""


def _change(now: Figure, then: Figure) -> str:
    if now.median == then.median:
        return "none"
    worse = (now.median < then.median) == now.measure.more_is_better
    size = abs(now.median / then.median - 1) if 0 < then.median < math.inf else math.inf
    text = f"{f'{size:.0%} ' if math.isfinite(size) else ''}{'worse' if worse else 'better'}"
    return f"**{text}**" if worse and size > TOLERANCE else text


def shown(figure: Figure) -> str:
    return quantity(figure.median, figure.measure.unit) if math.isfinite(figure.median) else figure.measure.never


def quantity(value: float, unit: str) -> str:
    return f"{_number(value)} {unit}"


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "never"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(figure: Figure) -> str:
    median = shown(figure)
    low, high = min(figure.values), max(figure.values)
    return median if low == high else f"{median} ({_number(low)} to {_number(high)})"


def _best_peer(figures: list[Figure]) -> float | None:
    medians = [figure.median for figure in figures if not CONTENDERS[figure.contender].is_ours]
    best = max if figures[0].measure.more_is_better else min
    return best((median for median in medians if 0 < median < math.inf), default=None)


def _judge(figure: Figure, ratio: float | None) -> str:
    measure = figure.measure
    bounds = (measure.target, figure.median, measure.unit), (measure.ratio_target, ratio, "x")
    return "; ".join(_verdict(measure, *bound) for bound in bounds if bound[0] is not None)


def _verdict(measure: Measure, target: float, value: float | None, unit: str) -> str:
    bound = f"{'≥' if measure.more_is_better else '≤'} {quantity(target, unit)}"
    if value is None:
        return f"{bound}: no peer measured"
    met = value >= target if measure.more_is_better else value <= target
    return f"{bound}: {'met' if met else '**missed**'}"

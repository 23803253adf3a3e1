"""The results as Markdown."""

import math

from benchmarks.contenders import CONTENDERS, named
from benchmarks.figures import Figure, Measure
from benchmarks.load import PROCESSES

#: A comparison marks what is worse by more than this.
TOLERANCE = 0.1

METHOD = f"""\
Each contender has {PROCESSES} worker processes (8 threads each, for Dramatiq) and fresh servers on loopback. The
broker is Redis, without persistence, unless stated. Lateness is the time in the job's body less its scheduled time;
"never" means that more than a tenth of the passes did not run. Every contender's chains have phases scattered at
random over the period: ours by `jitter`, the peers' by their start times. A load is held if 99% of its passes run
with a p99 lateness under 1 s (2 s for chains at 5 s), over a 5 s window. So short a window flatters a contender
that is slowly falling behind. Ratios compare our median with the best peer's."""


def render(groups: list[list[Figure]]) -> str:
    lines = ["| measure | contender | median (range) | ratio | target | notes |", "|---|---|--:|--:|---|---|"]
    for figures in groups:
        best_peer = _best_peer(figures)
        for position, figure in enumerate(figures):
            contender = CONTENDERS[figure.contender]
            ratio, verdict = _judge(figure, best_peer) if contender.is_ours else ("", "")
            title = "" if position else figure.measure.title
            lines.append(f"| {title} | {contender.label} | {_spread(figure)} | {ratio} | {verdict} | {figure.note} |")
    present = {figure.contender for figures in groups for figure in figures}
    settings = [f"- **{each.label}**: {each.settings}." for each in CONTENDERS.values() if each.name in present]
    return "\n".join([*lines, "", METHOD, "", *settings])


def compare(groups: list[list[Figure]]) -> str:
    """Each of our figures beside the same at another revision. Empty if there are none."""
    lines = []
    for figures in groups:
        by_name = {figure.contender: figure for figure in figures}
        for then in figures:
            name, _, revision = then.contender.partition("@")
            if revision and (now := by_name.get(name)):
                cells = now.measure.title, named(name).label, _spread(now), revision, _spread(then), _change(now, then)
                lines.append(f"| {' | '.join(cells)} |")
    head = ["| measure | contender | now | revision | then | change |", "|---|---|--:|---|--:|---|"]
    return "\n".join([*head, *lines]) if lines else ""


def _change(now: Figure, then: Figure) -> str:
    if now.median == then.median:
        return "none"
    worse = (now.median < then.median) == now.measure.more_is_better
    size = abs(now.median / then.median - 1) if 0 < then.median < math.inf else math.inf
    text = f"{f'{size:.0%} ' if math.isfinite(size) else ''}{'worse' if worse else 'better'}"
    return f"**{text}**" if worse and size > TOLERANCE else text


def quantity(value: float, unit: str) -> str:
    return f"{_number(value)} {unit}" if math.isfinite(value) else "never"


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "never"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(figure: Figure) -> str:
    median = quantity(figure.median, figure.measure.unit)
    low, high = min(figure.values), max(figure.values)
    return median if low == high else f"{median} ({_number(low)} to {_number(high)})"


def _best_peer(figures: list[Figure]) -> float | None:
    medians = [figure.median for figure in figures if not CONTENDERS[figure.contender].is_ours]
    best = max if figures[0].measure.more_is_better else min
    return best((median for median in medians if 0 < median < math.inf), default=None)


def _judge(figure: Figure, best_peer: float | None) -> tuple[str, str]:
    """Return the ratio and the verdict."""
    measure = figure.measure
    ratio = figure.median / best_peer if best_peer else None
    shown = "" if ratio is None else quantity(ratio, "x")
    bounds = (measure.target, figure.median, measure.unit), (measure.ratio_target, ratio, "x")
    return shown, "; ".join(_verdict(measure, *bound) for bound in bounds if bound[0] is not None)


def _verdict(measure: Measure, target: float, value: float | None, unit: str) -> str:
    bound = f"{'≥' if measure.more_is_better else '≤'} {quantity(target, unit)}"
    if value is None:
        return f"{bound}: no peer measured"
    met = value >= target if measure.more_is_better else value <= target
    return f"{bound}: {'met' if met else '**missed**'}"

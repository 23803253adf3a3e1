"""A bar for each of a chain's passes. Positions are percentages of the plot, from its left and its foot."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import median_low
from typing import NamedTuple

from ..status import PastPass

_FEWEST_PLACES = 20
_MOST_BARS = 100
#: A deadline further than this above the tallest bar is left off the scale, which it would flatten.
_HEADROOM = 5


class Bar(NamedTuple):
    past: PastPass
    value: timedelta
    left: float
    height: float
    #: The height of its warn deadline, if that is on the scale.
    deadline: float | None
    slow: bool


class Plot(NamedTuple):
    bars: list[Bar]
    #: Of the place that each bar has.
    width: float
    top: timedelta
    median: timedelta
    most: timedelta


def durations(passes: Sequence[PastPass], warn_after: Mapping[str, timedelta]) -> Plot | None:
    """`passes` come newest first. None if there are none."""
    return _plot([(past, past.duration, warn_after.get(past.actor)) for past in passes])


def lateness(passes: Sequence[PastPass]) -> Plot | None:
    return _plot([(past, max(past.lateness, timedelta()), None) for past in passes if past.lateness is not None])


def _plot(points: list[tuple[PastPass, timedelta, timedelta | None]]) -> Plot | None:
    points = points[:_MOST_BARS]
    if not points:
        return None
    values = [value for _, value, _ in points]
    most = max(values)
    near = [deadline for _, _, deadline in points if deadline and deadline <= most * _HEADROOM]
    top, width = max(most, timedelta(milliseconds=10), *near), 100 / max(len(points), _FEWEST_PLACES)
    bars = []
    for number, (past, value, deadline) in enumerate(points, 1):
        left, height = round(100 - number * width, 2), round(max(100 * (value / top), 1.5), 2)
        line = round(100 * (deadline / top), 2) if deadline and deadline <= top else None
        bars.append(Bar(past, value, left, height, line, slow=deadline is not None and value > deadline))
    return Plot(bars[::-1], round(width, 2), top, median_low(values), most)

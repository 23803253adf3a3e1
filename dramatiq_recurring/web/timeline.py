"""Recent and coming passes, laid out in equal slices of time so that any number of them can be drawn."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from statistics import median_low
from typing import NamedTuple
from zoneinfo import ZoneInfo

from ..errors import ChainNotFound
from ..operations import load
from ..operations.control import Control
from ..operations.overview import Crowd
from ..rules import grid
from ..rules.units import from_datetime, from_timedelta, to_datetime, to_timedelta
from ..status import ChainStatus, PastPass, State
from .survey import Group, Row, Survey

SLICES = 180
_PAST = SLICES // 3
_MINUTE, _HOUR = timedelta(minutes=1), timedelta(hours=1)
#: How far ahead each looks, the time between labels, and what its passes are counted by. It looks back half as far.
WINDOWS = {
    "2m": (2 * _MINUTE, _MINUTE / 2, _MINUTE),
    "10m": (10 * _MINUTE, 2 * _MINUTE, _MINUTE),
    "1h": (_HOUR, 10 * _MINUTE, _MINUTE),
    "6h": (6 * _HOUR, _HOUR, _HOUR),
    "24h": (24 * _HOUR, 4 * _HOUR, _HOUR),
    "7d": (168 * _HOUR, 24 * _HOUR, _HOUR),
}
#: Passes are counted in ticks of at most this. It divides every longer slice and every zone's offset, so one count
#: serves readers in any zone.
_LONGEST_TICK = 3 * _MINUTE
_EPOCH = datetime.fromtimestamp(0, UTC)
#: In the order drawn, so that a failure is never covered. A lane is 100 high.
_HEIGHTS = {"due": 40, "skipped": 10, "cancelled": 25, "succeeded": 40, "running": 54, "lost": 68, "failed": 68}
_FLOOR = 76


class Lane(NamedTuple):
    """One row of the timeline. It has no `Group`, which would keep a whole survey in memory along with it."""

    name: str
    #: None for a group, which has `size` chains.
    chain: ChainStatus | None
    size: int
    #: An SVG path for each kind of mark.
    paths: dict[str, str]
    #: Passes in slices before this one may have been forgotten.
    known_from: int
    #: For a reader who can't see the marks.
    summary: str


class Timeline:
    """Lanes for the rows that are `shown`, and the passes to come of those and of the `others`."""

    def __init__(
        self, control: Control, found: Survey, shown: Sequence[Row], others: Iterable[Row | Crowd], window: str
    ) -> None:
        self.now, self.window = control.now(), window
        ahead, self._label_gap, self.unit = WINDOWS[window]
        self.slice = ahead / (SLICES - _PAST)
        # On a fixed grid, so that marks keep their spacing from one update to the next.
        self.start = self.now - (self.now - _EPOCH) % self.slice - _PAST * self.slice
        self._tick = from_timedelta(min(self.slice, _LONGEST_TICK))
        listed, until = {chain.name for chain in found.chains}, from_datetime(self.now + ahead)
        forecast = load.Forecast(control.store, from_datetime(self.now), until, self._tick, listed)
        loads = [forecast.of(*_members([row])) for row in shown]
        self.lanes = [self._lane(control, row, due) for row, due in zip(shown, loads, strict=True)]
        self._due, self.exact = sum(loads, forecast.of(*_members(others))), forecast.exact

    def position(self, moment: datetime) -> float:
        """From 0 to 100."""
        return round(min(100 * ((moment - self.start) / self.slice) / SLICES, 100), 2)

    def counts(self, zone: ZoneInfo) -> list[tuple[datetime, int]]:
        """Each whole hour or minute on the reader's clock that has passes due, and how many."""
        found = Counter[datetime]()
        for tick, number in self._due.items():
            moment = to_datetime(tick * self._tick)
            found[moment - (moment.astimezone(zone).replace(tzinfo=UTC) - _EPOCH) % self.unit] += number
        return sorted(found.items())

    def labels(self, zone: ZoneInfo) -> Iterator[tuple[float, str]]:
        """Positions of round times on the reader's clock."""
        first, gap = self.start.astimezone(zone), self._label_gap
        moment = first - (first.replace(tzinfo=UTC) - _EPOCH) % gap
        while self.position(moment := moment + gap) < 100:
            text = f"{moment:%H:%M:%S}" if gap < _MINUTE else f"{moment:%H:%M}"
            yield self.position(moment), f"{moment:%a} {moment.day}" if text == "00:00" else text

    def _lane(self, control: Control, row: Row, due: Counter[int]) -> Lane:
        """A group's marks are as tall as its number of passes there. It has only each chain's latest."""
        chains = row.chains if isinstance(row, Group) else [row]
        passes = [chain.last for chain in chains if chain.last] if isinstance(row, Group) else _history(control, row)
        takes = sum({past.actor: past.duration for past in reversed(passes)}.values(), timedelta())
        ended = [(past.outcome, past.started_at, past.duration, 1) for past in passes]
        running = [("running", it.started_at, self.now - it.started_at, 1) for c in chains if (it := c.running)]
        coming = [("due", max(to_datetime(tick * self._tick), self.now), takes, n) for tick, n in due.items()]
        filled = Counter[tuple[str, int]]()
        for kind, start, duration, number in (*ended, *running, *coming):
            # A mark's width comes from the duration, or a brief pass that straddles two slices would look long.
            first = (start - self.start) // self.slice
            for index in range(max(first, 0), min(first + duration // self.slice + 1, SLICES)):
                filled[kind, index] += number
        peak, paths = max(filled.values(), default=1), dict.fromkeys(_HEIGHTS, "")
        for (kind, index), number in sorted(filled.items()):
            scaled = isinstance(row, Group) and kind not in ("failed", "lost")
            height = 8 + 48 * number // peak if scaled else _HEIGHTS[kind]
            joined = (kind == "running" or takes > self.slice) and (kind, index + 1) in filled
            paths[kind] += f"M{index} {_FLOOR}v-{height}h{1 if joined else 0.8}V{_FLOOR}z"
        forgotten = passes and len(passes) < sum(chain.passes for chain in chains)
        known_from = (min(past.started_at for past in passes) - self.start) // self.slice if forgotten else 0
        recent = Counter(past.outcome for past in passes if past.started_at >= self.start)
        summary = ", ".join(f"{number:,} {kind}" for kind, number in [*recent.items(), ("due", due.total())])
        chain, size = (None, row.counts["all"]) if isinstance(row, Group) else (row, 1)
        return Lane(row.name, chain, size, paths, max(known_from, 0), summary)


def fitting_window(rows: Sequence[Row]) -> str:
    """The shortest in which a typical row's schedule shows twice over."""
    schedules = [(row.chains[0] if isinstance(row, Group) else row).schedule for row in rows]
    periods = [period for schedule in schedules if schedule and (period := grid.period(schedule))]
    wanted = 2 * to_timedelta(median_low(periods)) if periods else timedelta(days=1)
    return next((name for name, (ahead, _, _) in WINDOWS.items() if ahead >= wanted), "7d")


def _members(rows: Iterable[Row | Crowd]) -> tuple[list[str], set[str]]:
    """The names of the chains that are listed in these rows, and the actors that have more to run."""
    parts = [part for row in rows for part in ([*row.chains, *row.crowds] if isinstance(row, Group) else [row])]
    crowds = [part for part in parts if isinstance(part, Crowd) and part.state not in (State.PAUSED, State.ENDED)]
    return [part.name for part in parts if isinstance(part, ChainStatus)], {crowd.actor for crowd in crowds}


def _history(control: Control, chain: ChainStatus) -> list[PastPass]:
    with suppress(ChainNotFound):
        if chain.passes:
            # History is read after the survey, and may have passes that the survey still takes to be running.
            return [past for past in control.history(chain.name) if past.number <= chain.passes]
    return []

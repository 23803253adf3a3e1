"""Recent and coming passes, laid out in equal slices of time so that any number of them can be drawn."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from statistics import median_low
from typing import NamedTuple
from zoneinfo import ZoneInfo

from ..rules import grid
from ..rules.units import to_timedelta
from ..status import ChainStatus, PastPass, State
from .survey import Group, Item, Unlisted

SLICES = 180
_PAST = SLICES // 3
_MINUTE = timedelta(minutes=1)
#: How far ahead each looks, and the time between labels. It looks back half as far.
WINDOWS = {
    "2m": (2 * _MINUTE, _MINUTE / 2),
    "10m": (10 * _MINUTE, 2 * _MINUTE),
    "1h": (60 * _MINUTE, 10 * _MINUTE),
    "6h": (360 * _MINUTE, 60 * _MINUTE),
    "24h": (timedelta(days=1), 240 * _MINUTE),
    "7d": (timedelta(days=7), timedelta(days=1)),
}
_EPOCH = datetime.fromtimestamp(0, UTC)
#: In the order drawn, so that a failure is never covered. A lane is 100 high.
_HEIGHTS = {"due": 40, "skipped": 10, "succeeded": 40, "running": 54, "lost": 68, "failed": 68}
_FLOOR = 76

#: A kind of mark, and the first and last slice that it covers.
Span = tuple[str, int, int]


class Lane(NamedTuple):
    """It refers to no group, which would keep a whole survey in memory for as long as the timeline."""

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
    """Lanes for the rows that are `shown`, and the load of all `rows`. `history` gives a chain's passes.

    `unlisted` are further chains for the load. `read` gives those, and a group's.
    """

    def __init__(
        self,
        rows: Sequence[Item | Group],
        shown: Sequence[Item | Group],
        now: datetime,
        window: str,
        history: Callable[[str], list[PastPass]],
        read: Callable[[Sequence[Unlisted]], Iterable[ChainStatus]],
        unlisted: Sequence[Unlisted] = (),
    ) -> None:
        self.now, self.window = now, window
        ahead, self._label_gap = WINDOWS[window]
        self.slice = ahead / (SLICES - _PAST)
        # On a fixed grid, so that marks keep their spacing from one update to the next.
        self.start = now - (now - _EPOCH) % self.slice - _PAST * self.slice
        self.end = self.start + SLICES * self.slice
        self._load = [0] * SLICES
        self.lanes = [
            self._group_lane(row, read) if isinstance(row, Group) else self._lane(row, history) for row in shown
        ]
        drawn = set(map(id, shown))
        others = [row for row in rows if id(row) not in drawn]
        groups = [row for row in others if isinstance(row, Group)]
        self._crowd(item.chain for row in others for item in (row.items if isinstance(row, Group) else (row,)))
        self._crowd(read([*unlisted, *(each for group in groups for each in group.unlisted)]))
        self.peak = max(self._load)
        coming = self._load[_PAST:]
        self.coming_peak = max(coming)
        self.coming_peak_at = max(self.start + (_PAST + coming.index(self.coming_peak)) * self.slice, now)
        self.known_from = max((lane.known_from for lane in self.lanes), default=0)
        bars = [(index, index, 96 * number / self.peak) for index, number in enumerate(self._load) if number]
        self.load = {
            "past": _path((bar for bar in bars if bar[0] < _PAST), floor=100),
            "due": _path((bar for bar in bars if bar[0] >= _PAST), floor=100),
        }

    def position(self, moment: datetime) -> float:
        """From 0 to 100."""
        return round(100 * ((moment - self.start) / (self.end - self.start)), 2)

    def labels(self, zone: ZoneInfo) -> Iterator[tuple[float, str]]:
        """Positions of round times on the reader's clock."""
        first, gap = self.start.astimezone(zone), self._label_gap
        moment = first - (first.replace(tzinfo=UTC) - _EPOCH) % gap
        while (moment := moment + gap) < self.end:
            text = f"{moment:%H:%M:%S}" if gap < _MINUTE else f"{moment:%H:%M}"
            yield self.position(moment), f"{moment:%a} {moment.day}" if text == "00:00" else text

    def _lane(self, item: Item, history: Callable[[str], list[PastPass]]) -> Lane:
        chain = item.chain
        # History is read after the survey, and may have passes that the survey still takes to be running or due.
        passes = [past for past in history(chain.name) if past.number <= chain.passes] if chain.passes else []
        latest = {past.actor: past.duration for past in reversed(passes)}
        ended = [span for past in passes for span in self._span(past.outcome, past.started_at, past.duration)]
        spans = {*ended, *self._running(chain), *self._coming(chain, latest)}
        for index in _covered(spans):
            self._load[index] += 1
        paths = {
            kind: _path(sorted((first, last, height) for each, first, last in spans if each == kind), floor=_FLOOR)
            for kind, height in _HEIGHTS.items()
        }
        forgotten = passes and len(passes) < chain.passes
        outcomes = ", ".join(f"{number} {kind}" for kind, number in Counter(kind for kind, _, _ in ended).items())
        return Lane(
            chain.name,
            chain,
            1,
            paths,
            max(self._index(passes[-1].started_at), 0) if forgotten else 0,
            outcomes or "none",
        )

    def _group_lane(self, group: Group, read: Callable[[Sequence[Unlisted]], Iterable[ChainStatus]]) -> Lane:
        """Bars as tall as the number of its chains at work. Reading each one's history would cost too much."""
        by_kind = self._crowd(itertools.chain((item.chain for item in group.items), read(group.unlisted)))
        peak = max((number for slices in by_kind.values() for number in slices.values()), default=1)
        paths = {
            kind: _path(
                (
                    (index, index, height if height == _HEIGHTS["failed"] else 8 + 48 * number / peak)
                    for index, number in sorted(by_kind[kind].items())
                ),
                floor=_FLOOR,
            )
            for kind, height in _HEIGHTS.items()
        }
        starts = [item.chain.last.started_at for item in group.items if item.chain.last and item.chain.passes > 1]
        known_from = max(self._index(min(starts)), 0) if starts else 0
        return Lane(group.name, None, group.size, paths, known_from, f"up to {peak:,} of its chains at work together")

    def _crowd(self, chains: Iterable[ChainStatus]) -> defaultdict[str, Counter[int]]:
        """Add chains to the load by their latest and coming passes. Gives, by kind of mark, how many fill a slice."""
        # Chains that are alike to the slice are worked out once.
        examples: dict[object, ChainStatus] = {}
        alike: Counter[object] = Counter()
        for chain in chains:
            last, due = chain.last, chain.next_at
            past = last and (last.outcome, self._index(last.started_at), last.duration // self.slice)
            coming = due is not None and due < self.end and (chain.schedule, self._index(due), chain.ends_at)
            likeness: object = chain.name if chain.running else (past, coming, chain.state)
            examples.setdefault(likeness, chain)
            alike[likeness] += 1
        by_kind: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for example, number in alike.items():
            chain = examples[example]
            last = chain.last
            spans = [*self._running(chain), *self._coming(chain, {last.actor: last.duration} if last else {})]
            if last:
                spans += self._span(last.outcome, last.started_at, last.duration)
            for kind, index in {(kind, index) for kind, first, end in spans for index in range(first, end + 1)}:
                by_kind[kind][index] += number
            for index in _covered(spans):
                self._load[index] += number
        return by_kind

    def _running(self, chain: ChainStatus) -> list[Span]:
        running = chain.running
        return self._span("running", running.started_at, self.now - running.started_at) if running else []

    def _coming(self, chain: ChainStatus, latest: Mapping[str, timedelta]) -> Iterator[Span]:
        """Each step is taken to last as long as its `latest` did. Passes that share a slice are one mark."""
        if chain.next_at is None or chain.state is State.ORPHANED:
            return
        due: datetime | None = chain.running.started_at if chain.running else max(chain.next_at, self.now)
        whole = sum(latest.values(), timedelta())
        takes = whole - sum((latest.get(step, timedelta()) for step in chain.done_steps), timedelta())
        while due is not None and due < self.end:
            begins, ends, takes = max(due, self.now), max(due + takes, self.now), whole
            if ends > self.now or not chain.running:
                yield from self._span("due", begins, ends - begins)
            free = max(self.start + (self._index(begins) + 1) * self.slice, ends)
            if chain.next_occurrence is not None and (cadence := grid.cadence(chain.schedule)).fixed_delay:
                due = max(ends + to_timedelta(cadence.interval), free)
                due = None if chain.ends_at is not None and due >= chain.ends_at else due
            else:
                due = chain.due_after(free - timedelta.resolution)

    def _span(self, kind: str, start: datetime, duration: timedelta) -> list[Span]:
        # Not the slice in which it ends, or a brief pass that straddles two would look like a long one.
        begins = self._index(start)
        first, last = max(begins, 0), min(begins + duration // self.slice, SLICES - 1)
        return [(str(kind), first, last)] if first <= last else []

    def _index(self, moment: datetime) -> int:
        return (moment - self.start) // self.slice


def fitting_window(rows: Sequence[Item | Group]) -> str:
    """The shortest in which a typical row's schedule shows twice over."""
    schedules = [(row.items[0] if isinstance(row, Group) else row).chain.schedule for row in rows]
    periods = [period for schedule in schedules if schedule and (period := grid.period(schedule))]
    wanted = 2 * to_timedelta(median_low(periods)) if periods else timedelta(days=1)
    return next((name for name, (ahead, _) in WINDOWS.items() if ahead >= wanted), "7d")


def _covered(spans: Iterable[Span]) -> set[int]:
    return {index for _, first, last in spans for index in range(first, last + 1)}


def _path(bars: Iterable[tuple[int, int, float]], floor: int) -> str:
    return "".join(f"M{first} {floor}v-{max(height, 2):.0f}H{last}.8V{floor}z" for first, last, height in bars)

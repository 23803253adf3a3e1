"""RFC 5545 rules as schedules: a DTSTART, with any RRULE, RDATE, EXRULE and EXDATE."""

import re
from datetime import UTC, datetime, time, timedelta
from functools import lru_cache, partial
from itertools import islice
from typing import Any
from zoneinfo import ZoneInfo

from .base import Schedule, ScheduleError
from .clock_changes import latest_reading, next_occurrence, past_any_gap, pin
from .durations import MAX_DURATION
from .names import WEEKDAYS
from .recurrences import DAY, MOST_DAYS, PERIODS, Recurrence, from_second, reading, taken_from_start
from .text import join, quote, tidy
from .wall_clock import WallClockSchedule, never_fires, zone_of
from .words import rule_in_words
from .zones import load_zone, parse_zone

IS_RULE = re.compile(r"\b(DTSTART|RRULE|FREQ=)", re.IGNORECASE)
DAY_CODES = [name[:2].upper() for name in WEEKDAYS]
_MOST_RULES = 8
#: The start that is given to a rule that needs none.
_NO_START = "DTSTART:19700101T000000"
#: A rule's lines, in the order in which they are kept.
_NAMES = ("DTSTART", "RRULE", "RDATE", "EXRULE", "EXDATE")
_EXAMPLE = "DTSTART;TZID=Europe/Berlin:20270104T090000"
#: The least and the greatest number in each list. One that may count from the end can't be 0.
_RANGES = {
    **{"BYSECOND": (0, 59), "BYMINUTE": (0, 59), "BYHOUR": (0, 23), "BYMONTH": (1, 12), "BYMONTHDAY": (-31, 31)},
    **{"BYYEARDAY": (-366, 366), "BYWEEKNO": (-53, 53), "BYSETPOS": (-366, 366)},
}


class Rule(WallClockSchedule):
    """An RFC 5545 schedule. Its `expression` is its lines between spaces, with no zone on DTSTART."""

    def _search(self, moment: datetime, zone: ZoneInfo) -> datetime | None:
        lines = _compile(self.expression, self.zone)
        found = [next((each for each in lines.added if each > moment), None)]
        for rule in lines.rules["RRULE"]:
            match = next_occurrence(moment, zone, partial(lines.next_match, rule), follows_clock=rule.follows_clock)
            found.append(match if match and match <= lines.ends.get(rule, match) else None)
        first = min(filter(None, found), default=None)
        return self._search(first.astimezone(UTC), zone) if first and first in lines.skipped else first

    def _in_words(self) -> str:
        lines = _compile(self.expression, self.zone)
        when, but = (
            [*map(rule_in_words, lines.rules[rules]), *(f"on {_shown(*each)}" for each in lines.dates[dates])]
            for rules, dates in (("RRULE", "RDATE"), ("EXRULE", "EXDATE"))
        )
        start = "" if _NO_START in self.expression or not lines.rules["RRULE"] else f", from {_shown(lines.start)}"
        return join(when) + start + (f", except {join(but)}" if but else "")

    def __str__(self) -> str:
        return self.expression.replace("DTSTART", f"DTSTART;TZID={self.zone}", 1)


def rrule(text: str, timezone: str | ZoneInfo | None = None) -> Schedule:
    """An RFC 5545 rule, on lines or between spaces. Its zone is DTSTART's, or else is chosen as for `cron`."""
    if not isinstance(text, str) or not IS_RULE.search(text):
        raise ScheduleError(f'{quote(text)} is not a rule. Write one like "{_EXAMPLE} RRULE:FREQ=WEEKLY;BYDAY=MO".')
    typed, zones = tidy(text.replace("\\n", " ")).upper().replace('"', ""), []
    if zoned := re.fullmatch(r"(.*[^,;=:]) ([A-Z]{2}[A-Z/][^ =:,]*)", typed):
        typed, zones = zoned[1], [zoned[2]]
    if spaced := re.search("BY[A-Z]+=[^;:]*[0-9] [0-9]+", typed):
        raise ScheduleError(f"{quote(spaced[0])} has a space between two numbers. Write a comma.")
    # Other spaces are dropped, which also joins up the folded lines of an .ics file.
    lines = [line.replace(" ", "") for line in re.split(r" (?=[A-Z-]+(?::|;TZID|;VALUE))|(?<![:;]) (?=FREQ=)", typed)]
    lines = [f"RRULE:{line}" if ":" not in line and "FREQ=" in line else line for line in lines]
    for line in lines:
        if ":" not in line or _name(line) not in _NAMES:
            raise ScheduleError(f"{quote(line)} is not a line of a rule. Write {join(_NAMES, 'or')}, as in {_EXAMPLE}.")
    lines.sort(key=lambda line: _NAMES.index(_name(line)))
    if _name(lines[0]) != "DTSTART":
        for line in lines:
            _refuse_if_it_needs_a_start(line)
        lines.insert(0, _NO_START)
    (start, _, zone), *others = [date for line in lines if _name(line) == "DTSTART" for date in _read_dates(line)]
    if others:
        raise ScheduleError(f"{quote(text)} has more than one DTSTART. Write a schedule for each.")
    lines[0] = f"DTSTART:{start:%Y%m%dT%H%M%S}"
    return Rule.build(" ".join(lines), zone_of(text, [*zones, zone]) or timezone)


class _Lines:
    """A rule's lines, with every time as the wall clock of its zone shows it."""

    def __init__(self, expression: str, zone: ZoneInfo) -> None:
        first, *lines = expression.split()
        self.start = _read_dates(first)[0][0]
        self.rules: dict[str, list[Recurrence]] = {"RRULE": [], "EXRULE": []}
        #: Each date, and whether it was given with no time.
        self.dates: dict[str, list[tuple[datetime, bool]]] = {"RDATE": [], "EXDATE": []}
        #: UNTIL and EXDATE times that were given in another zone. They are kept as instants, and compared with each
        #: occurrence, since the wall clock can't tell apart the two copies of a repeated hour.
        self.ends: dict[Recurrence, datetime] = {}
        self.skipped: set[datetime] = set()
        #: The other EXDATEs: for each day, a bit for each second that is excluded.
        self._excluded: dict[int, int] = {}
        if sum(_name(line) in self.rules for line in lines) > _MOST_RULES:
            raise ScheduleError(
                f"{quote(expression)} is too costly. Write at most {_MOST_RULES} RRULE and EXRULE lines."
            )
        for line in lines:
            if (name := _name(line)) in self.dates:
                for wall, whole, own in _read_dates(line):
                    wall, instant = _on_clock(zone, wall, own)
                    self.dates[name].append((wall, whole))
                    if name == "EXDATE":
                        self._exclude(wall, whole, instant)
                continue
            parts, until, instant = _read_parts(line), None, None
            if "UNTIL" in parts:
                wall, whole, own = parts["UNTIL"]
                wall, instant = (datetime.combine(wall, time.max), None) if whole else _on_clock(zone, wall, own)
                parts["UNTIL"], until = wall, latest_reading(wall, zone)
            self.rules[name].append(rule := Recurrence(parts, self.start, until))
            if instant:
                self.ends[rule] = instant
            if "COUNT" in parts:
                rule.until = _counted_end(line, self.start)
        if not self.rules["RRULE"]:
            self.dates["RDATE"].insert(0, (self.start, False))
        added = [datetime.combine(wall, self.start.time()) if whole else wall for wall, whole in self.dates["RDATE"]]
        kept = [wall for wall in added if self._kept(wall.toordinal(), 1 << reading(wall) % DAY)]
        self.added = sorted(pin(past_any_gap(wall, zone), zone, fold=wall.fold) for wall in kept)
        self._latest: dict[Recurrence, tuple[datetime, datetime]] = {}
        for rule, line in zip(self.rules["RRULE"], lines, strict=False):
            if self.next_match(rule, datetime.min) is None:
                raise never_fires(line)

    def _exclude(self, wall: datetime, whole_day: bool, instant: datetime | None) -> None:
        if instant and not whole_day:
            self.skipped.add(instant)
        else:
            day, second = divmod(reading(wall), DAY)
            self._excluded[day] = self._excluded.get(day, 0) | (-1 if whole_day else 1 << second)

    def next_match(self, rule: Recurrence, wall: datetime) -> datetime | None:
        # The last answer is kept, or a rare rule would repeat its long search at each pass of a frequent one.
        if (latest := self._latest.get(rule)) and latest[0] <= wall < latest[1]:
            return latest[1]
        for day in islice(rule.days_from(wall.toordinal()), MOST_DAYS):
            if times := self._kept(day, from_second(rule.times_on(day), reading(wall) + 1 - day * DAY)):
                match = datetime.fromordinal(day) + timedelta(seconds=(times & -times).bit_length() - 1)
                self._latest[rule] = wall, match
                return match
        return None

    def _kept(self, day: int, times: int) -> int:
        for rule in self.rules["EXRULE"]:
            times = times and times ^ times & rule.times_on(day)
        return times & ~self._excluded.get(day, 0)


@lru_cache(maxsize=1024)
def _compile(expression: str, zone: str) -> _Lines:
    return _Lines(expression, load_zone(zone))


# Counting walks the rule from its start. Its answer is tiny, so far more of them are kept than of compiled rules.
@lru_cache(maxsize=100_000)
def _counted_end(line: str, start: datetime) -> int:
    parts = _read_parts(line)
    if (end := Recurrence(parts, start, None).end_after(parts["COUNT"])) is None:
        raise ScheduleError(f"{quote(line)} is too costly: it counts over {MOST_DAYS:,} days. Write an UNTIL.")
    return end


def _name(line: str) -> str:
    return re.split("[;:]", line)[0]


def _read_dates(line: str) -> list[tuple[datetime, bool, str | None]]:
    """Each date of a line, whether it has no time, and its zone if it names one."""
    head, _, values = line.partition(":")
    zone = named[1] if (named := re.search(";TZID=([^;]*)", head)) else None
    dates = []
    for value in values.split(","):
        # An RDATE may be a period, written start/end, of which only the start matters.
        parts = re.fullmatch(r"((?:19|2[01])[0-9]{6})(T[0-9]{6})?(Z?)(/.+)?", re.sub("[-:]", "", value))
        try:
            wall = datetime.fromisoformat(parts[1] + (parts[2] or "") if parts else "")
        except ValueError:
            raise ScheduleError(
                f"{quote(line)} has a bad date. Write one from 1900 to 2199, like 20270104T090000, with Z for UTC."
            ) from None
        dates.append((wall, "T" not in value, zone_of(line, [zone, "UTC" if "Z" in value else None])))
    return dates


def _on_clock(zone: ZoneInfo, wall: datetime, own: str | None) -> tuple[datetime, datetime | None]:
    """A time as the zone's clock shows it and, if it was given in another zone, its instant."""
    if own in (None, zone.key):
        return wall, None
    instant = wall.replace(tzinfo=parse_zone(own)).astimezone(UTC)
    return instant.astimezone(zone).replace(tzinfo=None), instant


def _read_parts(line: str) -> dict[str, Any]:
    def wrong(problem: str) -> ScheduleError:
        return ScheduleError(f"{quote(line)} {problem}.")

    parts: dict[str, Any] = {}
    for name, _, value in (part.partition("=") for part in line.partition(":")[2].split(";") if part):
        if name in parts:
            raise wrong(f"gives {name} twice. Write it once")
        parts[name], expected = _read_part(name, value)
        if parts[name] is None:
            raise wrong(f"has {quote(f'{name}={value}')}. Write {expected}")
    if (frequency := parts.get("FREQ")) is None:
        raise wrong("has no FREQ. Write one, such as FREQ=DAILY")
    if PERIODS[frequency] * parts.get("INTERVAL", 1) > MAX_DURATION.total_seconds():
        raise wrong("has too long an INTERVAL. Write one of at most ten years")
    if "COUNT" in parts and "UNTIL" in parts:
        raise wrong("has both COUNT and UNTIL. Write only one")
    if "BYWEEKNO" in parts and frequency != "YEARLY":
        raise wrong("has BYWEEKNO, which counts the weeks of a year. Write FREQ=YEARLY")
    weeks = {"MONTHLY": 5, "YEARLY": 5 if "BYMONTH" in parts else 53}.get(frequency, 0)
    if any(abs(nth) > weeks for _, nth in parts.get("BYDAY", ())):
        raise wrong("numbers a weekday that its period doesn't have. Write up to 5MO if MONTHLY, or 53MO if YEARLY")
    return parts


def _read_part(name: str, value: str) -> tuple[Any, str]:
    """The value of one NAME=VALUE of a rule, or None if it is wrong, and what an error should say to write."""
    if name in _RANGES:
        least, most = _RANGES[name]
        allowed = {str(number): number for number in range(least, most + 1) if number or least == 0}
        numbers = {allowed.get(re.sub(r"^\+?(-?)0*(?=.)", r"\1", each)) for each in value.split(",")}
        expected = f"numbers from {least} to {most}" + (", but not 0" if least < 0 else "")
        return None if None in numbers else tuple(sorted(each or 0 for each in numbers)), expected
    if name == "BYDAY":
        days = [re.fullmatch(f"([+-]?0?[1-9][0-9]?)?({'|'.join(DAY_CODES)})", each) for each in value.split(",")]
        read = tuple(sorted({(DAY_CODES.index(day[2]), int(day[1] or 0)) for day in days if day}))
        return read if all(days) else None, "days such as MO,TU, or 2MO for the second Monday, or -1FR"
    if name in ("INTERVAL", "COUNT"):
        return int(value) if re.fullmatch("0*[1-9][0-9]*", value) else None, "a number above 0"
    if name == "FREQ":
        return value if value in PERIODS else None, join(PERIODS, "or")
    if name == "WKST":
        return DAY_CODES.index(value) if value in DAY_CODES else None, "a day such as MO or SU"
    if name == "UNTIL":
        return None if "," in value else _read_dates(f"UNTIL:{value}")[0], "one date"
    return None, join(["FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *_RANGES], "or")


def _refuse_if_it_needs_a_start(line: str) -> None:
    """Refuse a line whose days depend on a missing DTSTART. Hours, minutes and seconds that are left out are 0."""
    if _name(line).endswith("RULE"):
        parts = _read_parts(line)
        interval, days = (
            parts.get("INTERVAL", 1),
            taken_from_start(parts, datetime.min).keys() & {"BYDAY", "BYMONTHDAY"},
        )
        if not (days or "COUNT" in parts or (interval > 1 and DAY % (PERIODS[parts["FREQ"]] * interval))):
            return
    raise ScheduleError(f"{quote(line)} depends on when it starts. Write a DTSTART before it, such as {_EXAMPLE}.")


def _shown(wall: datetime, whole_day: bool = False) -> str:
    return str(wall.date()) if whole_day else str(wall).removesuffix(":00")

"""A calendar expression in words, in the manner of cronsim's for cron."""

from collections.abc import Callable, Iterable
from itertools import product

from oncalendar import BaseIterator

from .names import MONTHS, WEEKDAYS
from .text import runs

_ALL_YEARS = set(range(1970, 2200))
_MOST_TIMES_LISTED = 6


def calendar_in_words(fields: BaseIterator) -> str:
    time, date = _time(fields), _date(fields)
    if not date and time.startswith("at") and len(fields.hours) < 24:
        date = "every day"
    words = f"{time} {date}".strip()
    return words[0].upper() + words[1:]


def _time(fields: BaseIterator) -> str:
    hours, minutes, seconds = fields.hours, fields.minutes, fields.seconds
    on_the_minute = seconds == {0}
    if len(hours) * len(minutes) * len(seconds) <= _MOST_TIMES_LISTED:
        times = sorted(product(hours, minutes, seconds))
        return "at " + _join(f"{h:02}:{m:02}" if on_the_minute else f"{h:02}:{m:02}:{s:02}" for h, m, s in times)

    parts = [_values("minute", minutes, 60), _values("hour", hours, 24)]
    if not on_the_minute:
        parts.insert(0, _values("second", seconds, 60))
    # "Every minute of every hour" says no more than "every minute".
    while len(parts) > 1 and parts[-1] in ("every hour", "every minute") and parts[-2].startswith("every"):
        parts.pop()
    return ("" if parts[0].startswith("every") else "at ") + " of ".join(parts)


def _values(unit: str, values: set[int], size: int) -> str:
    if len(values) == size:
        return f"every {unit}"
    step = size // len(values)
    if len(values) > 4 and values == set(range(0, size, step)):
        return f"every {_ordinal(step)} {unit}"
    return f"{unit}{'s' if len(values) > 1 else ''} {_runs(values, str)}"


def _date(fields: BaseIterator) -> str:
    parts = []
    months = _runs(fields.months, lambda month: MONTHS[month - 1]) if len(fields.months) < 12 else ""
    weekdays = _runs(fields.weekdays, WEEKDAYS.__getitem__) if len(fields.weekdays) < 7 else ""
    if fields.days != set(range(1, 32)):
        # Days from the month's end are negative, and a step among them can leave a zero that matches nothing.
        parts.append(f"on the {_runs(fields.days - {0}, _day)} day of {months or 'the month'}")
        parts.append(weekdays and f"if it's {weekdays}")
    else:
        parts.append(weekdays and f"on {weekdays}")
        parts.append(months and f"in {months}")
    if fields.years != _ALL_YEARS:
        parts.append(f"in {_runs(fields.years, str)}")
    return " ".join(filter(None, parts))


def _day(day: int) -> str:
    if day > 0:
        return _ordinal(day)
    return "last" if day == -1 else f"{_ordinal(-day)} last"


def _ordinal(number: int) -> str:
    suffix = "th" if 11 <= number <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def _runs(values: set[int], name: Callable[[int], str]) -> str:
    """The values in order, with three or more in a row as a range."""
    words: list[str] = []
    for run in runs(values):
        words += [f"{name(run[0])} through {name(run[-1])}"] if len(run) > 2 else map(name, run)
    return _join(words)


def _join(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last

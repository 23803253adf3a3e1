"""Calendar expressions and rules in words, in the manner of cronsim's for cron."""

from collections.abc import Callable, Collection
from itertools import product

from oncalendar import BaseIterator

from .names import MONTHS, WEEKDAYS
from .recurrences import DAY, Recurrence
from .text import join, ranges

_ALL_YEARS = set(range(1970, 2200))
_MOST_TIMES_LISTED = 6


def calendar_in_words(fields: BaseIterator) -> str:
    time, date = _time(fields.hours, fields.minutes, fields.seconds), _date(fields)
    if not date and time.startswith("at") and len(fields.hours) < 24:
        date = "every day"
    return f"{time} {date}".strip()


def rule_in_words(rule: Recurrence) -> str:
    def listed(phrase: str, part: str, name: Callable[[int], str] = _day) -> str:
        return phrase.format(_runs(parts[part], name)) if part in parts else ""

    parts = rule.parts
    unit = "day" if rule.period == DAY else parts["FREQ"].lower().removesuffix("ly")
    weekdays = {day for day, nth in parts.get("BYDAY", ()) if not nth}
    days = [_runs(weekdays, WEEKDAYS.__getitem__)] if weekdays else []
    days += [f"the {_day(nth)} {WEEKDAYS[day]}" for day, nth in parts.get("BYDAY", ()) if nth]
    if rule.period >= DAY:
        time = _time(*(set(parts[name]) for name in ("BYHOUR", "BYMINUTE", "BYSECOND")))
    else:
        seconds = listed("at second {}", "BYSECOND", str) if parts.get("BYSECOND") != (0,) or rule.period == 1 else ""
        time = f"{seconds} {listed('at minute {}', 'BYMINUTE', str)} {listed('in hour {}', 'BYHOUR', str)}"
    words = [
        f"every {unit}" if rule.interval == 1 else f"every {rule.interval} {unit}s",
        listed("in {}", "BYMONTH", lambda month: MONTHS[month - 1]),
        listed("in the {} week", "BYWEEKNO"),
        listed("on the {} day of the year", "BYYEARDAY"),
        listed("on the {} day", "BYMONTHDAY"),
        ("if it's " if "BYMONTHDAY" in parts else "on ") + join(days) if days else "",
        time + listed(f", only the {{}} of those each {unit}", "BYSETPOS"),
    ]
    end = {1: ", once"}.get(parts["COUNT"], f", {parts['COUNT']} times") if "COUNT" in parts else ""
    return " ".join(" ".join(words).split()) + (f", until {parts['UNTIL']:%Y-%m-%d %H:%M}" if "UNTIL" in parts else end)


def _time(hours: set[int], minutes: set[int], seconds: set[int]) -> str:
    on_the_minute = seconds == {0}
    if len(hours) * len(minutes) * len(seconds) <= _MOST_TIMES_LISTED:
        times = sorted(product(hours, minutes, seconds))
        return "at " + join(f"{h:02}:{m:02}" if on_the_minute else f"{h:02}:{m:02}:{s:02}" for h, m, s in times)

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


def _runs(values: Collection[int], name: Callable[[int], str]) -> str:
    return join(ranges(values, " through ", name))

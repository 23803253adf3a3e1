"""The fields of a cron expression: rewriting them as cronsim wants them, checking them, and saying them otherwise."""

import re
from collections.abc import Collection
from datetime import datetime
from functools import lru_cache

from cronsim import CronSim, CronSimError

from .base import ScheduleError
from .names import MONTH_NUMBERS, WEEKDAY_NUMBERS, WEEKDAYS, short_name
from .steps import check_steps, unwrap
from .text import quote, ranges
from .wall_clock import never_fires

# The fields in order, by cronsim's names for them, with the values that each takes.
_FIELDS = {
    "second": "0-59",
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31, L or LW",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or MON-SUN",
}
#: By cron's numbers, in which Sunday is both 0 and 7.
DAY_NAMES = tuple(WEEKDAYS[day % 7][:3].upper() for day in range(-1, 7))
_DAY_NUMBERS = {name.upper(): (day + 1) % 7 for name, day in WEEKDAY_NUMBERS.items()} | {str(n): n for n in range(8)}


@lru_cache(maxsize=4096)
def compile_cron(expression: str) -> CronSim:
    # A naive start keeps cronsim's own handling of clock changes switched off.
    return CronSim(expression, datetime.min)


def normalize(fields: list[str]) -> list[str]:
    """Five or six fields, with short names, no `?` and no range that wraps."""
    fields = [re.sub("[A-Za-z]+", lambda word: short_name(word[0]), field).upper() for field in fields]
    named = _by_name(fields)
    for name, field in named.items():
        if field == "?" and name.startswith("day"):
            named[name] = "*"
        else:
            rewrite = _rewrite_weekdays if name == "day-of-week" else _rewrite_range
            named[name] = ",".join(rewrite(name, term) for term in field.split(","))
    return list(named.values())


def is_valid(fields: list[str]) -> bool:
    return _bad_field(fields) is None


def check(typed: str, fields: list[str]) -> None:
    named = _by_name(fields)
    for name, field in named.items():
        # `*/100,1-7` is an idiom: the star only makes both day fields apply, as in "the first Monday".
        if not (name == "day-of-month" and field.startswith("*/") and "," in field):
            check_steps(typed, name, field)
    if (bad := _bad_field(fields)) is None:
        return
    # cronsim reports 30 February as a bad day, just as it does 32.
    if bad == "day-of-month" and is_valid([*fields[:-2], "*", fields[-1]]):
        raise never_fires(typed)
    order = " With six fields, seconds come first." if "second" in named else ""
    raise ScheduleError(
        f"{quote(typed)} has {quote(named[bad])} as its {bad}. Write * or values from {_FIELDS[bad]}, "
        f"in lists (1,3), ranges (1-5) or steps (*/2).{order}"
    )


def name_weekdays(field: str, *, sunday: int = 0) -> str:
    """A valid day-of-week field with names for its numbers, counting Sunday as `sunday`."""
    if sunday:
        field = re.sub(r"(?<![#/0-9])0*([1-7])(?![0-9])", lambda day: str(int(day[1]) - sunday), field)
        field = re.sub(r"(?<![-0-9A-Z])([0-6])/", r"\1-6/", field)  # Where Sunday is 1, a step ends on Saturday.
    terms: list[str] = []
    for term in field.split(","):
        expression = normalize(["*", "*", "*", "*", term])
        if "/" in term and is_valid(expression):
            terms += weekdays_of(expression)
        elif term == "0-7":
            terms.append("SUN-SAT")
        else:
            terms.append(re.sub(r"(?<![#/0-9])0*([0-7])(?![0-9])", lambda day: DAY_NAMES[int(day[1])], term))
    return ",".join(terms)


def weekdays_of(fields: list[str]) -> list[str]:
    days = compile_cron(" ".join(fields)).weekdays
    return list(dict.fromkeys(name for day, name in enumerate(DAY_NAMES) if day in days))


def as_calendar(fields: list[str], years: str = "*") -> str | None:
    """The calendar expression for six valid fields, where both day fields must match. `None` if there is none."""
    matches = compile_cron(" ".join(fields))
    weekdays = {day for day in matches.weekdays if isinstance(day, int)}
    if matches.days == {CronSim.LAST}:
        days = "~1"
    elif min(matches.days) > 0:
        days = "-" + _listed(matches.days, 31)
    else:
        return None
    if weekdays != matches.weekdays:
        (nth, *others) = matches.weekdays
        if others or isinstance(nth, int) or days != "-*":
            return None
        weekdays = {nth[0]}
        days = "~1..7" if nth[1] == CronSim.LAST else f"-{nth[1] * 7 - 6}..{min(nth[1] * 7, 31)}"
    names = list(dict.fromkeys(DAY_NAMES[day].title() for day in sorted(weekdays)))
    time = [
        field if re.fullmatch(r"\*(/[0-9]+)?", field) else _listed(values, None, "02")
        for field, values in zip(fields[2::-1], (matches.hours, matches.minutes, matches.seconds), strict=True)
    ]
    date = f"{years}-{_listed(matches.months, 12)}{days}"
    return f"{','.join(names) if len(names) < 7 else ''} {date} {':'.join(time).removesuffix(':00')}".strip()


def _listed(values: Collection[int], size: int | None, style: str = "") -> str:
    return "*" if len(values) == size else ",".join(ranges(values, "..", lambda value: format(value, style)))


def _by_name(fields: list[str]) -> dict[str, str]:
    return dict(zip(list(_FIELDS)[-len(fields) :], fields, strict=True))


def _rewrite_range(name: str, term: str) -> str:
    numbered = term
    if name == "month":
        numbered = re.sub("[A-Z]+", lambda word: str(MONTH_NUMBERS.get(word[0].lower(), word[0])), term)
    return unwrap(name, numbered, "-") or term


def _rewrite_weekdays(name: str, term: str) -> str:
    """Rewrite `FRIL`, and a range that runs up to or through Sunday, neither of which cronsim reads."""
    if term.endswith("L") and (day := _DAY_NUMBERS.get(term[:-1])) is not None:
        return f"{day}L"
    ends = re.fullmatch(r"([A-Z]{3}|[0-7])-([A-Z]{3}|[0-7])(/[0-9]+)?", term)
    if ends is None:
        return term
    first, last = _DAY_NUMBERS.get(ends[1]), _DAY_NUMBERS.get(ends[2])
    step = int(ends[3][1:]) if ends[3] else 1
    if first is None or last is None or first <= last or not 0 < step <= 7:
        return term
    if last == 0:
        return f"{first}-7{ends[3] or ''}"
    return ",".join(str(day % 7) for day in range(first, last + 8, step))


def _bad_field(fields: list[str]) -> str | None:
    try:
        compile_cron(" ".join(fields))
    except CronSimError as error:
        return str(error).removeprefix("Bad ")
    return None

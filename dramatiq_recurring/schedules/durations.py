"""Lengths of time, to and from text."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from .base import ScheduleError
from .text import quote, tidy

MAX_DURATION = timedelta(days=3660)


class Unit(NamedTuple):
    symbol: str
    word: str
    microseconds: int
    spellings: tuple[str, ...] = ()


_WEEK = Unit("w", "week", 7 * 86_400_000_000, ("wk", "wks"))
_DAY = Unit("d", "day", 86_400_000_000)
_BELOW_A_DAY = (
    Unit("h", "hour", 3_600_000_000, ("hr", "hrs")),
    Unit("m", "minute", 60_000_000, ("min", "mins")),
    Unit("s", "second", 1_000_000, ("sec", "secs")),
    Unit("ms", "millisecond", 1000, ("msec", "msecs", "millis")),
    Unit("us", "microsecond", 1, ("usec", "usecs")),
)
_ALL = (_WEEK, _DAY, *_BELOW_A_DAY)
_UNITS = {name: unit for unit in _ALL for name in (unit.symbol, unit.word, f"{unit.word}s", *unit.spellings)}
UNIT_WORDS = frozenset(unit.word for unit in _ALL)

_MICROSECOND = timedelta(microseconds=1)
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:,? and (?=.)|, ?(?=.)| )?")
_ISO_8601 = re.compile(rf"p(?=.)((?:{_NUMBER}[ymwd])*)(?:t((?:{_NUMBER}[hms])+))?")
_UNEVEN = re.compile(r"(?<![a-z])(mo|mos|months?|quarters?|y|yrs?|years?)$|(?<![a-z])(months?|years?) ")


def parse_duration(value: object, *, zero: bool = False, lead: str = "") -> timedelta:
    """A duration, from a `timedelta` or from text with units such as `"1h 30m"`. It is positive, or may be `zero`.

    `lead` ("every ", say) goes in front of what an error suggests.
    """
    if isinstance(value, timedelta):
        shown, microseconds = format_duration(value), value // _MICROSECOND
    elif isinstance(value, str):
        shown = tidy(value)
        microseconds = _read_text(shown, lead)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        number = quote(value) if 0 < value < 1e12 and "e" not in quote(value) else "60"
        raise ScheduleError(f'{quote(value)} has no unit. Write "{lead}{number}s".')
    else:
        raise ScheduleError(f'{quote(value)} is not a duration. Write text such as "{lead}30s", or give a timedelta.')

    if microseconds < 0 or not (microseconds or zero):
        raise ScheduleError(f'{quote(shown)} is not above zero. Write a positive duration, such as "{lead}5s".')
    if microseconds > MAX_DURATION // _MICROSECOND:
        raise ScheduleError(f'{quote(shown)} is too long. Write at most "{lead}{format_duration(MAX_DURATION)}".')
    return timedelta(microseconds=microseconds)


def _read_text(shown: str, lead: str) -> int:
    text = shown.lower().removeprefix("-")
    if iso := _ISO_8601.fullmatch(text):
        # Before the T, an M is months.
        text = iso[1].replace("y", "years ").replace("m", "months ") + (iso[2] or "")
    amounts: dict[Unit, Decimal] = {}
    position = 0
    while position < len(text) or not amounts:
        term = _TERM.match(text, position)
        if term is None or term[2] not in _UNITS:
            raise ScheduleError(f"{quote(shown)} {_diagnose(text, lead)}")
        unit = _UNITS[term[2]]
        if unit in amounts:
            raise ScheduleError(f'{quote(shown)} gives {unit.word}s twice. Write each unit once: "{lead}1h 30m".')
        amounts[unit] = Decimal(term[1])
        position = term.end()
    total = round(sum(amount * unit.microseconds for unit, amount in amounts.items()))
    return -total if shown.startswith("-") else total


def _diagnose(text: str, lead: str) -> str:
    if re.fullmatch(_NUMBER, text) and not re.fullmatch("0[0-9]{3}", text):  # 0500 is a time of day.
        return f'has no unit. Write "{lead}{text if 0 < float(text) < 1e12 else 60}s".'
    if clock := re.fullmatch(r"([0-9]{1,3}):([0-9]{2})", text):
        large, small = int(clock[1]), int(clock[2])
        return f'has no units. Write "{lead}{large}h {small}m" or "{lead}{large}m {small}s".'
    if _UNEVEN.search(text):
        by_date = ', or a schedule by date, such as "monthly" or "yearly"' if lead else ""
        return f'has no fixed length. Write days, such as "{lead}30d"{by_date}.'
    by_clock = ' For a time of day, write "daily 10:00" or "Mon..Fri 10:00 Europe/Berlin".' if lead else ""
    return f'is not a duration. Write numbers with units (ms, s, m, h, d, w), such as "{lead}1h 30m".{by_clock}'


def format_duration(duration: timedelta) -> str:
    """The exact duration as short text, such as `"1h 30m"`. Zero is `"0s"`, and a negative one starts with `-`."""
    sign = "-" if duration < timedelta(0) else ""
    return sign + (" ".join(f"{count}{unit.symbol}" for count, unit in _split(duration)) or "0s")


def duration_in_words(duration: timedelta) -> str:
    return " ".join(f"{count} {unit.word}{'' if count == 1 else 's'}" for count, unit in _split(duration))


def _split(duration: timedelta) -> list[tuple[int, Unit]]:
    rest = abs(duration // _MICROSECOND)
    parts = []
    # People say "24h" and "36h", and count in days only from two.
    for unit in (_DAY, *_BELOW_A_DAY) if rest >= 2 * _DAY.microseconds else _BELOW_A_DAY:
        count, rest = divmod(rest, unit.microseconds)
        if count:
            parts.append((count, unit))
    return parts

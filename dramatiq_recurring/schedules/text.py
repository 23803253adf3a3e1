"""Tidying what people type, and quoting it back to them."""

import re
from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import groupby

from .base import ScheduleError

MAX_LENGTH = 1000

# Zero-width spaces and byte order marks come along with pasted text, and `split` doesn't count them as space.
_INVISIBLE = dict.fromkeys([0x200B, 0xFEFF], " ")
# Word processors and wikis turn a typed hyphen into one of these.
_DASHES = dict.fromkeys([0x2010, 0x2011, 0x2013, 0x2212], "-")
_PASTED = _INVISIBLE | _DASHES
_SPACED_COMMA = re.compile(r"(?<=\d), (?=\d)|(?<=[a-z]), (?=[a-z])", re.IGNORECASE)


def tidy(text: str) -> str:
    """The text with single spaces between its words and none round them."""
    check_length(text)
    return " ".join(text.translate(_PASTED).split())


def check_length(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise ScheduleError(f"{quote(text)} is too long. Write at most {MAX_LENGTH} characters.")


def split_fields(text: str) -> list[str]:
    """The fields of a cron or calendar expression. `Mon, Wed` is one field."""
    return _SPACED_COMMA.sub(",", tidy(text)).split()


def read_iso(text: str) -> datetime | None:
    """An ISO 8601 date and time, naive unless it ends in an offset or "UTC". None if the text is anything else."""
    try:
        return datetime.fromisoformat(tidy(text).upper().replace(" UTC", "Z"))
    except ValueError:
        return None


def read_instant(value: object) -> datetime:
    """An aware datetime, from one or from ISO text with an offset."""
    moment = read_iso(value) if isinstance(value, str) else value
    if not isinstance(moment, datetime):
        raise ScheduleError(
            f'{quote(value)} is not a date and time. Write one like "2027-01-01T03:00:00+00:00", '
            "or give an aware datetime."
        )
    if moment.utcoffset() is None:
        instead = (
            f'Write its offset, as in "{moment.isoformat()}+00:00"'
            if isinstance(value, str)
            else 'Write datetime(..., tzinfo=ZoneInfo("Europe/Berlin")) or datetime.now(UTC) + timedelta(...)'
        )
        raise ScheduleError(f"{moment.isoformat()} has no time zone. {instead}.")
    return moment


def ranges(values: Iterable[int], dash: str, name: Callable[[int], str] = str) -> list[str]:
    """The values in order, each by its `name`. Three or more in a row are a range, with `dash` between its ends."""
    terms: list[str] = []
    for _, pairs in groupby(enumerate(sorted(values)), key=lambda pair: pair[1] - pair[0]):
        run = [name(value) for _, value in pairs]
        terms += [f"{run[0]}{dash}{run[-1]}"] if len(run) > 2 else run
    return terms


def join(words: Iterable[str], conjunction: str = "and") -> str:
    *most, last = words
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def quote(value: object) -> str:
    """A value as an error shows it: on one line, and cut short if it is long."""
    if isinstance(value, int) and value.bit_length() > 200:
        return "A huge number"  # `repr` raises on the very largest.
    shown = value if isinstance(value, str) else repr(value)
    if len(shown) > 80:
        shown = shown[:77] + "..."
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
    return f'"{shown}"' if isinstance(value, str) else shown

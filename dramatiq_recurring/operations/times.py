"""Times as a person reads and types them. They are read in the zone and in any form that they are shown in."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from ..schedules import parse_duration
from ..schedules.clock_changes import past_any_gap
from ..schedules.text import read_iso, tidy

#: Writes a time for one reader.
Writer = Callable[[datetime], str]

_YEARS = range(1970, 2200)
#: A weekday before a time, and another zone's time in brackets after it, as the dashboard and `upcoming` show them.
_SHOWN = re.compile(r"(?:(?P<weekday>[A-Z]{3}),? )?(?P<time>.*?)(?: \(.*\))?")
_BRIEF = re.compile(r"(?:(?P<day>\d\d? [A-Z]{3})(?: (?P<year>\d{4}))? )?(?P<hour>\d\d?)(?P<rest>:\d\d\S*)")
_EXACT = re.compile(r"\b(?:19|20|21)\d\d-[01]\d-[0-3]\dT\d\d:\d\d:\d\d[+-]\d\d:\d\d")


def read(option: str, text: str, zone: ZoneInfo, now: Callable[[], datetime]) -> datetime:
    """An ISO date or time, one as `brief` writes it, `now`, or the like of `3d ago`. With no offset it is in `zone`."""
    clean = tidy(text).upper()
    if clean == "NOW":
        return now()
    ago = parse_duration(clean.lower().removesuffix(" ago")) if clean.endswith(" AGO") else None
    try:
        moment = _parse(clean, zone, now) if ago is None else now() - ago
    except (ValueError, OverflowError):
        raise ValueError(
            f"{option} {text!r} is not an ISO time. Write one like 2027-01-01T09:00, 2027-01-01T09:00+01:00, "
            "'Fri 1 Jan 09:00', '3d ago' or now."
        ) from None
    if moment.year not in _YEARS:
        raise ValueError(f"{option} {text!r} is out of range. Write a time from {_YEARS[0]} to {_YEARS[-1]}.")
    moment = moment if moment.tzinfo else past_any_gap(moment, zone)
    first, second = (moment.replace(tzinfo=moment.tzinfo or zone, fold=fold) for fold in (0, 1))
    if first.astimezone(UTC) < second.astimezone(UTC):
        raise ValueError(f"{option} {text!r} comes twice in {zone}. Write {first.isoformat()} or {second.isoformat()}.")
    return first.astimezone(UTC)


def _parse(clean: str, zone: ZoneInfo, now: Callable[[], datetime]) -> datetime:
    shown = _SHOWN.fullmatch(clean)
    assert shown is not None
    text = shown["time"]
    if parts := _BRIEF.fullmatch(text):
        day = now().astimezone(zone)
        if parts["day"]:
            day = datetime.strptime(f"{parts['day']} {parts['year'] or day.year}", "%d %b %Y")
        text = f"{day.date()}T{parts['hour']:0>2}{parts['rest']}"
    moment = read_iso(text)
    if moment is None or shown["weekday"] not in (None, f"{moment:%a}".upper()):
        raise ValueError(clean)
    return moment


def brief(moment: datetime, zone: ZoneInfo, now: datetime, *, seconds: bool = False) -> str:
    """With as much of the date as differs from today's, and with its offset only in an hour that comes twice."""
    local, today = moment.astimezone(zone), now.astimezone(zone)
    repeated = local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()
    stated = local if repeated else local.replace(tzinfo=None)
    time = stated.isoformat(timespec="seconds" if seconds or local.second else "minutes").partition("T")[2]
    if local.date() == today.date():
        return time
    return f"{local:%a} {local.day} {local:%b}{'' if local.year == today.year else f' {local.year}'} {time}"


def on_clock(moment: datetime, zone: ZoneInfo) -> str:
    """For a place that names the zone already."""
    return f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def exact(moment: datetime, zone: ZoneInfo) -> str:
    """With its offset and no space, so that it can be pasted into any command."""
    return moment.astimezone(zone).isoformat(timespec="seconds")


def rewritten(text: str, write: Writer) -> str:
    """Errors and stored actions give times in a chain's zone, where a night can have another date than the reader's."""
    return _EXACT.sub(lambda found: write(moment) if (moment := read_iso(found[0])) else found[0], text)

"""Times as a person reads and types them. They are read in the zone that they are shown in."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from ..schedules import parse_duration
from ..schedules.clock_changes import past_any_gap
from ..schedules.text import read_iso, tidy


def read(option: str, text: str, zone: ZoneInfo, now: Callable[[], datetime]) -> datetime:
    """An ISO date or time, `now`, or the like of `3d ago`. With no offset it is in `zone`."""
    clean = tidy(text).upper()
    if clean == "NOW":
        return now()
    if clean.endswith(" AGO"):
        return now() - parse_duration(clean.lower().removesuffix(" ago"))
    try:
        if (moment := read_iso(text)) is None:
            raise ValueError(text)
        moment = moment if moment.tzinfo else past_any_gap(moment, zone)
        first, second = (moment.replace(tzinfo=moment.tzinfo or zone, fold=fold) for fold in (0, 1))
        repeated = first.astimezone(UTC) < second.astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{option} {text!r} is not an ISO time. Write one like 2027-01-01T09:00, 2027-01-01T09:00+01:00, "
            "'3d ago' or now."
        ) from None
    if repeated:
        raise ValueError(f"{option} {text!r} comes twice in {zone}. Write {first.isoformat()} or {second.isoformat()}.")
    return first.astimezone(UTC)


def on_clock(moment: datetime, zone: ZoneInfo) -> str:
    """For a place that names the zone already."""
    return f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def exact(moment: datetime, zone: ZoneInfo) -> str:
    """With its offset and no space, so that it can be pasted into any command."""
    return moment.astimezone(zone).isoformat(timespec="seconds")

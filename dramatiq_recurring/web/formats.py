"""What templates use to write times, links and users' text."""

import json
import re
from collections.abc import Collection
from datetime import datetime
from typing import Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from flask import g, request, url_for
from markupsafe import Markup, escape

from ..errors import masked
from ..operations import selection, times, words
from ..rules import grid
from ..schedules import ScheduleError, format_duration, parse_zone


def without_passwords(value: object) -> object:
    """Applied to everything that a template writes, so that no place can be forgotten."""
    if isinstance(value, str | Exception) and not isinstance(value, Markup):
        # Stored JSON can hold half a surrogate pair, which no response could.
        return masked(str(value)).encode(errors="replace").decode()
    return value


def zone_or_utc(name: str | None) -> ZoneInfo:
    try:
        return parse_zone(name or "UTC")
    except ScheduleError:
        return parse_zone("UTC")


def link(view: str, action: str | None = None, /, **query: object) -> str:
    """Names go in the query, where slashes and dots in them mean nothing to a browser or a proxy."""
    given = urlencode({name: value for name, value in query.items() if value})
    return url_for(view, action=action) + (f"?{given}" if given else "")


def here(**changes: object) -> str:
    """This view's address, with some of its query changed."""
    kept = {name: request.args.get(name) for name in ("name", "actor", "q", "state", "window", "only", "page")}
    return link(request.endpoint or "overview", None, **kept | changes)


def clock(moment: datetime, seconds: bool = False) -> str:
    return times.brief(moment, g.zone, g.now, seconds=seconds)


def both_clocks(schedule: str) -> times.Writer:
    """Writes a time in the reader's zone, with the schedule's own in brackets where that differs."""
    return lambda moment: f"{clock(moment)} ({own})" if (own := own_clock(moment, schedule)) else clock(moment)


def own_clock(moment: datetime, schedule: str) -> str:
    """The same moment in the schedule's zone, or nothing if it has none or that reads the same."""
    name = grid.zone(schedule) if schedule else None
    if name is None:
        return ""
    own, readers = moment.astimezone(parse_zone(name)), moment.astimezone(g.zone)
    if own.utcoffset() == readers.utcoffset():
        return ""
    day = "" if own.date() == readers.date() else f"{own:%a} "
    return f"{day}{own:%H:%M} {name.rpartition('/')[2].replace('_', ' ')}"


def values(stored: str, secret_args: Collection[int] | None = None) -> list[tuple[object, str]]:
    """Saved state or, given `secret_args`, arguments: each value with its name or position, and without secrets."""
    try:
        found = json.loads(words.without_secrets(stored, secret_args or ()))
    except ValueError:
        return [("", stored)]
    if secret_args is not None:
        found = dict(enumerate(found[0], 1)) | found[1]
    pairs = found.items() if isinstance(found, dict) else [("", found)]
    return [(name, each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)) for name, each in pairs]


def prose(text: object) -> Markup:
    """One of our own messages, with what it has in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(without_passwords(text))))


FILTERS: dict[str, Any] = {
    "clock": clock,
    "own_clock": own_clock,
    "values": values,
    "prose": prose,
    "number": "{:,}".format,
    "counted": words.count,
    "roughly": words.roughly,
    "finely": words.finely,
    "duration": format_duration,
    "label": selection.label,
}
GLOBALS: dict[str, Any] = {"link": link, "here": here, "both_clocks": both_clocks, "words": words, "times": times}

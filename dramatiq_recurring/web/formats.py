"""What templates use to write times, links and users' text."""

from __future__ import annotations

import json
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from flask import g, request, url_for
from markupsafe import Markup

from ..operations import describing, selection, words
from ..rules import grid
from ..schedules import ScheduleError, format_duration, parse_zone


def without_passwords(value: object) -> object:
    """Applied to everything that a template writes, so that no place can be forgotten."""
    if isinstance(value, str | Exception) and not isinstance(value, Markup):
        return words.masked(str(value))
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
    """In the reader's zone, with as much of the date as differs from today's."""
    local, today = moment.astimezone(g.zone), g.get("now", datetime.now(UTC)).astimezone(g.zone)
    time = f"{local:%H:%M:%S}" if seconds or local.second else f"{local:%H:%M}"
    if local.date() == today.date():
        return time
    return f"{local:%a} {local.day} {local:%b}{'' if local.year == today.year else f' {local.year}'} {time}"


def own_clock(moment: datetime, schedule: str) -> str:
    """The same moment in the schedule's zone, or nothing if it has none or that reads the same."""
    name = grid.zone(schedule)
    if name is None:
        return ""
    own, readers = moment.astimezone(parse_zone(name)), moment.astimezone(g.zone)
    if own.utcoffset() == readers.utcoffset():
        return ""
    day = "" if own.date() == readers.date() else f"{own:%a} "
    return f"{day}{own:%H:%M} {name.rpartition('/')[2].replace('_', ' ')}"


def pretty(stored: str, secret_args: Collection[int] = ()) -> str:
    """Saved state or arguments, laid out and without their secrets."""
    try:
        value = json.loads(words.without_secrets(stored, secret_args))
    except ValueError:
        return stored
    line = json.dumps(value, ensure_ascii=False)
    text = line if len(line) <= 60 else json.dumps(value, ensure_ascii=False, indent=2)
    return text.encode(errors="replace").decode()


FILTERS: dict[str, Any] = {
    "clock": clock,
    "own_clock": own_clock,
    "pretty": pretty,
    "number": "{:,}".format,
    "counted": words.count,
    "roughly": words.roughly,
    "finely": words.finely,
    "duration": format_duration,
    "masked": words.masked,
    "problems": words.problems,
    "label": selection.label,
    "failing": describing.failing,
}
GLOBALS: dict[str, Any] = {"link": link, "here": here, "verdict": words.verdict}

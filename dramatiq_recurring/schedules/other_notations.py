"""Refusing schedules in notations that are neither cron nor calendar expressions, with what to write here."""

import re

from .base import ScheduleError
from .names import WEEKDAYS
from .text import quote

_UNITS = {"SECONDLY": "s", "MINUTELY": "m", "HOURLY": "h", "DAILY": "d", "WEEKLY": "w"}
_DAYS = {name[:2].upper(): name[:3] for name in WEEKDAYS}
_LISTS = ("BYMONTH", "BYMONTHDAY", "BYHOUR", "BYMINUTE", "BYSECOND")


def refuse_other_notations(text: str) -> None:
    if rule := re.search(r"(?:[A-Z]+=[^; ]+;)*FREQ=\S*", text.upper()):
        parts = dict(part.partition("=")[::2] for part in rule[0].split(";") if part)
        same = _rule_as_schedule(parts)
        instead = f'"{same}"' if same else 'a schedule such as "Mon,Wed 09:00", "0 9 * * MON#1" or "every 2w"'
        raise ScheduleError(
            f"{quote(text)} is an iCalendar RRULE, which takes what it leaves out from a start date. Write {instead}."
        )
    if repeat := re.fullmatch(r"R[0-9]*/(?:([^/ ]+)/)?(P[^/ ]+)", text.upper()):
        start = f" from {repeat[1]}" if repeat[1] else ""
        raise ScheduleError(
            f"{quote(text)} is an ISO 8601 repeating interval. Write {quote(f'every {repeat[2]}{start}')}, "
            "with ends_at if it should stop."
        )


def _rule_as_schedule(parts: dict[str, str]) -> str | None:
    """The same schedule as text, with midnight for a time that is left out. `None` unless the rule is a plain one."""
    frequency, interval = parts.pop("FREQ"), parts.pop("INTERVAL", "1")
    if not parts and frequency in _UNITS and re.fullmatch("[1-9][0-9]{0,2}", interval):
        return f"every {interval}{_UNITS[frequency]}"
    days = parts.pop("BYDAY").split(",") if "BYDAY" in parts else []
    plain = all(name in _LISTS and re.fullmatch(r"[0-9]{1,2}(,[0-9]{1,2})*", value) for name, value in parts.items())
    dated = bool(days) or "BYMONTHDAY" in parts
    complete = {"DAILY": True, "WEEKLY": bool(days), "MONTHLY": dated, "YEARLY": dated}.get(frequency)
    if interval != "1" or not plain or not complete or not set(days) <= set(_DAYS):
        return None
    date = f"*-{parts.get('BYMONTH', '*')}-{parts.get('BYMONTHDAY', '*')}"
    time = ":".join(parts.get(name, "0").zfill(2) for name in _LISTS[2:]).removesuffix(":00")
    return " ".join(
        filter(None, [",".join(_DAYS[day] for day in days), "" if days and date == "*-*-*" else date, time])
    )

"""Checks declared chains in to Sentry's cron monitors.

A run checks in once, when it is over. A check-in at its start would have to be closed by whichever worker ran its last
step or retry, and Sentry raises a timeout if its rate limit drops that.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING
from zlib import crc32

from cronsim import CronSim

from .backends.base import missing_extra
from .rules import chains, grid, health
from .rules.chain_records import Cause, Chain
from .rules.terms import terms
from .rules.units import MINUTE, SECOND, from_datetime, to_datetime
from .schedules import parse_zone
from .schedules.wall_clock import WallClockSchedule
from .telemetry import Observer

try:
    import sentry_sdk
    from sentry_sdk.crons import capture_checkin
except ImportError as error:
    raise missing_extra("sentry") from error

if TYPE_CHECKING:
    from sentry_sdk._types import MonitorConfig

__all__ = ["CronMonitors"]

#: Runs closer together than this check in once a minute, since Sentry drops a monitor's check-ins beyond six a minute.
_APART = 15 * SECOND
#: Sentry refuses a monitor with a longer margin, and cuts a longer slug short.
_LONGEST_MARGIN, _LONGEST_SLUG = 7 * 24 * 60 * MINUTE, 50


class CronMonitors(Observer):
    """Gives each declared chain a monitor, made from its schedule. Call `sentry_sdk.init` as usual."""

    def __init__(self) -> None:
        #: By chain, the last pause or change of schedule that this process reported to Sentry.
        self._told: dict[str, tuple[int, bool]] = {}

    def pass_recorded(self, before: Chain, after: Chain) -> None:
        entry, following = after.last, chains.scheduled(after)
        if after.spec.run_time or entry is None or entry.cause is not Cause.SCHEDULE:
            return
        # The run isn't over while a step is to come, or a retry that is due before the chain would be stale.
        stale = health.stale_at(after)
        too_late = entry.again and following is not None and stale is not None and stale[0] < following.due
        if following is not None and following.scheduled_at == entry.occurrence and not too_late:
            return
        # Whether this minute has had its check-in is read from the chain's record, so that all workers agree on it.
        if health.failing(after):
            latest = before.last.ended if before.last else 0
        else:
            latest = before.marks.get(entry.step, chains.NO_STATE).healthy_at or 0
        if following is None or following.due - entry.ended >= _APART or latest // MINUTE != entry.ended // MINUTE:
            _check_in(after, entry.ended, None if after.spec.sequence else (entry.ended - entry.started) / SECOND)

    def chain_read(self, chain: Chain, now: int) -> None:
        """A monitor changes only with a check-in, and must not go on expecting runs that were paused or moved."""
        change = chain.since, chains.stopped(chain)
        if chain.last and (change[1] or chain.since > chain.last.ended) and self._told.get(chain.name) != change:
            self._told[chain.name] = change
            _check_in(chain, now, None)

    def force_flush(self) -> None:
        sentry_sdk.flush()


def _check_in(chain: Chain, now: int, duration: float | None) -> None:
    status = "error" if health.failing(chain) else "ok"
    capture_checkin(_slug(chain.name), status=status, duration=duration, monitor_config=_monitor(chain, now))


def _slug(name: str) -> str:
    """A name that loses more than its dots and colons gets a checksum, so that it shares no other's monitor."""
    slug = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-_")
    if slug == re.sub("[.:]", "-", name) and len(slug) <= _LONGEST_SLUG:
        return slug
    return f"{slug[: _LONGEST_SLUG - 9].rstrip('-')}-{crc32(name.encode(errors='replace')):08x}".lstrip("-")


def _monitor(chain: Chain, now: int) -> MonitorConfig:
    """A monitor that doesn't call the next run missed before the chain would be stale."""
    if (attempt := chains.scheduled(chain)) is None or chains.stopped(chain):
        return {"schedule": {"type": "interval", "value": 100, "unit": "year"}}
    spec, limits, text, due = chain.spec, terms(chain), chains.schedule(chain), attempt.due
    schedule, period = grid.cadence(text).schedule, grid.period(text) or 0
    allowance = health.RECOVERY + sum(step.allowance for step in spec.steps)
    allowance = max(allowance, (limits.stale_after or 0) - period)
    # Sentry rounds the time that it expects down to a minute.
    margin = min(MINUTE + limits.jitter + allowance, _LONGEST_MARGIN)
    # One failure among a fast chain's many successes would otherwise open an issue, and close it within seconds.
    common: MonitorConfig = {"checkin_margin": _minutes(margin), "failure_issue_threshold": 1 + (0 < period < MINUTE)}
    if isinstance(schedule, WallClockSchedule) and (crontab := schedule.crontab()):
        # Sentry also reads a crontab with cronsim. It won't do if `next_in` or a clock change puts our run too late.
        expected = next(CronSim(crontab, to_datetime(now).astimezone(parse_zone(schedule.zone))), None)
        if expected is not None and due + allowance <= from_datetime(expected) + margin:
            return common | {"schedule": {"type": "crontab", "value": crontab}, "timezone": schedule.zone}
    # Sentry counts an interval from the latest check-in, so each check-in can give the real wait until the next run.
    wait = _minutes(max(due - now, grid.cadence(text).interval, MINUTE))
    if wait % 60:
        return common | {"schedule": {"type": "interval", "value": wait, "unit": "minute"}}
    return common | {"schedule": {"type": "interval", "value": wait // 60, "unit": "hour"}}


def _minutes(duration: int) -> int:
    return -(-duration // MINUTE)

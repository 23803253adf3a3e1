"""What each command does."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.resources import files
from zoneinfo import ZoneInfo

from .. import backends
from ..operations import selection, words
from ..schedules import parse_schedule, parse_zone, zone_data_version
from ..schedules.wall_clock import WallClockSchedule
from . import history_table, status_table
from .failures import Failure
from .output import Output
from .target import Target

UNHEALTHY = 1


def run(options: Namespace, target: Target, output: Output) -> int:
    """Gives the exit status. Errors are raised."""
    return _COMMANDS[options.command](options, target, output) or 0


def _status(options: Namespace, target: Target, output: Output) -> None:
    named = selection.named(target.control, options.name)
    chains = selection.narrowed(named, options.state or (), options.problems)
    limit = selection.ROW_LIMIT if options.limit is None and not options.json else options.limit
    shown = selection.by_urgency(chains)[: limit or None]
    if options.json:
        output.json(shown)
    elif chains:
        status_table.show(output, shown, chains)
    else:
        output.lines(["No chain matches." if named or options.name else target.no_chains()])


def _check(options: Namespace, target: Target, output: Output) -> int:
    declared = target.declared()
    chains = target.control.status()
    if not chains and not declared:
        raise Failure(target.no_chains())
    missing = sorted(declared.difference(chain.name for chain in chains)) if declared else []
    found = [(name, ("missing",), "missing: the app declares it, but no worker has created it") for name in missing]
    unhealthy = [(chain.name, chain.problems, "; ".join(words.problems(chain))) for chain in chains if chain.problems]
    every, total = [*found, *unhealthy], len(chains) + len(missing)
    if options.json:
        listed = [{"name": name, "problems": problems, "detail": detail} for name, problems, detail in every]
        output.json({"healthy": not every, "chains": total, "unhealthy": listed})
    else:
        output.lines([*(f"{name}: {detail}" for name, _, detail in every), words.verdict(total, len(every))])
    return UNHEALTHY if every else 0


def _history(options: Namespace, target: Target, output: Output) -> None:
    passes = target.control.history(options.name)
    if options.json:
        output.json(passes)
    elif passes:
        history_table.show(output, options.name, passes)
    else:
        output.lines([f"No pass of {options.name} has ended yet."])


def _pause(options: Namespace, target: Target, output: Output) -> None:
    target.control.pause(options.name, options.reason)
    _confirm(options, output, f"Paused {options.name}. A running pass will finish.", paused=True)


def _resume(options: Namespace, target: Target, output: Output) -> None:
    target.control.resume(options.name)
    _confirm(options, output, f"Resumed {options.name}.", paused=False)


def _trigger(options: Namespace, target: Target, output: Output) -> None:
    target.control.trigger(options.name)
    _confirm(
        options, output, f"Triggered {options.name}. It runs once a worker and its lease are free.", triggered=True
    )


def _cancel(options: Namespace, target: Target, output: Output) -> None:
    if target.control.cancel(options.name):
        _confirm(options, output, f"Cancelled {options.name}. It stops by its lease's next renewal.", cancelled=True)
    else:
        _confirm(options, output, f"No pass of {options.name} is running.", cancelled=False)


def _remove(options: Namespace, target: Target, output: Output) -> None:
    target.control.remove(options.name)
    _confirm(options, output, f"Removed {options.name}, with its state and history.", removed=True)


def _confirm(options: Namespace, output: Output, sentence: str, **result: bool) -> None:
    if options.json:
        output.json({"name": options.name, **result})
    else:
        output.lines([sentence])


def _next(options: Namespace, target: Target, output: Output) -> None:
    zone = parse_zone(options.timezone or (target.app.catalog.timezone if target.app else "UTC"))
    schedule = parse_schedule(options.expression, zone)
    if isinstance(schedule, WallClockSchedule):
        zone = parse_zone(schedule.zone)
    moment = datetime.now(UTC).replace(microsecond=0) if options.after is None else _moment(options.after, zone)
    times: list[datetime] = []
    while len(times) < options.count and (following := schedule.next_after(moment)) is not None:
        moment = following
        times.append(moment.astimezone(zone))
    if options.json:
        output.json([time.isoformat() for time in times])
    else:
        end = ["It has no later occurrence."] if len(times) < options.count else []
        rules = "" if zone.key == "UTC" else f"With tzdata {zone_data_version()}: "
        output.lines([rules + schedule.explain(), *(f"  {time:%a} {time.isoformat(' ')}" for time in times), *end])


def _moment(text: str, zone: ZoneInfo) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise Failure(f"--after {text!r} is not an ISO time. Write one like 2027-01-01T09:00:00+00:00.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)


def _schema(options: Namespace, target: Target, output: Output) -> None:
    # Not through `PostgresBackend.schema()`: whoever applies the SQL may not have psycopg.
    sql = files(backends).joinpath("postgres.sql").read_text()
    if options.json:
        output.json(sql)
    else:
        output.lines(sql.splitlines())


_COMMANDS: dict[str, Callable[[Namespace, Target, Output], int | None]] = {
    "status": _status,
    "check": _check,
    "history": _history,
    "pause": _pause,
    "resume": _resume,
    "trigger": _trigger,
    "cancel": _cancel,
    "remove": _remove,
    "next": _next,
    "schema": _schema,
}

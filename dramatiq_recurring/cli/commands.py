"""The commands that only read. The rest are in `actions`."""

import gc
from argparse import Namespace
from collections import Counter
from datetime import UTC, datetime
from importlib.resources import files
from itertools import islice

from msgspec.structs import asdict

from .. import backends
from ..backends.findings import Finding
from ..operations import previews, selection, times, words
from ..operations.overview import Overview
from ..operations.selection import STATES
from ..rules import grid
from ..schedules import format_duration, parse_schedule, parse_zone, zone_data_version
from . import chain_details, history_table, lease_table, status_table
from .arguments import LEASE, LIMIT, NAME, ZONE, Option, command, duration, number, zone_name
from .output import UNHEALTHY, Cell, Output, Row
from .target import Target

#: Passes of each chain in the `upcoming` table, so that a fast chain doesn't hide the others.
_UPCOMING_EACH = 3
#: More messages than any line has room for.
_ALL_WAITING = 10**8
_MOST_OCCURRENCES = 10_000


def run(options: Namespace, target: Target, output: Output) -> int:
    """Run the function that the parser chose, and give the exit status. Errors are raised."""
    return options.function(options, target, output) or 0


@command("show what runs next, what is late and why; with one chain's name, everything about it", LIMIT, ZONE)
@Option("name", nargs="?", default="", metavar="NAME", help="the start of a name; * matches any text")
@Option("--state", action="append", choices=STATES, metavar="STATE", help=f"repeatable: {', '.join(STATES)}")
@Option("--problems", action="store_true", help="only the chains that `check` would name")
@Option("--leases", action="store_true", help="the shared leases in use, in place of the chains")
def _status(options: Namespace, target: Target, output: Output) -> None:
    control, limit = target.control, _limit(options)
    if options.leases:
        _leases(options, target, output, limit)
        return
    states = options.state or ()
    filtered = states or options.problems or options.limit is not None
    detail = selection.exactly(control, options.name) if options.name and not filtered else None
    if detail:
        named = found = Overview(detail.status.at, [detail.status], [], [])
    else:
        # With no limit, every match must be read. A filter may drop all the crowds, so then they are counted first.
        named = selection.named(control, options.name, (limit or 0) if limit or states or options.problems else None)
        found = selection.narrowed(named, states, options.problems)
    if found.crowds and not limit:
        found = selection.narrowed(selection.named(control, options.name, None), states, options.problems)
    # A crowd has a row of its own, and its chains have theirs only for someone who has asked for them.
    examples = [chain for crowd in found.crowds for chain in crowd.examples] if filtered or options.name else []
    shown = selection.by_urgency([*found.chains, *examples])[: limit or None]
    if options.json:
        more = {key: value for key, value in asdict(detail).items() if key != "status"} if detail else {}
        output.json([asdict(detail.status) | {"detail": more}] if detail else shown)
        return
    findings = selection.findings(control)
    if found.total:
        status_table.show(output, shown, found, None if detail else findings)
    else:
        output.lines(["No chain matches." if named.total or options.name else target.no_chains()])
    if detail:
        zone = target.zone(options.timezone or detail.zone)
        output.lines(["", *chain_details.lines(detail, control.history(options.name), zone)])
    if not (options.name or filtered) and found.leases:
        output.lines([""])
        lease_table.show(output, found.leases, lease_table.BRIEF, found.at)
    if findings:
        output.lines([""])
        output.sentences(map(_finding, findings))


def _leases(options: Namespace, target: Target, output: Output, limit: int | None) -> None:
    if options.state or options.problems:
        raise ValueError("--leases takes only --limit, and a NAME to search for among leases and their holders.")
    leases = selection.leases(target.control.leases(), options.name)
    if options.json:
        output.json(leases[: limit or None])
        return
    if leases:
        lease_table.show(output, leases, limit, target.control.now())
    else:
        output.lines([f"No {'such' if options.name else 'shared'} lease is held or waited for."])
    output.sentences(map(_finding, target.control.findings()))


@command("list the messages that wait for a lease, in order", LEASE, LIMIT)
def _waiting(options: Namespace, target: Target, output: Output) -> None:
    found = target.control.waiting(options.name, _limit(options) or _ALL_WAITING)
    if options.json:
        output.json(found)
    elif found:
        lease_table.show_line(output, found, len(found) == _limit(options), target.control.now())
    else:
        output.lines([f"No message waits for a lease named {options.name}. `status --leases` lists those in use."])


def _limit(options: Namespace) -> int | None:
    """How many rows to give. 0 and None mean all."""
    return selection.ROW_LIMIT if options.limit is None and not options.json else options.limit


def _finding(finding: Finding) -> str:
    return f"{'Problem' if finding.needs_person else 'Note'}: {finding.message}"


@command("exit with 0 if all is well, 1 naming each problem, or 2 if it can't tell")
def _check(options: Namespace, target: Target, output: Output) -> int:
    control = target.control
    selection.declared(control)  # This raises if the app's declarations are wrong, as health can't then be judged.
    fleet = selection.named(control)
    if options.json and any(crowd.problems for crowd in fleet.crowds):
        fleet = selection.named(control, limit=None)
    findings = control.findings()
    if not fleet.total and all(finding.kind != "unserved_line" for finding in findings):
        raise ValueError(target.no_chains())
    troubled = selection.by_urgency(chain for chain in fleet.chains if chain.problems)
    orphans = [crowd for crowd in fleet.crowds if crowd.problems]
    every = [
        *((chain.name, chain.problems, words.problems(chain)) for chain in troubled),
        *((f"{crowd.actor}:*", crowd.problems, selection.crowd_in_words(crowd)) for crowd in orphans),
    ]
    healthy = not every and not any(finding.needs_person for finding in findings)
    if options.json:
        listed = [{"name": name, "problems": problems, "detail": detail} for name, problems, detail in every]
        output.json({"healthy": healthy, "chains": fleet.total, "unhealthy": listed, "findings": findings})
    else:
        verdict = selection.verdict(selection.counts(fleet.chains, fleet.crowds), findings)
        output.lines([*(f"{name}: {detail}" for name, _, detail in every), f"{verdict}."])
        output.sentences(map(_finding, findings))
    return 0 if healthy else UNHEALTHY


def _entry_number(text: str) -> int | str:
    return text if text == "last" else number(1)(text)


@command("list the latest passes of a chain or a step, and what people did to it", NAME, ZONE)
@Option("--failures", action="store_true", help="only passes that failed or were lost")
@Option("--actions", action="store_true", help="with --json, list actions too, as the table does")
@Option("--entry", type=_entry_number, metavar="N", help="one pass in full, by its number or as `last`")
def _history(options: Namespace, target: Target, output: Output) -> None:
    control, name = target.control, options.name
    if options.failures and options.actions:
        raise ValueError("--failures lists only passes. Give it or --actions, but not both.")
    if options.entry is not None:
        _entry(options, target, output)
        return
    # A program that reads the JSON may expect only passes.
    with_actions = options.actions or not (options.json or options.failures)
    entries = control.activity(name) if with_actions else control.history(name, failures=options.failures)
    if options.json:
        output.json(entries)
    elif entries:
        history_table.show(output, name, entries, target.zone(options.timezone, name))
    else:
        output.lines([f"No pass in the history of {name} has {'failed' if options.failures else 'ended yet'}."])


def _entry(options: Namespace, target: Target, output: Output) -> None:
    passes = target.control.history(options.name, failures=options.failures)
    past = next((past for past in passes if options.entry in ("last", past.number)), None)
    if past is None:
        raise ValueError(
            f"The history of {options.name} has no such entry. Without --entry, it lists those that it has."
        )
    if options.json:
        output.json(past)
    else:
        chain = target.control.detail(options.name)
        name = f"{chain.status.name}/{past.actor}" if chain.status.sequence else chain.status.name
        output.lines(history_table.in_full(name, past, target.zone(options.timezone or chain.zone)))


@command("list what will run, in order", LIMIT)
@Option("within", nargs="?", type=duration, default="24h", metavar="DURATION", help="(default: 24h)")
@Option("name", nargs="?", default="*", metavar="NAME", help="only these chains; * matches any text")
@Option("--from", dest="start", metavar="TIME", help="when the window opens (default: now)")
@Option("--timezone", type=zone_name, metavar="ZONE", help="for times (default: the app's, or UTC)")
@Option("--per-chain", type=number(0), metavar="N", help="rows for each chain, or 0 for all (default: 3; all as JSON)")
def _upcoming(options: Namespace, target: Target, output: Output) -> None:
    control, zone = target.control, target.zone(options.timezone)
    start = None if options.start is None else times.read("--from", options.start, zone, control.now)
    limit = _limit(options)
    each = _UPCOMING_EACH if options.per_chain is None and limit and not options.json else options.per_chain
    # One more than is shown tells whether there are more.
    found = control.upcoming(
        options.within, options.name, start=start, limit=limit + 1 if limit else None, per_chain=each or None
    )
    shown = found[: limit or None]
    if options.json:
        output.json([asdict(one) | {"at": one.at.astimezone(zone).isoformat()} for one in shown])
        return
    if not shown:
        output.lines([f"Nothing is due within {format_duration(options.within)}."])
        return
    now = control.now()
    rows = []
    for one in shown:
        at, wait = f"{one.at.astimezone(zone):%a} {times.on_clock(one.at, zone)}", words.roughly(one.at - now)
        name = one.chain if one.cause == "schedule" else f"{one.chain} ({one.cause})"
        rows.append(Row([Cell(at), Cell(wait if one.at > now else "due"), Cell(name, "bold")]))
    cuts = [f"the first {limit:,}"] if len(found) > len(shown) else []
    if each and each in Counter(one.chain for one in shown).values():
        cuts.append(f"at most {each:,} of each chain")
    footer = [Cell(f"Showing {', and '.join(cuts)}. See all with --limit 0.", "bold")] if cuts else []
    output.table((f"AT ({zone})", "IN", "CHAIN"), rows, footer)


@command("explain a schedule and list its next occurrences")
@Option("expression", metavar="EXPR")
@Option("--timezone", metavar="ZONE", help="for a schedule with none (default: the app's, or UTC)")
@Option("--after", default="now", metavar="TIME", help="a date and time (default: now)")
@Option("--count", type=number(1, _MOST_OCCURRENCES), default=5, metavar="N", help="(default: 5)")
def _next(options: Namespace, target: Target, output: Output) -> None:
    zone = target.zone(options.timezone)
    schedule = parse_schedule(options.expression, zone)
    zone = parse_zone(grid.zone(str(schedule)) or zone.key)
    moment = times.read("--after", options.after, zone, lambda: datetime.now(UTC).replace(microsecond=0))
    found = [each.astimezone(zone) for each in islice(previews.occurrences(schedule, moment), options.count)]
    if options.json:
        output.json([time.isoformat() for time in found])
    else:
        end = ["It has no later occurrence."] if len(found) < options.count else []
        rules = "" if zone.key == "UTC" else f"With tzdata {zone_data_version()}: "
        output.lines([rules + schedule.explain(), *(f"  {time:%a} {time.isoformat(' ')}" for time in found), *end])


@command("print the SQL that creates the Postgres backend's tables")
def _schema(options: Namespace, target: Target, output: Output) -> None:
    # Not through `PostgresBackend.schema()`: whoever applies the SQL may not have psycopg.
    sql = files(backends).joinpath("postgres.sql").read_text()
    if options.json:
        output.json(sql)
    else:
        output.lines(sql.splitlines())


@command("serve the dashboard")
@Option("--port", type=number(0, 65535), default=8787, metavar="N", help="(default: 8787)")
@Option(
    "--host", default="127.0.0.1", metavar="ADDRESS", help="any but loopback needs $DRAMATIQ_RECURRING_WEB_PASSWORD"
)
@Option("--trace-url", metavar="TEMPLATE", help="a link to each trace, with {trace_id} in it")
@Option("--read-only", action="store_true", help="allow no actions")
def _web(options: Namespace, target: Target, output: Output) -> None:
    from ..web.server import serve

    gc.enable()  # `main` turns it off, for commands that are brief.
    serve(
        target.control, host=options.host, port=options.port, trace_url=options.trace_url, read_only=options.read_only
    )

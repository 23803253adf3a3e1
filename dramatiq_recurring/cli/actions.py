"""The commands that change something."""

import gc
from argparse import Namespace
from functools import partial

from ..operations import previews, times, words
from ..rules.chain_records import Outcome
from . import history_table
from .arguments import LEASE, NAME, ZONE, Option, command, duration, number
from .output import UNHEALTHY, Output
from .target import Target

#: The most chains that are listed as matching a pattern. JSON has them all.
_MOST_NAMED = 20
_BY = Option("--by", metavar="WHO", help="for the history (default: user@host)")
_PATTERN = Option("name", metavar="NAME", help="* matches any text")
_ONLY_MATCH = Option("--dry-run", action="store_true", help="only say what NAME matches")


@command("start no more passes until resumed; a running pass finishes", _PATTERN, _BY, _ONLY_MATCH)
@Option("--reason", default="", metavar="TEXT", help="shown by `status`")
def pause(options: Namespace, target: Target, output: Output) -> None:
    control, name = target.control, options.name
    names = control.matching(name) if options.dry_run else control.pause(name, options.reason, by=options.by)
    _report_matches(options, output, names, "Paused {}. A running pass will finish.", paused=True)


@command("undo a pause", _PATTERN, _BY, _ONLY_MATCH)
def resume(options: Namespace, target: Target, output: Output) -> None:
    control, name = target.control, options.name
    names = control.matching(name) if options.dry_run else control.resume(name, by=options.by)
    _report_matches(options, output, names, "Resumed {}.", paused=False)


def _report_matches(options: Namespace, output: Output, names: list[str], sentence: str, **result: object) -> None:
    if options.dry_run:
        sentence, result = f"Would {options.command} {{}}.", {"dry_run": True}
    if names == [options.name]:
        _report(options, output, [sentence.format(options.name)], **result)
        return
    more = [f"  and {len(names) - _MOST_NAMED:,} more, which --json lists"] if len(names) > _MOST_NAMED else []
    lines = [sentence.format(words.count(len(names), "chain")), *(f"  {each}" for each in names[:_MOST_NAMED]), *more]
    _report(options, output, lines, **result, matched=names)


@command("run a chain, a sequence or a step now, leaving its schedule alone", NAME, _BY, ZONE)
@Option("--at", metavar="TIME", help="run it for this past occurrence")
@Option("--wait", action="store_true", help="wait for it, and exit with 1 unless it succeeds")
@Option("--timeout", type=duration, metavar="DURATION", help="stop waiting after this, with status 2")
def trigger(options: Namespace, target: Target, output: Output) -> int:
    if options.timeout is not None and not options.wait:
        raise ValueError("--timeout limits --wait. Give that too.")
    control, name, at, which = target.control, options.name, None, ""
    if options.at is not None:
        zone = target.zone(options.timezone, name)
        at = times.read("--at", options.at, zone, control.now)
        which = f" for {times.exact(at, zone)}"
    triggered = control.trigger(name, at, by=options.by)
    sentence = f"Triggered {name}{which}. It runs once a worker and its lease are free."
    if not options.wait:
        _report(options, output, [sentence], triggered=True, occurrence=triggered.occurrence)
        return 0
    if not options.json:
        output.lines([sentence])
    gc.enable()  # `main` turns it off, for commands that are brief.
    try:
        result = control.wait(triggered, options.timeout)
    except TimeoutError:
        raise ValueError(
            f"{name} hasn't ended within the timeout, and is still to run or finish. See `status`."
        ) from None
    lines = [line for past in result.passes for line in history_table.ending(past)]
    facts = {"occurrence": triggered.occurrence, "outcome": result.outcome, "passes": result.passes}
    _report(options, output, lines, triggered=True, **facts)
    return 0 if result.outcome is Outcome.SUCCEEDED else UNHEALTHY


@command("run each past occurrence from START up to END, in order, while the schedule goes on", NAME, _BY, ZONE)
@Option("start", nargs="?", metavar="START", help="a date or a time, or the like of '3d ago'")
@Option("end", nargs="?", metavar="END", help="the same, or now; it is not included")
@Option("--dry-run", action="store_true", help="only list the occurrences")
@Option("--cancel", action="store_true", help="stop the backfill that is going")
def backfill(options: Namespace, target: Target, output: Output) -> None:
    control, name = target.control, options.name
    if options.cancel:
        if options.start is not None or options.dry_run:
            raise ValueError("--cancel takes only a NAME.")
        cancelled = control.cancel_backfill(name, by=options.by)
        sentence = f"Cancelled the backfill of {name}. A running pass will finish."
        _report(options, output, [sentence if cancelled else f"No backfill of {name} is going."], cancelled=cancelled)
        return
    if options.end is None:
        raise ValueError("A backfill needs a START and an END, such as 2027-01-01 2027-01-04, or '3d ago' now.")
    zone = target.zone(options.timezone, name)
    start = times.read("START", options.start, zone, control.now)
    end = times.read("END", options.end, zone, control.now)
    plan = control.backfill(name, start, end, dry_run=options.dry_run, by=options.by)
    first, last = times.exact(plan.occurrences[0], zone), times.exact(plan.occurrences[-1], zone)
    which = f"{words.count(plan.passes, 'pass')} of {name}, for {first}" + ("" if first == last else f" through {last}")
    if options.dry_run:
        lines = [f"Would make {which}:", *(f"  {times.exact(moment, zone)}" for moment in plan.occurrences)]
    else:
        lines = [f"Backfilling: {which}.", "`status` shows its progress, and `backfill NAME --cancel` stops it."]
    lines += previews.repeats(control, name, plan, partial(times.exact, zone=zone))
    _report(options, output, lines, dry_run=options.dry_run, passes=plan.passes, occurrences=plan.occurrences)


@command("override a chain's schedule, through any deploy", NAME, _BY, ZONE)
@Option("schedule", nargs="?", metavar="SCHEDULE")
@Option("--clear", action="store_true", help="end the override")
@Option("--dry-run", action="store_true", help="only say what would run")
def reschedule(options: Namespace, target: Target, output: Output) -> None:
    if options.clear == (options.schedule is not None):
        raise ValueError("Give a SCHEDULE, or --clear to go back to the declared one.")
    chain = target.control.detail(options.name).status
    if options.dry_run:
        when = partial(times.exact, zone=target.zone(options.timezone, options.name))
        text = options.schedule or (chain.override.declared if chain.override else chain.schedule)
        stored, lines = previews.override(target.control, chain, text, options.timezone, when)
        _report(options, output, lines, dry_run=True, schedule=stored)
        return
    new = None if options.clear else previews.typed_schedule(target.control, chain, options.schedule, options.timezone)
    chain = target.control.reschedule(options.name, new, by=options.by)
    detail = target.control.detail(chain.name)
    zone = target.zone(options.timezone or detail.zone)
    lines = [
        f"{chain.name} now follows {'an override' if chain.override else 'its own schedule'}: {detail.words}.",
        f"Its next pass is at {times.exact(chain.next_at, zone)}." if chain.next_at else f"It is {chain.state}.",
        *(["This outlasts deploys, until it runs out or you use --clear."] if chain.override else []),
    ]
    _report(options, output, lines, schedule=chain.schedule, override=chain.override, next_at=chain.next_at)


@command("interrupt the running pass", NAME, _BY)
@Option("--token", type=number(1), metavar="N", help="only if it is the pass that `status NAME` showed")
def cancel(options: Namespace, target: Target, output: Output) -> None:
    cancelled = target.control.cancel(options.name, token=options.token, by=options.by)
    sentence = f"Cancelled {options.name}. It stops by its lease's next renewal."
    missed = f"No {'such ' if options.token else ''}pass of {options.name} is running."
    _report(options, output, [sentence if cancelled else missed], cancelled=cancelled)


@command("delete an orphan or a run-time chain, with its state and history", NAME)
@Option("--force", action="store_true", help="even if the code may declare it, and so make it anew")
def remove(options: Namespace, target: Target, output: Output) -> None:
    target.control.remove(options.name, force=options.force)
    _report(options, output, [f"Removed {options.name}, with its state and history."], removed=True)


@command("free a name that a rename has left taken", Option("name", metavar="OLD_NAME"))
def release(options: Namespace, target: Target, output: Output) -> None:
    target.control.release(options.name)
    _report(options, output, [f"Released {options.name}. Don't deploy code from before the rename."], released=True)


@command("delete the messages that wait for a lease", LEASE)
@Option("--yes", action="store_true", help="confirm it; they will never run")
def drop(options: Namespace, target: Target, output: Output) -> None:
    if not options.yes:
        raise ValueError("The messages would never run. `waiting LEASE` lists them, and --yes deletes them.")
    dropped = target.control.drop_waiting(options.name)
    _report(options, output, [f"Deleted {words.count(dropped, 'message')}."], dropped=dropped)


def _report(options: Namespace, output: Output, lines: list[str], **result: object) -> None:
    if options.json:
        output.json({"name": options.name, **result})
    else:
        output.lines(lines)

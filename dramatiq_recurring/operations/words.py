"""What the command and the dashboard say of chains, passes and leases. Each only lays these words out."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from ..declaring.payloads import SECRET_NAME
from ..errors import masked
from ..rules import grid
from ..rules.chain_records import BADLY, WELL, Cause
from ..rules.health import Problem
from ..status import Action, ChainDetail, ChainStatus, PastPass, State
from . import times

CAUSES = {Cause.TRIGGER: "triggered", Cause.MESSAGE: "sent as a message", Cause.BACKFILL: "backfill"}
_ERROR_LENGTH = 200
#: A pass that is due is given this long to start before it is called late.
_PUNCTUAL = timedelta(seconds=2)


class Note(NamedTuple):
    """One reason why a chain is as it is."""

    kind: Literal["problem", "failure", "held", "busy"]
    label: str
    text: str


def without_secrets(stored: str, secret_args: Collection[int] = ()) -> str:
    """JSON of state or arguments, without the values of keys that name a secret, nor those positions in `args`."""

    def hide(found: dict[str, Any]) -> dict[str, Any]:
        return {key: "***" if SECRET_NAME.search(key) else value for key, value in found.items()}

    try:
        value = json.loads(stored, object_hook=hide)
        if secret_args:
            value[0] = ["***" if position in secret_args else each for position, each in enumerate(value[0])]
    except (ValueError, LookupError, TypeError):
        return stored
    return json.dumps(value, separators=(",", ":"))


def roughly(duration: timedelta) -> str:
    """One unit, the largest of which there are two."""
    seconds = max(duration.total_seconds(), 0)
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.0f}s"


def finely(duration: timedelta) -> str:
    seconds = max(duration.total_seconds(), 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 120 else roughly(duration)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"


def wait(moment: datetime, now: datetime) -> str:
    if now - moment > _PUNCTUAL:
        return f"{roughly(now - moment)} late"
    return f"in {roughly(moment - now)}" if (moment - now).total_seconds() > 0.5 else "now"


@lru_cache(maxsize=1024)
def schedule(text: str) -> str:
    return text and grid.cadence(text).schedule.explain()


def typed(text: str) -> str:
    """A stored schedule as one would type it: a calendar expression needn't say that it is for every date."""
    return text.removeprefix("*-*-* ")


def lease(name: str) -> str:
    """A lease as the app's code names it, with a template's values in place of its fields."""
    kind, _, rest = name.removeprefix("limit:").partition(":")
    plain = re.sub(r"\\(.)|[{}]", r"\1", rest) if kind == "key" else rest
    return f"queue {plain}" if kind == "queue" else plain


def action(done: Action, when: times.Writer) -> str:
    detail = done.detail or ""
    if done.action != "pause":
        detail = times.rewritten(typed(detail), when)
    return f"{done.action} by {done.by}{detail and ': '}{detail}"


def about(past: PastPass, when: times.Writer) -> list[str]:
    """What sets a pass apart from one that ran on schedule at the first attempt."""
    apart = abs(past.started_at - past.occurrence) >= timedelta(seconds=1)
    facts = [
        CAUSES.get(past.cause),
        f"for {when(past.occurrence)}" if apart or past.outcome in BADLY else None,
        "since mended" if past.mended else None,
        f"attempt {past.attempt}" if past.attempt > 1 else None,
        f"{count(past.missed, 'occurrence')} missed before it" if past.missed else None,
    ]
    return list(filter(None, facts))


def error(past: PastPass) -> str:
    return masked(past.error or f"its worker, {past.worker}, went away")


def may_rerun(past: PastPass) -> bool:
    """Whether to offer to run it again. A message that someone sent is no occurrence of the chain."""
    return past.outcome not in WELL and not past.mended and past.cause is not Cause.MESSAGE


def steps(detail: ChainDetail, passes: Sequence[PastPass]) -> Iterator[tuple[str, str, PastPass | None]]:
    """How each step stands in a sequence's latest run, and its pass in that run. `passes` come newest first."""
    chain, running = detail.status, detail.status.running
    runs = [each for each in (running, *passes) if each and each.cause is not Cause.MESSAGE]
    latest = max((each.occurrence for each in runs), default=None)
    goes_on = latest in (None, chain.next_occurrence, running and running.occurrence, *detail.triggers)
    for step in chain.steps:
        past = next((each for each in passes if (each.actor, each.occurrence) == (step, latest)), None)
        if running and (running.actor, running.occurrence) == (step, latest):
            yield step, "running", None
        else:
            yield step, past.outcome if past else "to come" if goes_on or chain.done_steps else "didn't run", past


def notes(chain: ChainStatus) -> Iterator[Note]:
    """Its problems first, each with what is known of its cause."""
    yield from (Note("problem", problem, _why(chain, problem)) for problem in chain.problems)
    if chain.failing and (last := chain.last) and last.outcome in BADLY:
        step = f"{last.actor} " if chain.sequence else ""
        yield Note("failure", f"{step}{last.outcome}", cut(error(last), _ERROR_LENGTH))
    elif chain.failing:
        yield Note("failure", "failed", "an earlier pass, for its latest occurrence")
    if chain.state is State.WAITING and Problem.OVERDUE not in chain.problems:
        yield Note("held", "waiting", chain.reason or "")
    if chain.paused is not None:
        yield Note("held", "paused", chain.paused or "no reason given")
    if override := chain.override:
        since = f"{override.by}, {roughly(chain.at - override.at)} ago"
        yield Note("held", "overridden", f"by {since}; its own schedule is {typed(override.declared)}")
    if (backfill := chain.backfill) and backfill.state in ("running", "paused"):
        failed = f", {backfill.failed:,} failed" if backfill.failed else ""
        yield Note("busy", f"backfill {backfill.state}", f"{backfill.done:,} of {backfill.total:,}{failed}")


def problems(chain: ChainStatus) -> str:
    return "; ".join(f"{note.label}: {note.text}" for note in notes(chain) if note.kind == "problem")


def _why(chain: ChainStatus, problem: Problem) -> str:
    if problem is Problem.MISSING:
        return "the app declares it, but no worker has created it"
    if problem is Problem.ORPHANED:
        return f"no live worker {'has its actor' if chain.run_time else 'declares it'}"
    if problem is Problem.STALE:
        step = f" of {chain.stale_step}" if chain.sequence else ""
        if chain.state is State.ENDED:
            return f"its last occurrence passed with no success{step}; trigger it or remove it"
        success = chain.last_success_at
        return f"no success{step} {f'for {roughly(chain.at - success)}' if success else 'yet'}"
    if problem is Problem.OVERDUE:
        due = f"due {roughly(chain.at - chain.next_at)} ago" if chain.next_at else "its last pass never ended"
        if chain.state is State.WAITING:
            return f"{due}, but {chain.reason}"
        if Problem.ORPHANED in chain.problems:
            return due
        return f"{due}, and no worker that consumes its queue is alive and free"
    if problem is Problem.PAST_WARN_DEADLINE and (running := chain.running):
        allowed = roughly(running.warn_at - running.started_at)
        return f"{roughly(chain.at - running.started_at)} of {allowed}, on {running.worker}"
    if problem is Problem.SILENT_HOLDER and (running := chain.running):
        left = roughly(running.lease_expires_at - chain.at)
        return f"{running.worker} is not known to be dead, but has stopped renewing its lease; it is replaced in {left}"
    return chain.reason or ""

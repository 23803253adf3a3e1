"""What an action would run, for someone to read before they confirm it."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice, takewhile

from ..rules import chains
from ..rules.chain_records import Cause, Outcome
from ..schedules import After, Every, Schedule, as_schedule, at, parse_zone
from ..status import BackfillPlan, ChainStatus
from . import names, times, words
from .control import Control
from .times import Writer

_SHOWN, _COUNTED = 3, 2000


def occurrences(schedule: Schedule, after: datetime) -> Iterator[datetime]:
    while (moment := schedule.next_after(after)) is not None:
        yield (after := moment)


def typed_schedule(control: Control, chain: ChainStatus, text: str, zone: str | None) -> Schedule:
    """An override as an operator types it. In code a one-off needs an offset, but here it is read like any time."""
    zone = zone or chains.declared_zone(names.whole(control.store, chain.name).chain) or control.timezone
    if one_off := re.fullmatch(r"at +(\d{4}-\d\d-\d\d[T ][\d:]+)", text.strip(), re.IGNORECASE):
        return at(times.read("The time", one_off[1], parse_zone(zone), control.now))
    return as_schedule(text, zone)


def override(control: Control, chain: ChainStatus, text: str, zone: str | None, when: Writer) -> tuple[str, list[str]]:
    """The schedule as it would be stored, and sentences on what would run."""
    schedule, now = typed_schedule(control, chain, text, zone), chain.at
    coming, tomorrow = list(islice(occurrences(schedule, now), _SHOWN + 1)), now + timedelta(days=1)
    if not coming:
        raise ValueError(f"{text!r} leaves {chain.name!r} no occurrence to come. To stop a chain, pause it.")
    soon = len(list(takewhile(lambda moment: moment <= tomorrow, islice(occurrences(schedule, now), _COUNTED))))
    said = f"That is {words.count(soon, 'run')}{' or more' if soon == _COUNTED else ''} in the next 24 hours."
    # An interval's times are not listed, since they depend on when the chain last ran.
    if not isinstance(schedule, Every | After):
        said += f" Before any jitter, it starts with {_listed(coming, when)}."
    return str(schedule), [f"{schedule.explain()}.", said]


def repeats(control: Control, name: str, plan: BackfillPlan, when: Writer) -> Iterator[str]:
    """Warnings of the occurrences in a backfill that have succeeded already, or may have."""
    passes = control.history(name)
    succeeded = {past.occurrence for past in passes if past.outcome is Outcome.SUCCEEDED}
    if again := [moment for moment in plan.occurrences if moment in succeeded]:
        yield f"This repeats {words.count(len(again), 'occurrence')} that succeeded: {_listed(again, when)}."
    kept = min((past.occurrence for past in passes if past.cause is Cause.SCHEDULE), default=None)
    if kept and (older := sum(moment < kept for moment in plan.occurrences)):
        yield f"History doesn't reach back to {older:,} of them, so it can't tell whether they have run."


def _listed(moments: list[datetime], when: Writer) -> str:
    return ", ".join(map(when, moments[:_SHOWN])) + (" and more" if len(moments) > _SHOWN else "")

"""What operators do to chains. Like `Reports`, it needs only a backend."""

from __future__ import annotations

import getpass
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from ..backends.store import BATCH, NONSENSE, Apply, Edit
from ..declaring.declarations import ActorLike, actor_name
from ..declaring.options import Duration, ScheduleLike
from ..errors import BackendError, ChainNotFound
from ..rules import actions, chains, changes, grid
from ..rules.records import BACKFILLS_KEY, Cause, Chain, Entry, Outcome, Record, chain_key
from ..rules.terms import terms
from ..rules.units import from_datetime, to_datetime
from ..schedules import as_schedule, parse_duration
from ..status import BackfillPlan, ChainStatus, Triggered, TriggerResult
from . import describing, names, occurrences, overview
from .names import Match
from .reports import Reports

REASON_LIMIT = 1000
BY_LIMIT = 200
#: Triggers wait in the chain's record, which every pass rewrites.
TRIGGER_LIMIT = 100
#: Seconds between looks at a triggered run.
_POLL = 0.1
_WORST_FIRST = (Outcome.FAILED, Outcome.LOST, Outcome.SUCCEEDED, Outcome.SKIPPED)

Rule = Callable[[Record, Chain, int], Chain]


class Control(Reports):
    """`by` says who is acting, for history. None means this process's user and host."""

    def pause(self, name: ActorLike, reason: str = "", *, by: str | None = None) -> list[str]:
        """Start no more passes until `resume`, through any deploy. A running pass finishes.

        `name` may be a pattern, as for `matching`. Gives the names of the chains.
        """
        reason = _text("The reason", reason, REASON_LIMIT)
        selected = list(self._select(name))
        self._act(selected, lambda _, chain, now: actions.pause(chain, reason), "pause", by, reason[:BY_LIMIT])
        return selected

    def resume(self, name: ActorLike, *, by: str | None = None) -> list[str]:
        """Undo `pause`. Occurrences that fell meanwhile are subject to `catch_up`. Gives the names of the chains."""
        matched = self._select(name)
        selected = [each for each, enabled in matched.items() if enabled]
        if not selected:
            raise ValueError(f"{min(matched)!r} is switched off, by {changes.SWITCHED_OFF}. Change it there.")
        self._act(selected, changes.resume, "resume", by)
        return selected

    def trigger(self, name: ActorLike, at: datetime | None = None, *, by: str | None = None) -> Triggered:
        """Run a chain, a whole sequence or one step now, under its leases, even if paused. The schedule stays.

        With `at`, the pass's `scheduled_at` is that past occurrence.
        """
        found = names.find(self.store, name)
        chain, step, occurrence = found.chain, found.step, None
        if at is not None:
            passes = [item for item in self._history(found) if isinstance(item, Entry)]
            remembered = {entry.occurrence for entry in passes if entry.cause is Cause.SCHEDULE}
            occurrence = occurrences.past(
                occurrences.usual(chain), occurrences.instant("at", at), remembered, self.store.clock.now()
            )
        if len(chain.triggers) >= TRIGGER_LIMIT:
            raise ValueError(
                f"{chain.name!r} has {TRIGGER_LIMIT} triggers waiting, which is the limit. Use a backfill."
            )
        asked = []

        def rule(record: Record, chain: Chain, now: int) -> Chain:
            chain, run = actions.trigger(record, chain, step, occurrence, now)
            asked.append(Triggered(chain.name, step, to_datetime(run.occurrence), chain.passes))
            return chain

        detail = " at ".join(filter(None, [step, occurrences.written(chain, occurrence) if occurrence else None]))
        self._act_on(found, rule, "trigger", by, detail)
        return asked[-1]

    def wait(self, triggered: Triggered, timeout: Duration | None = None) -> TriggerResult:
        """Block until a triggered run has ended. Raises `TimeoutError` if `timeout` passes first; the run goes on."""
        deadline = None if timeout is None else time.monotonic() + parse_duration(timeout).total_seconds()
        occurrence = from_datetime(triggered.occurrence)
        while True:
            found = names.find(self.store, triggered.chain, exact=True)
            waiting = [run.step if run.alone else None for run in found.chain.triggers if run.occurrence == occurrence]
            if triggered.step not in waiting:
                break
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"The triggered run of {triggered.chain!r} has not ended yet. It goes on.")
            time.sleep(_POLL)
        passes = tuple(
            describing.past_pass(item)
            for item in reversed(self._history(found._replace(step=triggered.step)))
            if isinstance(item, Entry) and not item.backfill and item.number > triggered.after
            if (item.cause, item.occurrence) == (Cause.TRIGGER, occurrence)
        )
        if not passes:
            raise ChainNotFound(f"The triggered run of {triggered.chain!r} is over, but is not in its history.")
        return TriggerResult(
            min({each.actor: each.outcome for each in passes}.values(), key=_WORST_FIRST.index), passes
        )

    def backfill(
        self, name: ActorLike, start: datetime, end: datetime, *, dry_run: bool = False, by: str | None = None
    ) -> BackfillPlan:
        """Run each occurrence from `start` up to `end`, in order, under the lease, while the schedule goes on."""
        first, last = occurrences.instant("start", start), occurrences.instant("end", end)
        found = names.find(self.store, name)
        planned, step = occurrences.usual(found.chain), found.step
        each = 1 if step else len(planned.spec.steps)
        due = occurrences.to_backfill(planned, each, first, last, self.store.clock.now())
        who, detail = _who(by), f"{occurrences.written(planned, first)} up to {occurrences.written(planned, last)}"

        def begin(chain: Chain, now: int) -> Chain:
            chain = actions.backfill(chain, planned, step, due, last, who, now)
            return actions.noted(chain, "backfill", who, now, detail)

        edit = _Backfill(planned.name, begin)
        if not dry_run:
            self.store.update([edit])
        if chains.backfilling(planned) if dry_run else not edit.started:
            raise ValueError(f"{planned.name!r} has a backfill in progress. Wait for it, or cancel it.")
        return BackfillPlan(planned.name, tuple(map(to_datetime, due)), len(due) * each)

    def cancel_backfill(self, name: ActorLike, *, by: str | None = None) -> bool:
        """Start no more of a backfill's passes. A running one finishes. Gives whether there was one in progress."""
        found = names.find(self.store, name)
        return self._act_on(
            found, lambda _, chain, now: actions.cancel_backfill(chain, found.step, now), "cancel backfill", by
        )

    def reschedule(
        self, name: ActorLike, schedule: ScheduleLike | None, *, timezone: str | None = None, by: str | None = None
    ) -> ChainStatus:
        """Override a chain's schedule, through any deploy, until this is called with None or the override runs out.

        A schedule that names no zone takes `timezone`, or else the zone of the chain's declared schedule.
        """
        found, text, who = names.whole(self.store, name), None, _who(by)
        chain = found.chain
        if schedule is not None:
            text = str(as_schedule(schedule, timezone or grid.zone(chains.declared_schedule(chain)) or self._timezone))
            now = self.store.clock.now()
            first = grid.begin(chain.name, replace(chain.spec, schedule=text), now)[1]
            if first is None or first < now:
                raise ValueError(f"{text!r} leaves {chain.name!r} no occurrence to come. To stop a chain, pause it.")
        rule = partial(actions.reschedule, text, who)
        self._act_on(found, rule, "reschedule" if text else "end override", who, text or "")
        return self.detail(chain.name, exact=True).status

    def cancel(self, name: ActorLike, *, by: str | None = None) -> bool:
        """Interrupt the running pass with `PassCancelled`. It fails, with no retry. Gives whether one was running."""
        found, who = names.find(self.store, name), _who(by)

        def rule(record: Record, now: int) -> Record:
            hold, chain = record.hold, record.chain
            if not chain or not hold or hold.cancelled or hold.expires <= now or found.step not in (None, hold.step):
                return record
            return replace(record, hold=replace(hold, cancelled=True), chain=actions.noted(chain, "cancel", who, now))

        hold = self._apply([found.chain.name], rule)[0].hold
        return hold is not None and hold.cancelled

    def remove(self, name: ActorLike) -> None:
        """Delete a chain with its state and history. A running pass finishes. Refused while a worker declares it."""
        name = actor_name(name)
        key = chain_key(name)
        snapshot = self.store.read([key]).get(key)
        if snapshot is not None and snapshot.unreadable:
            if not self.store.delete(key, snapshot):
                raise BackendError(f"The record of {name!r} changed while it was being removed. Try again.")
            return
        found = names.whole(self.store, name)
        if name in overview.declarations(self.store).specs:
            raise ValueError(
                f"A live worker declares {name!r}, and would create it again. Pause it, or change the code first."
            )
        self._apply([found.chain.name], lambda record, now: replace(record, chain=None) if record.chain else record)

    @property
    def _timezone(self) -> str:
        return "UTC"

    def _select(self, pattern: ActorLike) -> dict[str, bool]:
        """The names that match, in order, and whether each is enabled. Their records might not fit in memory."""
        selected = {chain.name: _enabled(chain) for _, chain, _ in names.select(self.store, pattern)}
        if not selected:
            raise ChainNotFound(f"No chain's name matches {pattern!r}.")
        return dict(sorted(selected.items()))

    def _act_on(self, found: Match, rule: Rule, action: str, by: str | None, detail: str = "") -> bool:
        """Gives whether that changed the chain."""
        changed = self._act([found.chain.name], rule, action, by, detail)
        if not changed:
            raise ChainNotFound(f"{found.chain.name!r} has just been removed.")
        return changed[found.chain.name]

    def _act(
        self, selected: Sequence[str], rule: Rule, action: str, by: str | None, detail: str = ""
    ) -> dict[str, bool]:
        """Apply a rule to each chain, and note it where it made a difference. Gives, by name, whether it did."""
        who, changed = _who(by), {}

        def act(record: Record, now: int) -> Record:
            if (before := record.chain) is None:
                return record
            after = rule(record, before, now)
            changed[before.name] = after is not before
            return record if after is before else replace(record, chain=actions.noted(after, action, who, now, detail))

        pages = (self._apply(selected[first : first + BATCH], act) for first in range(0, len(selected), BATCH))
        return {chain.name: changed[chain.name] for page in pages for record in page if (chain := record.chain)}

    def _apply(self, selected: Sequence[str], rule: Callable[[Record, int], Record]) -> list[Record]:
        edits = [Apply(chain_key(name), rule) for name in selected]
        self.store.update(edits)
        for name, edit in zip(selected, edits, strict=True):
            if edit.unreadable is not None:
                raise BackendError(f"The record of {name!r} can't be read, because {edit.unreadable[1]}.")
        return [edit.seen[0].record for edit in edits if edit.seen]


class _Backfill(Edit):
    """Starts a backfill, and lists it for workers to look after. They look after declared chains anyway."""

    started = False

    def __init__(self, name: str, start: Callable[[Chain, int], Chain]) -> None:
        super().__init__((chain_key(name), BACKFILLS_KEY))
        self._start = start

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        own, listing = records
        chain = own.chain
        self.started = chain is not None and not chains.backfilling(chain)
        if chain is None or not self.started:
            return records
        if chain.spec.run_time and chain.name not in listing.backfills:
            listing = replace(listing, backfills=(*listing.backfills, chain.name))
        return replace(own, chain=self._start(chain, now)), listing


def _enabled(chain: Chain) -> bool:
    with suppress(*NONSENSE):
        return terms(chain.spec.options).enabled
    return True


def local_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return str(os.getuid())


def _who(by: str | None) -> str:
    if by is not None:
        return _text("The name in by=", by, BY_LIMIT)
    return _text("", f"{local_user()}@{socket.gethostname()}"[:BY_LIMIT], BY_LIMIT)


def _text(what: str, text: object, limit: int) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{what} is a {type(text).__name__}. Write some text.")
    if len(text) > limit:
        raise ValueError(f"{what} is over the limit of {limit} characters.")
    return text.encode(errors="replace").decode()

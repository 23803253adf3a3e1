"""What operators do to chains. Like `Reports`, it needs only a backend."""

import getpass
import os
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from ..backends.store import NONSENSE
from ..declaring import directory
from ..declaring.declarations import ActorLike, actor_name
from ..declaring.options import Duration, ScheduleLike
from ..errors import BackendError, ChainNotFound
from ..rules import actions, chains, cursors
from ..rules.chain_records import WELL, Chain, Entry, Kind, Outcome
from ..rules.records import Record
from ..rules.terms import terms
from ..rules.units import to_datetime
from ..schedules import as_schedule, parse_duration
from ..status import BackfillPlan, ChainStatus, Triggered, TriggerResult
from . import describing, leases, names, occurrences
from .reports import Reports

REASON_LIMIT = 1000
BY_LIMIT = 200
#: The most triggers that may wait for one chain. They are kept in its record, which every pass rewrites.
TRIGGER_LIMIT = 100
#: Seconds between looks at a triggered run.
_POLL = 0.1
_WORST_FIRST = (Outcome.FAILED, Outcome.LOST, Outcome.CANCELLED, Outcome.SUCCEEDED, Outcome.SKIPPED)

Rule = Callable[[Record, Chain, int], Chain]


class Control(Reports):
    """`by` says who is acting, for history. None means this process's user and host."""

    def pause(self, name: ActorLike, reason: str = "", *, by: str | None = None) -> list[str]:
        """Start no more passes until `resume`, through any deploy. A running pass finishes.

        `name` may be a pattern, as for `matching`. Gives the names of the chains.
        """
        reason = _text("The reason", reason, REASON_LIMIT)
        selected = list(self._select(name))
        detail = reason if len(reason) <= BY_LIMIT else reason[: BY_LIMIT - 1] + "…"
        self._act(selected, partial(actions.pause, reason), "pause", by, detail)
        return selected

    def resume(self, name: ActorLike, *, by: str | None = None) -> list[str]:
        """Undo `pause`. Occurrences that fell meanwhile are subject to `catch_up`. Gives the names of the chains."""
        matched = self._select(name)
        selected = [each for each, enabled in matched.items() if enabled]
        if not selected:
            raise _switched_off(min(matched))
        self._act(selected, partial(actions.pause, None), "resume", by)
        return selected

    def trigger(self, name: ActorLike, at: datetime | None = None, *, by: str | None = None) -> Triggered:
        """Run a chain, a whole sequence or one step now, under its leases, even if paused. The schedule stays.

        With `at`, the pass's `scheduled_at` is that past occurrence. If a sequence's run of it stopped at the step that
        is named, the steps that it never reached follow.
        """
        found = names.find(self.store, name)
        chain, step, past = found.chain, found.step, None
        steps: tuple[str, ...] = (step,) if step else ()
        if at is not None:
            passes = [item for item in self._history(found._replace(step=None)) if isinstance(item, Entry)]
            remembered = {entry.occurrence: entry.jitter for entry in passes}
            past = occurrences.past(chain, occurrences.instant("at", at), remembered, self.store.clock.now())
            steps += _unreached(chain, step, [entry for entry in passes if entry.occurrence == sum(past)])
        if not _enabled(chain):
            raise _switched_off(chain.name)
        if len(cursors.of_kinds(chain, Kind.TRIGGER, Kind.RERUN)) >= TRIGGER_LIMIT:
            raise ValueError(
                f"{chain.name!r} has {TRIGGER_LIMIT} triggers waiting, which is the limit. Use a backfill."
            )
        asked = []

        def rule(record: Record, chain: Chain, now: int) -> Chain:
            chain, cursor = actions.trigger(chain, steps, past, now)
            occurrence = to_datetime(cursor.anchor + cursor.jitter)
            asked.append(Triggered(chain.name, step, occurrence, chain.passes, cursor.id))
            return chain

        detail = " at ".join(filter(None, [step, occurrences.written(chain, sum(past)) if past else None]))
        self._act([chain.name], rule, "trigger", by, detail)
        return asked[-1]

    def wait(self, triggered: Triggered, timeout: Duration | None = None) -> TriggerResult:
        """Block until a triggered run has ended. Raises `TimeoutError` if `timeout` passes first; the run goes on."""
        deadline = None if timeout is None else time.monotonic() + parse_duration(timeout).total_seconds()
        while cursors.find((found := names.find(self.store, triggered.chain, exact=True)).chain, triggered.request):
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"The triggered run of {triggered.chain!r} has not ended yet. It goes on.")
            time.sleep(_POLL)
        passes = tuple(
            describing.past_pass(item)
            for item in reversed(self._history(found))
            if isinstance(item, Entry) and item.request == triggered.request and item.number > triggered.after
        )
        if not passes:
            raise ChainNotFound(f"The triggered run of {triggered.chain!r} is over, and no pass of it is in history.")
        return TriggerResult(
            min({each.actor: each.outcome for each in passes}.values(), key=_WORST_FIRST.index), passes
        )

    def backfill(
        self, name: ActorLike, start: datetime, end: datetime, *, dry_run: bool = False, by: str | None = None
    ) -> BackfillPlan:
        """Run each occurrence from `start` up to `end`, in order, under the lease, while the schedule goes on."""
        first, last = occurrences.instant("start", start), occurrences.instant("end", end)
        found = names.find(self.store, name)
        chain = found.chain
        planned, times = occurrences.to_backfill(chain, found.step, first, last, _who(by), self.store.clock.now())
        if not _enabled(chain):
            raise _switched_off(chain.name)
        detail = f"{occurrences.written(chain, first)} up to {occurrences.written(chain, last)}"
        begin = partial(self._act, [chain.name], partial(actions.backfill, planned), "backfill", by, detail)
        if cursors.of_kinds(chain, Kind.BACKFILL) or not (dry_run or begin()):
            raise ValueError(f"{chain.name!r} has a backfill in progress. Wait for it, or cancel it.")
        passes = len(times) * len(planned.steps or chain.spec.steps)
        return BackfillPlan(chain.name, tuple(map(to_datetime, times)), passes)

    def cancel_backfill(self, name: ActorLike, *, by: str | None = None) -> bool:
        """Start no more of a backfill's passes. A running one finishes. Gives whether there was one in progress."""
        found = names.find(self.store, name)
        return self._act([found.chain.name], partial(actions.cancel_backfill, found.step), "cancel backfill", by)

    def reschedule(
        self, name: ActorLike, schedule: ScheduleLike | None, *, timezone: str | None = None, by: str | None = None
    ) -> ChainStatus:
        """Override a chain's schedule, through any deploy, until this is called with None or the override runs out.

        A schedule that names no zone takes `timezone`, or else the declared schedule's, the chain's or the app's.
        """
        chain, text, who = names.whole(self.store, name).chain, None, _who(by)
        if schedule is not None:
            text = str(as_schedule(schedule, timezone or chains.declared_zone(chain) or self.timezone))
            if not actions.has_future(chain, text, self.store.clock.now()):
                raise ValueError(f"{text!r} leaves {chain.name!r} no occurrence to come. To stop a chain, pause it.")
        action = "reschedule" if text else "end override"
        self._act([chain.name], partial(actions.reschedule, text, who), action, who, text or "")
        return self.detail(chain.name, exact=True).status

    def cancel(self, name: ActorLike, *, token: int | None = None, by: str | None = None) -> bool:
        """Interrupt the running pass with `PassCancelled`. It ends as cancelled. Gives whether one was running.

        With the `token` of a `RunningPass`, only that pass is cancelled, and not one that has begun since.
        """
        found, who, cancelled = names.find(self.store, name), _who(by), False

        def rule(_: str, record: Record, now: int) -> Record:
            nonlocal cancelled
            hold, chain = record.hold, record.chain
            meant = hold and found.step in (None, self.store.names.actor(hold.step)) and token in (None, record.token)
            cancelled = bool(chain and hold and meant and hold.expires > now)
            if not chain or not hold or not cancelled or hold.cancelled:
                return record
            return replace(record, hold=replace(hold, cancelled=True), chain=actions.noted(chain, "cancel", who, now))

        self._edit([found.chain.name], rule)
        return cancelled

    def remove(self, name: ActorLike, *, force: bool = False) -> None:
        """Delete a chain with its state and history. A running pass finishes.

        It takes `force` for a declared chain that isn't known to be an orphan, which would come back as new.
        """
        name = actor_name(name)
        key, snapshot = names.stored(self.store, name)
        if snapshot.unreadable:
            if not self.store.delete(key, snapshot):
                raise BackendError(f"The record of {name!r} changed while it was being removed. Try again.")
            return
        chain = names.whole(self.store, name).chain
        declarations = describing.declarations(self.store)
        if not (force or chain.spec.run_time or declarations.orphaned(chain)):
            who = "A live worker declares" if declarations.live else "No worker is alive to say that the code lacks"
            raise ValueError(
                f"{who} {name!r}, so it could be made again without its pause and state. Pause it, or change the code"
                " first, or force its removal."
            )
        self._edit([chain.name], lambda _, record, now: replace(record, chain=None) if record.chain else record)

    def release(self, name: str) -> None:
        """Free an old name for something new. Code from before the rename then no longer finds its chains."""
        self.store.read(())
        if not directory.release(self.store, name):
            raise ChainNotFound(f"{name!r} is not an old name, or workers with the old code ran in the last 15 s.")

    def drop_waiting(self, lease: str) -> int:
        """Delete the messages that wait for a lease, and give how many. Running ones and chains' passes go on."""
        return leases.drop(self.store, lease)

    @property
    def timezone(self) -> str:
        """The zone of schedules that name none."""
        return "UTC"

    def _select(self, pattern: ActorLike) -> dict[str, bool]:
        """The names that match, in order, and whether each is enabled. Whole records might not fit in memory."""
        selected = {chain.name: _enabled(chain) for _, chain, _ in names.select(self.store, pattern)}
        if not selected:
            raise ChainNotFound(f"No chain's name matches {pattern!r}.")
        return dict(sorted(selected.items()))

    def _act(self, selected: Iterable[str], rule: Rule, action: str, by: str | None, detail: str = "") -> bool:
        """Apply a rule to each chain, and note it where it made a difference. Gives whether it made any."""
        who, changed = _who(by), {}

        def act(name: str, record: Record, now: int) -> Record:
            after = record.chain and rule(record, record.chain, now)
            changed[name] = after is not record.chain
            if after and changed[name]:
                return replace(record, chain=actions.noted(after, action, who, now, detail))
            return record

        if not self._edit(selected, act):
            raise ChainNotFound(f"{min(changed)!r} has just been removed.")
        return any(changed.values())

    def _edit(self, selected: Iterable[str], rule: Callable[[str, Record, int], Record]) -> bool:
        """Gives whether any of these chains exists afterwards."""
        exists = False
        for _, record, error in names.edit(self.store, selected, rule):
            if error:
                raise error
            exists |= record.chain is not None
        return exists


def _unreached(chain: Chain, step: str | None, passes: list[Entry]) -> tuple[str, ...]:
    """The steps after `step` that a run never reached, since it stopped there. Its `passes` are newest first."""
    actors = [each.actor for each in chain.spec.steps]
    last = next((each for each in passes if each.step == step and not each.alone), None)
    if last is None or last.outcome in WELL or last.again or not terms(chain).stop_on_failure:
        return ()
    reached = {entry.step for entry in passes}
    return tuple(actor for actor in actors[actors.index(last.step) + 1 :] if actor not in reached)


def _switched_off(name: str) -> ValueError:
    return ValueError(f"{name!r} is switched off by its option `enabled`. Change that where it is declared.")


def _enabled(chain: Chain) -> bool:
    with suppress(*NONSENSE):
        return terms(chain).enabled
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

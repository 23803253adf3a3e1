"""The atomic claim of an occurrence and its leases, without which no pass starts."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from enum import Enum, auto

from msgspec.structs import replace

from .. import telemetry
from ..backends.store import Edit
from ..rules import chains, leases, outcomes
from ..rules.records import Cause, Chain, Hold, Record, Run, Waiter
from . import turns
from .context import Context
from .loop import logger
from .turns import Turn

_tickets = itertools.count(1)


class Verdict(Enum):
    START = auto()
    #: A lease is taken, or the backend can't be asked.
    WAIT = auto()
    EARLY = auto()
    #: A wake-up call with nothing behind it.
    DROP = auto()


class Claim(Edit):
    """`lead` is how early a pass may be claimed, and `patience` how long it keeps its place if it must wait."""

    verdict = Verdict.WAIT
    run: Run | None = None
    successor: Turn | None = None
    #: If it must wait: how many go before it, since when it has waited, and a time before which asking is no use.
    place = 0
    since = not_before = 0
    _before: Sequence[Record] = ()

    def __init__(self, context: Context, turn: Turn, lead: int, patience: int) -> None:
        super().__init__(turn.keys, turn.seen)
        turn.seen = None
        self.context, self.turn = context, turn
        self.ticket = next(_tickets)
        self._lead, self._patience = lead, patience

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        turn, emptied_at = self.turn, self.context.store.emptied_at
        self.verdict, self.run, self.successor, self._before = Verdict.WAIT, None, None, tuple(records)
        chain = records[0].chain
        ttl = turn.policy.lease_ttl or leases.default_ttl(chain.spec.schedule if chain else None)
        if emptied_at:
            # The backend has lost its data. Whoever may hold one of these leases gets its whole length to say so again.
            longest = self.context.plan.longest_ttls
            self.not_before = emptied_at + max([ttl, *(longest.get(key, 0) for key in turn.policy.lease_keys)])
            if now < self.not_before:
                return records
        contested = turn.wakeup is None or len(records) > 1 or records[0].hold is not None or bool(records[0].waiters)
        if contested:
            records = [outcomes.expire(record, now) for record in records]
        if turn.wakeup is None:
            return self._take(records, now, ttl, contested)

        record = records[0]
        chain = record.chain
        self.verdict = Verdict.DROP
        if chain is not None and not chains.running(record) and turns.stored_options(chain) == turn.wakeup.options:
            caught_up = chains.catch_up(chain, now) if chain.paused is None else chain
            run = chains.upcoming(caught_up)
            ours = run is not None and run.step == turn.policy.actor.actor_name
            if run is not None and ours and run.due <= now + self._lead:
                self.run = run
                records[0] = record if caught_up is chain else replace(record, chain=caught_up)
                return self._take(records, now, ttl, contested)
            if caught_up is not chain:
                records[0], self.successor = turns.successor(
                    self.context, self.keys[0], record, replace(caught_up, copies=0), now
                )
            elif run is not None and ours and run.due == turn.due:
                self.verdict = Verdict.EARLY
        return [leases.leave(record, turn.name, now) for record in records]

    def _take(self, records: list[Record], now: int, ttl: int, contested: bool) -> Sequence[Record]:
        name, run = self.turn.name, self.run
        if contested and (waiting := self._wait(records, now)) is not None:
            self.verdict = Verdict.WAIT
            return waiting
        self.verdict = Verdict.START
        policy, chain = self.turn.policy, records[0].chain
        started = max(now, run.due) if run else now
        hold = Hold(
            self.context.worker,
            self.ticket,
            policy.actor.actor_name,
            run.occurrence if run else now,
            started,
            ttl,
            now + ttl,
            started + policy.warn_after,
            _cause(chain, run),
            run.attempts + 1 if run else 1,
            policy.make_up,
        )
        token = leases.next_token(records, now)
        return [leases.take(record, token, hold, name, now) for record in records]

    def _wait(self, records: list[Record], now: int) -> list[Record] | None:
        """The records with this turn in line, or None if nothing is in its way."""
        name, chain = self.turn.name, records[0].chain
        self.since = leases.waiting_since(records, name, now)
        places = [leases.ahead(record, name, self.since, now) for record in records]
        if chain is not None and chains.part_way(chain, self.run):
            # Whoever waits for a sequence's own lease waits for the whole run.
            places[0] = 0
        in_a_run = [self.run is None and leases.mid_run(record, now) for record in records]
        blocked = [place > 0 or record.hold is not None for place, record in zip(places, records, strict=True)]
        if any(in_a_run):
            # Keeping a place on any other lease could hold up the very run that it waits for.
            wanted = in_a_run
        elif any(blocked):
            wanted = [stop or leases.is_waiting(record, name) for stop, record in zip(blocked, records, strict=True)]
        else:
            return None
        self.place = max(places)
        waiter = Waiter(name, self.since, now + self._patience)
        return [
            leases.join(record, waiter, now) if want else leases.leave(record, name, now)
            for record, want in zip(records, wanted, strict=True)
        ]

    def after_write(self) -> None:
        if self.unreadable is not None:
            self.context.report_unreadable(*self.unreadable)
            self.verdict = Verdict.DROP if self.turn.wakeup else Verdict.WAIT
            return
        assert self.seen is not None
        for position, before in enumerate(self._before):
            report(before, self.seen[position].record)


class Withdraw(Edit):
    """Undoes a claim that may have landed though its reply was lost. Left to expire, it would count as a lost pass."""

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim.keys)
        self._ours = claim.context.worker, claim.ticket

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        return [
            replace(record, hold=None, chain=record.chain and chains.unsent(chains.realign(record.chain, now), now))
            if record.hold is not None and (record.hold.worker, record.hold.ticket) == self._ours
            else record
            for record in records
        ]


def _cause(chain: Chain | None, run: Run | None) -> Cause:
    if chain is None or run is None:
        return Cause.MESSAGE
    return Cause.SCHEDULE if run is chain.run else Cause.TRIGGER


def report(before: Record, after: Record) -> None:
    """Tell of a lost pass or missed occurrences that this worker has just recorded."""
    old, new = before.chain, after.chain
    if old is None or new is None or old is new:
        return
    if before.hold is not None and new.last is not None and new.passes > old.passes:
        logger.warning("A pass of %r was lost: %s.", new.name, new.last.error)
        telemetry.lost(new, before.hold, before.token, old.last)
        telemetry.recorded(new, new.last)
    if new.missed > old.missed:
        telemetry.missed(new, new.missed - old.missed)

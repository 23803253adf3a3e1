"""Attends to what the backend says is due: successors that are missing or near, lost passes, and idle leases."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ... import telemetry
from ...backends.store import BATCH, Apply, Edit, Found
from ...backends.writes import IDLE_LEASES, actor_of
from ...rules import chains, health, leases
from ...rules.health import Standing
from ...rules.leases import FLOOR_KEY
from ...rules.records import BLANK, CHAIN_PREFIX, LEASE_PREFIX, Record
from ...rules.units import MILLISECOND, NEVER, SECOND
from ..context import Context
from ..fleet import takeover
from ..fleet.announcer import Announcer
from ..loops import logger
from ..queue.dispatcher import Dispatcher
from ..queue.passes import QueuedPass
from . import successors
from .sender import NEAR, Sender

#: Under a second, which with a ten-second lease keeps recovery from a crash inside eleven. It varies, so that no
#: process always comes just before another.
_PERIOD = (800 * MILLISECOND, 950 * MILLISECOND)
#: A worker that is behind with an actor leaves its due chains this long, and then takes them so that none starves.
_LEFT_FOR_OTHERS = 5 * SECOND
#: With this many passes in memory, a worker leaves the rest in the backend until they are nearly due.
_MOST_IN_MEMORY = 50 * BATCH
#: It waits this long between pages, so that other processes find their share of a crowd.
BETWEEN_PAGES = 20 * MILLISECOND
#: While it is behind, it looks this often at whether it has caught up.
_WHILE_BEHIND = 50 * MILLISECOND
#: A crowded process takes a resting chain only this long ahead, or its copy would leave the cache before the claim.
_CROWDED_LEAD = 5 * SECOND


class Reviver:
    def __init__(self, context: Context, announcer: Announcer, dispatcher: Dispatcher, sender: Sender) -> None:
        self._context, self._announcer = context, announcer
        self._dispatcher, self._sender = dispatcher, sender
        #: How many records were due and yet left as they are. They stay at the head of the index.
        self._left_alone = 0
        self._silent: set[tuple[str, int]] = set()
        #: While it is behind, it reads no further page before this time.
        self._held_until = 0

    def step(self) -> int:
        context = self._context
        began, runs_chains = context.clock.monotonic(), context.enabled and not context.stopping
        behind = self._behind()
        if behind and began < self._held_until:
            return _WHILE_BEHIND
        context.outage.check()
        context.broker_outage.check()
        if context.floor is None:
            if not runs_chains and not context.plan.gated:
                return _PERIOD[1]
            context.connect()
        unfinished = runs_chains and self._announcer.step()
        runs_chains = runs_chains and not takeover.must_wait(context)
        pace = context.pace
        if len(self._dispatcher.queue.waiting) >= _MOST_IN_MEMORY:
            pace = pace._replace(horizon=NEAR)
        # A calm chain is indexed by the usual horizon, so a nearer one needs no write until then.
        calm_age = chains.DIRECT.horizon - (_CROWDED_LEAD if pace is chains.CROWDED else pace.horizon)
        by_age, room = self._partitions(calm_age, behind) if runs_chains else {}, BATCH + self._left_alone
        due = context.store.read_due([FLOOR_KEY], [*by_age.pop(0, ()), IDLE_LEASES], room)
        context.floor = max(context.floor or 0, due[FLOOR_KEY].record.token if FLOOR_KEY in due else 0)
        more, left_alone = due.more, 0
        for age, partitions in by_age.items():
            due.update(older := context.store.read_due((), partitions, room, age))
            more |= older.more and age == calm_age
        if runs_chains:
            self._announcer.step()
            left_alone += self._visit(due, pace)
        elif context.enabled:
            self._announcer.vouch()
        if (idle := [key for key in due if key.startswith(LEASE_PREFIX)]) and not takeover.must_wait(context):
            self._dispose(idle)
        self._left_alone = left_alone
        if more or unfinished:
            return BETWEEN_PAGES
        self._held_until = began + random.randint(*_PERIOD)
        return _WHILE_BEHIND if behind else self._held_until - context.clock.monotonic()

    def _dispose(self, idle: list[str]) -> None:
        """Raise the floor past these leases' tokens. Each is then deleted by itself, since any may be used again."""
        store, floor = self._context.store, self._context.clock.now() - leases.SHORTEST
        store.update([raised := Apply(FLOOR_KEY, lambda record, _: replace(record, token=max(record.token, floor)))])
        if raised.unreadable is None:
            store.update([Apply(key, partial(leases.dispose, key, floor)) for key in idle])

    def _behind(self) -> set[str]:
        """The parts of the index whose due chains this process should leave to others for a while."""
        actors, partitions = self._dispatcher.behind() if self._context.handoff else set(), self._announcer.partitions
        if actors is None or self._sender.backlog > 2 * BATCH:
            return set(partitions)
        late = {self._context.store.names.identity(actor) for actor in actors}
        return {each for each in partitions if actor_of(each) in late} if late else set()

    def _partitions(self, calm_age: int, behind: set[str]) -> dict[int, list[str]]:
        """The parts of the index to take from, by how long a record there must have been due for attention."""
        by_age = defaultdict[int, list[str]](list)
        # In a fresh order each time, so that one actor's many chains can't fill every page.
        for each in random.sample(self._announcer.partitions, len(self._announcer.partitions)):
            age = calm_age if each.startswith(Standing.CALM) else 0
            by_age[age + _LEFT_FOR_OTHERS * (each in behind)].append(each)
        return by_age

    def _visit(self, due: Found, pace: chains.Pace) -> int:
        context = self._context
        keys = [
            key for key, snapshot in due.items() if key.startswith(CHAIN_PREFIX) and not _just_paused(snapshot.record)
        ]
        visits = [_Visit(context, self._announcer, pace, key) for key in keys if self._wants(due[key].record)]
        try:
            context.store.update(visits)
        finally:
            for visit in visits:
                if visit.unreadable is not None:
                    context.report_unreadable(*visit.unreadable)
                elif visit.done and visit.seen is not None:
                    self._follow(visit, visit.seen[0].record)
        return len(keys) - sum(not visit.left_alone and visit.unreadable is None for visit in visits)

    def _wants(self, record: Record) -> bool:
        """A successor that is only on offer is taken by a less loaded process, or by any once it is overdue."""
        chain, now = record.chain, self._context.clock.now()
        if chain is None or not chain.reminder or record.hold or not chain.last:
            return True
        run, offered = chain.reminder.attempt, chain.reminder.offered
        if not offered or now >= max(run.due, chain.last.ended) + chains.DIRECT.grace:
            return True
        took = chain.last.ended - chain.last.started
        weight = took / max(run.due - chain.last.started, took, 1)
        return self._dispatcher.sharing.take(offered / 1000, weight, now)

    def _follow(self, visit: _Visit, after: Record) -> None:
        before, successor, hold = visit.before, visit.successor, after.hold
        if takeover.has_news(before, after):
            self._sender.later(partial(takeover.report, self._context, before, after))
        if hold and after.chain and health.silent(hold, self._context.clock.now()):
            self._report_silence(after.chain.name, hold.worker, hold.silent_at)
        if successor is not None and before.chain is not None:
            # One that needs a shared lease is more likely waiting its turn than missing.
            if before.chain.reminder and before.chain.reminder.copies and before.hold is None and not successor.needs:
                logger.debug("The successor of %r is overdue. Sending another.", before.chain.name)
                telemetry.revived(before.chain, successor.actor)
            self._sender.deliver(successor)

    def _report_silence(self, name: str, worker: str, since: int) -> None:
        """Once for each spell of a worker's silence, however many leases it holds."""
        if worker != self._context.worker and not any(
            other == worker and abs(since - at) < leases.SHORTEST for other, at in self._silent
        ):
            self._silent = {entry for entry in self._silent if entry[1] > since - leases.LONGEST} | {(worker, since)}
            telemetry.incident("silent_holder")
            logger.warning(
                "%s has stopped renewing its lease on %r, but isn't proved dead. It may be stopped or holding the GIL."
                " It keeps the lease for up to 2 minutes.",
                worker,
                name,
            )


def _just_paused(record: Record) -> bool:
    """Such a chain is read only so that workers learn of its pause."""
    return record.chain is not None and chains.stopped(record.chain) and chains.attention(record) is None


class _Visit(Edit):
    successor: QueuedPass | None = None
    #: Set if the chain stays due: its holder is silent but not dead, or only another live worker can run it.
    left_alone = False
    before = BLANK

    def __init__(self, context: Context, announcer: Announcer, pace: chains.Pace, key: str) -> None:
        super().__init__((key,))
        self._context, self._announcer, self._pace = context, announcer, pace

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        self.successor, self.left_alone, self.before = None, False, records[0]
        attention = chains.attention(self.before)
        if attention is None or attention[0] > now:
            return records
        record = takeover.free_if_forfeit(self._context, self.before, now)
        chain = record.chain
        assert chain is not None
        if chains.running(record):
            self.left_alone = True
            return records
        if (chains.removal_at(chain) or NEVER) <= now and record.hold is None:
            return [replace(record, chain=None)]
        if not chain.spec.run_time and self._context.plan.policy(chain.name, attention[1], None) is None:
            self.left_alone = not self._announcer.declarations.orphaned(chain)
            # An orphan is put aside, until a worker that declares it puts it back.
            return [record if self.left_alone else replace(record, chain=chains.remind(chain, NEVER))]
        record, self.successor = successors.dispatch(self._context, self.keys[0], record, chain, now, self._pace)
        return [record]

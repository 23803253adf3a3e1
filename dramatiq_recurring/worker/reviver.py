"""Sends successors that are missing: those nearing the horizon, those overdue, and those of passes that were lost."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from .. import telemetry
from ..backends.store import BATCH, Edit, Snapshot
from ..rules import chains, outcomes
from ..rules.records import FLEET_KEY, Record
from ..rules.units import SECOND
from . import claims, turns
from .announcer import Announcer
from .context import Context
from .courier import NEAR, Courier
from .loop import logger
from .turns import Turn

#: A little under a second, which with a ten-second lease keeps recovery from a crash inside eleven.
_PERIOD = 0.9
#: A worker whose threads are behind leaves due chains this long for others, and then takes them so that none starves.
_LEFT_FOR_OTHERS = 5 * SECOND
#: With this many successors in memory, a worker leaves the rest in the backend until they are due.
_CROWD = 4000


class Reviver:
    def __init__(self, context: Context, announcer: Announcer, courier: Courier) -> None:
        self._context = context
        self._announcer = announcer
        self._courier = courier
        self._left_alone = 0
        #: Both are set by the hand-off: whether the worker's threads are behind, and how many successors it holds.
        self.strained: Callable[[], bool] = bool
        self.holding: Callable[[], int] = int

    def step(self) -> float:
        context, announcer = self._context, self._announcer
        if context.stopping:
            return 60
        began = context.clock.monotonic()
        context.outage.check()
        self._courier.outage.check()
        announcer.step()
        strained = self.strained() or self._courier.backlog > 2 * BATCH
        # In a fresh order each time, so that one actor's many chains can't fill every page.
        partitions = random.sample(announcer.partitions, len(announcer.partitions))
        limit = BATCH + self._left_alone
        due = context.store.read((), partitions, limit, _LEFT_FOR_OTHERS if strained else 0)
        due.pop(FLEET_KEY, None)
        announcer.step()
        pace = context.pace if self.holding() < _CROWD else context.pace._replace(horizon=NEAR)
        visits = [_Visit(context, announcer, self._courier, pace, key, snapshot) for key, snapshot in due.items()]
        context.store.carry_out(visits)
        # They stay at the head of the index, so the next page must reach past them.
        self._left_alone = sum(visit.foreign or visit.unreadable is not None for visit in visits)
        if len(visits) >= limit:
            return _PERIOD / 2 if strained else 0
        return max(_PERIOD - (context.clock.monotonic() - began) / SECOND, 0)


class _Visit(Edit):
    successor: Turn | None = None
    #: Another live worker declares it, and this one doesn't.
    foreign = False

    def __init__(
        self, context: Context, announcer: Announcer, courier: Courier, pace: chains.Pace, key: str, snapshot: Snapshot
    ) -> None:
        super().__init__((key,), (snapshot,))
        self._context, self._announcer, self._courier, self._pace = context, announcer, courier, pace
        self._before = snapshot.record

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        self.successor, self.foreign = None, False
        self._before = record = records[0]
        attention = chains.attention(record)
        if attention is None or attention[0] > now:
            return records
        record = outcomes.expire(record, now)
        chain = record.chain
        assert chain is not None
        if not chain.spec.run_time and self._context.plan.policy(chain.name, attention[1], None) is None:
            self.foreign = not self._announcer.declarations.orphaned(chain)
            # An orphan leaves the index, until a worker that declares it puts it back.
            return [record if self.foreign else replace(record, chain=replace(chain, attend_at=None, copies=0))]
        record, self.successor = turns.successor(self._context, self.keys[0], record, chain, now, self._pace)
        return [record]

    def after_write(self) -> None:
        if self.unreadable is not None:
            return self._context.report_unreadable(*self.unreadable)
        assert self.seen is not None
        before, successor = self._before, self.successor
        claims.report(before, self.seen[0].record)
        if successor is None or before.chain is None:
            return None
        if not successor.line:
            successor.seen = self.seen
            # One that needs a shared lease is more likely waiting its turn than missing.
            if before.chain.copies and before.hold is None:
                logger.debug("The successor of %r is overdue. Sending another.", before.chain.name)
                telemetry.revived(before.chain, successor.policy.actor.actor_name)
        return self._courier.deliver(successor)

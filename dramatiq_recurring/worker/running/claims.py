"""The atomic claim of an occurrence and its leases, without which no pass starts. rules/claims.py decides."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from ...backends.store import Edit
from ...rules import chains, claims, cursors, leases, outcomes
from ...rules.chain_records import Attempt
from ...rules.claims import Answer, Verdict
from ...rules.leases import Need
from ...rules.line_records import WAITING_PREFIX
from ...rules.records import BLANK, Hold, Record
from ...rules.units import SECOND
from ..chains import successors
from ..context import Context
from ..fleet import takeover
from ..queue.passes import QueuedPass

_tickets = itertools.count(1)


class Claim(Edit):
    """`lead` is how early the pass may be claimed, and `patience` how long it keeps its place if it must wait."""

    answer = claims.UNKNOWN
    run: Attempt | None = None
    #: Another pass to send, if this one found the chain elsewhere than it expected.
    successor: QueuedPass | None = None
    #: The positions of the keys that it took, and all its records as they were.
    taken: Sequence[int] = ()
    before: Sequence[Record] = ()
    #: The last loss of data that was known when it took them.
    emptied_at = 0
    _moved_on = False
    #: For a message that someone sent: its id, its line if it is in one, and what `claims.choose` takes of it.
    message_id = line = ""
    rank: tuple[int, int] | None = None
    behind: Sequence[int] = ()

    def __init__(
        self, context: Context, local: QueuedPass, lead: int, patience: int, needs: tuple[Need, ...] = ()
    ) -> None:
        self.needs = needs or local.needs
        # Tuples of text, unlike lists, are left alone by the garbage collector.
        keys: tuple[str, ...] = (local.name,) if local.wakeup else ()
        self._sizes: tuple[int, ...] = (1,) * len(keys)
        for need in self.needs:
            slots = context.stored(need).slots(local.number + context.clock.now() // SECOND)
            keys += tuple(slots)
            self._sizes += (len(slots),)
        super().__init__(keys)
        self.reread = local.answer.verdict is Verdict.WAIT or (
            local.message is not None and (bool(local.needs) or not successors.is_cached(context, local))
        )
        self.local, self.ticket = local, next(_tickets)
        self._context, self._lead, self._patience = context, lead, patience

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        context, local = self._context, self.local
        self.run, self.successor, self.before = None, None, tuple(records)
        chain = records[0].chain
        self.term = leases.term(local.policy.lease_ttl, chains.schedule(chain) if chain else None)
        if emptied_at := context.store.emptied_at:
            if now < (settled := self._settled_at()):
                self.answer = Answer(Verdict.WAIT, since=now, not_before=settled)
                return records
            self.emptied_at = emptied_at
        if takeover.must_wait(context):
            self.answer = Answer(Verdict.WAIT, since=now, not_before=now + SECOND)
            return records
        contested = len(records) > 1 or not local.wakeup or records[0].hold is not None or bool(records[0].waiters)
        if contested:
            records = [takeover.free_if_forfeit(context, record, now) for record in records]
        if local.wakeup and not self._find_occurrence(records, now):
            return [leases.leave(record, local.name, now) for record in records]
        self.answer, self.taken = claims.START, (0,)
        if contested:
            self.answer, self.taken = claims.choose(
                records,
                self._sizes,
                local.name,
                self.run,
                now,
                self._patience,
                self.rank,
                self.behind,
            )
        return self._take(records, now) if self.answer is claims.START else records

    def was_eventful(self) -> bool:
        """Whether it may have found a lost pass, missed occurrences, or a chain that has moved on."""
        return len(self.keys) != 1 or self.before[0].hold is not None or self._moved_on

    def outlived_a_deletion(self) -> bool:
        """Whether a key that it found missing may have had a higher token, and been deleted, before it landed."""
        if not self.needs or self.answer is not claims.START or self.seen is None:
            return False
        late = self._context.clock.latest() >= self.seen[self.taken[0]].record.token + leases.SHORTEST
        return late and any(record is BLANK for position, record in enumerate(self.before) if position in self.taken)

    def _settled_at(self) -> int:
        """After a loss of data, whoever may hold one of these leases gets its whole length to say so again."""
        context = self._context
        longest = context.plan.longest_ttls
        ttl = max([self.term.length, *(longest.get(need.label, 0) for need in self.needs)])
        return context.store.emptied_at + ttl

    def _find_occurrence(self, records: list[Record], now: int) -> bool:
        local, record = self.local, records[0]
        chain, self.answer = record.chain, claims.DROP
        assert local.wakeup is not None
        if chain is None or chains.running(record) or successors.stored_options(chain) != local.wakeup.options:
            return False
        answer, caught_up, run = claims.occurrence(chain, local.actor, local.due, now, self._lead)
        # The chain's arguments may have changed since this was sent, and its leases with them.
        fits = not local.policy.limits.keyed or successors.needs(local.policy, chain.spec.arguments) == local.needs
        self._moved_on = caught_up is not chain or not fits
        if answer is claims.START and fits:
            self.run, local.copy = run, chain.reminder.copies if chain.reminder else 1
            records[0] = record if caught_up is chain else replace(record, chain=caught_up)
            return True
        if not self._moved_on:
            self.answer = answer
        else:
            records[0], self.successor = successors.dispatch(
                self._context, local.name, record, replace(caught_up, reminder=None), now
            )
        return False

    def _take(self, records: list[Record], now: int) -> Sequence[Record]:
        context, local, run = self._context, self.local, self.run
        started = max(now, run.due) if run else now
        hold = Hold(
            context.worker,
            self.ticket,
            local.actor,
            run.scheduled_at if run else now,
            started,
            0,
            0,
            started + local.policy.warn_after,
            claims.cause(records[0].chain, run),
            run.tries + 1 if run else 1,
            local.policy.make_up,
            limit=max([need.limit for need in self.needs], default=1),
            cursor=run.cursor if run else 0,
            message=self.message_id,
            line=self.line,
        )
        if run is not None and (chain := records[0].chain) is not None:
            records[0] = replace(records[0], chain=cursors.begin(chain, run, started))
        hold = leases.extend(hold, self.term, now, context.store.presence)
        token = leases.next_token(records, now, context.floor or 0)
        return [
            leases.take(record, token, hold, local.name, now)
            if position in self.taken
            else leases.leave(record, local.name, now)
            for position, record in enumerate(records)
        ]


class Withdraw(Edit):
    """Undoes a claim that may have landed though its reply was lost. Left to expire, it would count as a lost pass."""

    def __init__(self, context: Context, claim: Claim) -> None:
        super().__init__([claim.keys[position] for position in claim.taken])
        self._context, self._ticket, self._emptied_at = context, claim.ticket, claim.emptied_at

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        ours = self._context.worker, self._ticket
        # Written even if unchanged, so that a claim which is still on its way finds another version and is refused.
        # After a loss of data, though, a new token would outrank that of a holder who has yet to put its own back.
        token = now if self._context.store.emptied_at == self._emptied_at else 0
        return [
            outcomes.withdraw(record, now)
            if record.hold is not None and (record.hold.worker, record.hold.ticket) == ours
            else replace(record, token=record.token or token)
            if record is not BLANK or not key.startswith(WAITING_PREFIX)
            else record
            for key, record in zip(self.keys, records, strict=True)
        ]

    def after_write(self) -> None:
        self._context.running.pop(self._ticket, None)

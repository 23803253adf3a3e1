"""The writes that a holder makes. Each checks the token, so a holder that has been replaced changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ...backends.store import Edit
from ...errors import LeaseLost, PassCancelled
from ...rules import chains, leases, lines, outcomes
from ...rules.chain_records import Chain, Outcome
from ...rules.records import BLANK, Record
from ..chains import successors
from ..fleet import takeover
from ..queue.passes import QueuedPass
from .passes import ClaimedPass, PassState


def _reasserted(local: ClaimedPass, records: list[Record]) -> list[Record]:
    """A stored token lower than ours means that the backend has lost our claim, not that someone has taken it."""
    for position, record in enumerate(records):
        ours = local.records[position]
        # A message that has left its line can't be put back without the line's own record.
        if record.token < ours.token and (ours.waiting is None or lines.same_message(record, ours)):
            # Only the claim is put back. A message stays in the line that counts it, even if it had moved on since.
            records[position] = replace(ours, waiting=record.waiting)
    return records


def _still_held(local: ClaimedPass, records: list[Record]) -> bool:
    """Whether the pass has all its leases. If a rollback has erased its message's record, nobody has taken that."""
    return all(
        leases.holds(record, local.token) or (ours.waiting is not None and not lines.same_message(record, ours))
        for record, ours in zip(records, local.records, strict=True)
    )


class Renew(Edit):
    """Extends the leases, carries progress, and saves `state` if it is given."""

    held = False

    def __init__(self, local: ClaimedPass, state: str | None = None) -> None:
        super().__init__(local.keys)
        self._local, self._state = local, state

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        local, context = self._local, self._local.context
        self.held = False
        if local.state not in (PassState.CLAIMED, PassState.RUNNING):
            return records
        # Past the time that it trusts, another pass may have come and gone before the record was lost.
        if local.interrupt is not LeaseLost and context.clock.latest() < leases.trusted_until(local.hold):
            records = _reasserted(local, records)
        self.held = _still_held(local, records)
        chain = records[0].chain
        if self.held and self._state is not None and chain is not None:
            step_state = replace(chain.marks.get(local.queued.actor, chains.NO_STATE), state=self._state)
            records[0] = replace(
                records[0], chain=replace(chain, marks={**chain.marks, local.queued.actor: step_state})
            )
        # Even a pass that has lost one lease keeps the others, for as long as its body runs.
        return [
            replace(record, hold=leases.extend(local.annotated(record.hold), local.term, now, context.store.presence))
            if record.hold and leases.holds(record, local.token)
            else record
            for record in records
        ]

    def confirm(self) -> bool:
        """Whether the pass still holds its leases. If so it now trusts them for longer."""
        hold = self.seen[0].record.hold if self.seen and self.held and self.unreadable is None else None
        if self.seen is None or hold is None:
            return False
        local, stored = self._local, [snapshot.record for snapshot in self.seen]
        # The copy of an erased message is kept, since the worker that stored the message may yet put it back.
        copies = [new if new.token == local.token else old for new, old in zip(stored, local.records, strict=True)]
        local.records, local.hold = tuple(copies), hold
        return True

    def after_write(self) -> None:
        local = self._local
        if local.state in (PassState.CLAIMED, PassState.RUNNING):
            if not self.confirm():
                local.stop(LeaseLost)
            elif local.hold.cancelled:
                local.stop(PassCancelled)


class Finish(Edit):
    """Records the outcome, frees the leases and stores what comes next. With no `ending`, the pass never began.

    With `share`, the successor is also offered to other processes at that load, or at 0 to any.
    `then` is called once it has been written.
    """

    successor: QueuedPass | None = None
    recorded: Chain | None = None
    #: If not 0, nothing was recorded, and it must be tried again after this long.
    wait = 0
    _freed = False

    def __init__(
        self, local: ClaimedPass, ending: outcomes.Ending | None, share: float | None, then: Callable[[Finish], None]
    ) -> None:
        self.keys, self.local, self.ending, self.share, self._then = local.keys, local, ending, share, then

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        local, freed = self.local, self.free(records, now)
        if local.run is None or not self._freed or (chain := freed[0].chain) is None:
            return freed
        freed[0], self.successor = successors.dispatch(local.context, local.queued.name, freed[0], chain, now)
        if self.share is not None and self.successor is not None:
            freed[0] = replace(freed[0], chain=chains.remind(chain, now, int(1000 * self.share)))
        return freed

    def free(self, records: list[Record], now: int) -> list[Record]:
        """The records with the outcome in them and the leases free, and as yet no successor."""
        local, ending = self.local, self.ending
        self.successor, self.recorded, self._freed = None, None, False
        emptied_at = local.context.store.emptied_at
        if emptied_at and ending is not None and ending.outcome is Outcome.SUCCEEDED:
            # A worker that is stopping may not last that long, and the pass would be lost.
            self.wait = 0 if local.context.stopping else takeover.in_doubt_for(local.token, local.term, emptied_at, now)
            if self.wait:
                return records
        # A record may also be missing because this very write has landed once, on a chain that was removed.
        removed = records[0] is BLANK and emptied_at < local.hold.started
        if local.interrupt is not LeaseLost and not removed:
            records = _reasserted(local, records)
        own, token = records[0], local.records[0].token
        if ending is not None and not _still_held(local, records):
            ending = replace(ending, outcome=Outcome.LOST)
        for position in range(1, len(records)):
            if leases.holds(records[position], token):
                records[position] = replace(records[position], hold=None)
        if own.hold is not None and leases.holds(own, token):
            chain, self._freed = own.chain, True
            if ending is not None and chain is not None:
                self.recorded = chain = outcomes.settle(chain, local.annotated(own.hold), ending)
            records[0] = outcomes.withdraw(own, now) if ending is None else replace(own, hold=None, chain=chain)
        return records

    def after_write(self) -> None:
        self._then(self)

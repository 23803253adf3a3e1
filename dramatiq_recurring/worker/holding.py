"""The writes that a holder makes. Each checks the token, so a holder that has been replaced changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from .. import telemetry
from ..backends.store import Edit
from ..errors import LeaseLost
from ..rules import chains, leases, outcomes
from ..rules.outcomes import Ending
from ..rules.records import BLANK, Chain, Outcome, Record
from . import turns
from .passes import ActivePass
from .turns import Turn


class _Fenced(Edit):
    def __init__(self, active: ActivePass) -> None:
        super().__init__(active.turn.keys, active.seen)
        self.active = active

    def reasserted(self, records: list[Record]) -> list[Record]:
        """A stored token lower than ours means that the backend has lost our claim, not that someone has taken it."""
        token = self.active.token
        for position, record in enumerate(records):
            if record.token < token:
                records[position] = self.active.seen[position].record
        return records


class Renew(_Fenced):
    """Extends the leases, carries progress, and saves `state` if it is given."""

    held = False

    def __init__(self, active: ActivePass, state: str | None = None) -> None:
        super().__init__(active)
        self._state = state

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        active = self.active
        self.held = False
        if active.ended:
            return records
        if active.trusted():
            records = self.reasserted(records)
        ours = [leases.holds(record, active.token) for record in records]
        self.held = all(ours)
        chain = records[0].chain
        if self.held and self._state is not None and chain is not None:
            step = active.hold.step
            step_state = replace(chain.marks.get(step, chains.NO_STATE), state=self._state)
            records[0] = replace(records[0], chain=replace(chain, marks={**chain.marks, step: step_state}))
        # Even a pass that has lost one lease keeps the others, for as long as its body runs.
        return [
            replace(record, hold=replace(active.annotated(record.hold), expires=now + record.hold.ttl))
            if mine and record.hold
            else record
            for record, mine in zip(records, ours, strict=True)
        ]

    def confirm(self) -> bool:
        """Whether the pass still holds its leases. If so it now trusts them for longer."""
        hold = self.seen[0].record.hold if self.seen and self.held and self.unreadable is None else None
        if self.seen is None or hold is None:
            return False
        self.active.seen, self.active.hold = self.seen, hold
        return True

    def after_write(self) -> None:
        if not self.active.ended and not self.confirm():
            self.active.stop(LeaseLost)


class Finish(_Fenced):
    """Records the outcome, frees the leases and stores what comes next. With no `ending`, the pass never began."""

    _successor: Turn | None = None
    _recorded: Chain | None = None

    def __init__(self, active: ActivePass, ending: Ending | None, deliver: Callable[[Turn, ActivePass], None]) -> None:
        super().__init__(active)
        self._ending, self._deliver = ending, deliver

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        active, ending = self.active, self._ending
        self._successor = self._recorded = None
        # A record may also be missing because this very write has landed once, on a chain that was removed.
        removed = records[0] is BLANK and active.context.store.emptied_at < active.hold.started
        if active.interrupt is not LeaseLost and not removed:
            records = self.reasserted(records)
        own, freed, held_all = records[0], [], True
        for record in records:
            held = leases.holds(record, active.token)
            held_all &= held
            freed.append(replace(record, hold=None) if held else record)
        hold, chain = own.hold, own.chain
        if freed[0] is own or hold is None or chain is None:
            return freed
        if ending is not None:
            if not held_all:
                ending = replace(ending, outcome=Outcome.LOST)
            self._recorded = chain = outcomes.settle(chain, active.annotated(hold), ending)
        if active.run is None:
            freed[0] = replace(freed[0], chain=chain)
            return freed
        if ending is None:
            chain = replace(chains.realign(chain, now), copies=0)
        freed[0], self._successor = turns.successor(active.context, self.keys[0], freed[0], chain, now)
        return freed

    def after_write(self) -> None:
        active = self.active
        if self._recorded is not None and self._recorded.last is not None:
            telemetry.recorded(self._recorded, self._recorded.last)
        if self.seen is not None:
            active.seen = self.seen
        if active.on_settled is not None:
            active.on_settled(active)
        if self._successor is not None:
            if self._successor.keys == self.keys:
                self._successor.seen = self.seen
            self._deliver(self._successor, active)

"""The claim and the outcome of a message that someone sent. Unlike a chain's, they read and write lines too."""

from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from ...rules import claims, leases, lines
from ...rules.leases import Need
from ...rules.outcomes import Ending
from ...rules.records import BLANK, Record, Waiter
from ...rules.units import SECOND
from ..context import Context
from ..fleet import takeover
from ..queue.passes import QueuedPass
from ..queue.run_queue import PATIENCE
from ..waiting import sent
from ..waiting.serving import Head
from .claims import Claim
from .holder_writes import Finish
from .passes import ClaimedPass


def _behind(rivals: Mapping[str, tuple[int, int]], records: Sequence[Record]) -> list[int]:
    """The positions of the leases at which another line goes first."""
    pairs = zip(rivals.values(), records, strict=True)
    return [lease for (lease, place), record in pairs if lines.is_before(record, place)]


class DeliveryClaim(Claim):
    """Claims a message straight from the broker."""

    def __init__(self, context: Context, local: QueuedPass) -> None:
        assert local.delivery is not None
        super().__init__(context, local, 0, 0)
        self._slots, self._sent = len(self.keys), local.delivery.message
        self.message_id, self._place = self._sent.message_id, sent.place(self._sent)
        self._lines = sent.rivals(context, local.needs, local.actor, local.priority, self._place)
        self.keys = (*self.keys, *self._lines)

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        context, policy, in_line = self._context, self.local.policy, records[self._slots :]
        self.behind = _behind(self._lines, in_line)
        # A line keeps the place of a message that is stored. One that goes back to the broker has to keep its own.
        no_line = context.refusal or not context.handoff or sent.routed(policy, self._sent)
        rests = no_line and not self.behind and policy.when_busy != "skip"
        self.rank, self._patience = (None, 2 * sent.REST[1]) if rests else ((policy.priority, self._place), 0)
        return [*super().decide(records[: self._slots], now), *in_line]


class LineClaim(Claim):
    """Claims the message at the front of a line. Its records are the slots, the leases' lines, its own, and itself."""

    #: The lease whose line the message belongs in, if that is not the one that it is in.
    misplaced: Need | None = None

    def __init__(self, context: Context, local: QueuedPass, head: Head) -> None:
        super().__init__(context, local, 0, PATIENCE, head.needs)
        self.head, self.reread, self._slots = head, False, len(self.keys)
        self._lines = sent.rivals(context, head.needs, head.line.actor, local.priority, head.waiting.place)
        #: The position of the lease whose line it stands in. A deploy may have left it with no such lease.
        self._own, _ = self._lines.pop(local.name, (len(head.needs), 0))
        self.keys = (*self.keys, *self._lines, local.name, head.key)
        self.message_id, self.line = head.waiting.message_id, local.name
        self.rank = local.priority, head.waiting.place

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        slots, line, place, worker = records[: self._slots], records[-2], self.head.waiting.place, self._context.worker
        item = takeover.free_if_forfeit(self._context, records[-1], now)
        self.answer, self.taken, self.before, self.misplaced = claims.AGAIN, (), slots, None
        # A message that has joined since the line was read may come first.
        if not line.line or line.line.joined != self.head.line.joined or item.hold or item.waiting != self.head.waiting:
            return records
        last_chance = self.head.waiting.losses + (records[-1].hold is not None) == lines.MOST_LOSSES - 1
        if last_chance and self._context.last_chance in self._context.running.copy().keys() - {self.ticket}:
            # A process runs one last try at a time, or a message that kills it would have the others dead-lettered too.
            self.answer = claims.DROP
            return records
        self.behind = _behind(self._lines, records[self._slots : -2])
        decided = super().decide(slots.copy(), now)
        if self.answer is claims.START:
            if last_chance:
                self._context.last_chance = self.ticket
            return self._take_message(list(decided), records, item, now)
        hold = slots[0].hold if self.needs[0].limit == 1 else None
        # A worker that has this actor offers the line as it frees the lease. So the line asks as seldom as it may.
        self.answer = self.answer._replace(since=0 if hold and hold.step == self.local.actor else self.local.due)
        if self.answer.lease < self._own and not self.answer.not_before:
            self.misplaced = self.needs[self.answer.lease]
            return records
        if hold and hold.line == self.line and not self._own and now < hold.lapses:
            # The worker that is running this line goes on with it.
            self.answer, records[-2] = claims.DROP, lines.attend(line, hold.worker, place, hold.lapses)
        elif (asking := lines.keep_asking(line, worker, place, now)) is None:
            self.answer = claims.DROP
        else:
            records[: self._slots], records[-2] = decided, asking
        return records

    def _take_message(self, slots: list[Record], records: list[Record], item: Record, now: int) -> list[Record]:
        won = slots[self.taken[0]]
        assert won.hold is not None
        if (lost := records[-1].hold) is not None and lost.worker != self._context.worker:
            item = lines.after_loss(item)
        self.taken = (*self.taken, len(records) - 1)
        # A line whose lease has more slots stays open to other workers.
        until = now if self.has_more_slots() else won.hold.lapses
        line = lines.attend(records[-2], self._context.worker, self.head.waiting.place, until)
        slots = [leases.after_a_message(slot, now) for slot in slots]
        return [*slots, *records[self._slots : -2], line, replace(item, hold=won.hold, token=won.token)]

    def has_more_slots(self) -> bool:
        return not any(need.limit == 1 and need.key == self.head.line.lease for need in self.needs)


class LineFinish(Finish):
    """Also deletes a message that was in a line, or makes it first there again if it wasn't `settled`."""

    def __init__(
        self, local: ClaimedPass, ending: Ending | None, settled: bool, then: Callable[[Finish], None]
    ) -> None:
        super().__init__(local, ending, None, then)
        self.keys, self._settled = (*local.keys, local.queued.name), settled

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        local, line = self.local, records[-1]
        *slots, item = super().decide(records[:-1], now)
        waiting = item.waiting
        ours = lines.same_message(item, local.records[-1]) and item.hold is None
        if self.wait or waiting is None or not ours or waiting.line != self.keys[-1]:
            return [*slots, item, line]
        line = lines.remove(line, [waiting] if self._settled else [], now)
        item = BLANK if self._settled else lines.after_loss(item) if self.ending else item
        if line.line is not None and local.needs[0].limit == 1 and not local.context.stopping:
            # The line keeps its place until it asks again, or another actor's later message could take the lease.
            waiter = Waiter(self.keys[-1], now, now + SECOND, (local.queued.priority, waiting.place))
            slots[0] = leases.join(slots[0], waiter, now) if line.line.lease == local.needs[0].key else slots[0]
        return [*slots, item, line]

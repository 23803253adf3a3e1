"""Decides what a free thread does next. Events go in, and decisions come out.

A waiting pass goes from its timer, through its lines if it needs shared leases, to `_ready`. A free thread claims a
batch from there. A claim is made a little early, so that the backend's latency adds nothing to a pass's lateness; it
rests in `_early` until its time, and then in `_claimed` until a thread takes it.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ...rules.claims import START, UNKNOWN, Verdict
from ...rules.leases import Need
from ...rules.units import MILLISECOND, SECOND
from ...rules.waits import BACKEND, THREAD
from .lines import Lines
from .passes import QueuedPass
from .rotation import Rotation
from .sharing import HOLD_BACK, Sharing
from .threads import SLICE, SLOW, Threads
from .timers import Timers

#: Covers a batch's round trip to a backend in the same region.
LEAD = 30 * MILLISECOND
#: Early claims are made up to this much earlier still, so that passes which fall due close together share one.
_GATHER = LEAD // 2
#: Brief passes are claimed ahead of free threads, since a call costs as much as several of them: up to this many,
#: and this much work for each thread that will share them. Even if eight can only take turns, none goes stale.
_BATCH, _BATCH_WORK = 250, SLOW // 10
#: The shortest and longest pause before the first in line asks again.
POLL = (2 * MILLISECOND, 250 * MILLISECOND)
#: How long a lease keeps the place of a waiter that has stopped asking: several of its longest pauses.
PATIENCE = 8 * POLL[1]
#: A message may wait this long for a lease in the process, since a brief holder is over before it could be stored.
GRACE = SLICE


def poll_pause(waited: int) -> int:
    """A tenth of the time waited so far, so that a lease stands idle for little of it."""
    return min(max(waited // 10, POLL[0]), POLL[1])


class Ordinary(NamedTuple):
    """A message in Dramatiq's own queue."""

    actor: str
    priority: int
    item: object = None


class RunQueue:
    def __init__(
        self, threads: Threads, sharing: Sharing, dropped: Callable[[QueuedPass], None] = lambda _: None
    ) -> None:
        self.threads, self._sharing, self.dropped = threads, sharing, dropped
        self._timers, self._early = Timers(), Timers()
        self.lines = Lines()
        self._ready, self._claimed = Rotation(), Rotation()
        #: Every pass from its offer until it is claimed or dropped, by what makes two successors the same.
        self.waiting: dict[object, QueuedPass] = {}
        #: The messages among them, oldest first, and when to look for any that must wait elsewhere.
        self._messages: dict[QueuedPass, None] = {}
        self._overflow_at: int | None = None
        #: Copies that came while a successor or a line was being claimed.
        #: It may have found the record as it was before them.
        self._copies: dict[QueuedPass, QueuedPass] = {}
        self._claiming = False
        self._claim_after = 0
        self._held_back: QueuedPass | None = None
        #: Thread time that passes have had more of than ordinary messages, up to a slice either way.
        self._owed = 0

    # Events

    def offer(self, local: QueuedPass, now: int, *, hold_back: bool = False) -> bool:
        """False if the same successor or line is here already. Such a line asks for its lease at once."""
        if (twin := self.waiting.setdefault(local.identity, local)) is not local:
            if twin.is_line and twin.timer is not None:
                self._arm(twin, now, now)
            elif not twin.asking or self._copies.setdefault(twin, local) is not local:
                self.dropped(local)
            return False
        local.queued, local.begun, local.answer = True, False, UNKNOWN
        local.waits.turn_to(THREAD, now)
        # A shared lease would stand idle meanwhile, and a claim that dies unstarted must be one that is made up.
        at = local.due if local.needs or not local.policy.make_up else local.due - LEAD - local.due % _GATHER
        if local.wakeup is not None:
            self.threads.expect(local.actor, local.due)
            if hold_back and at < now + HOLD_BACK // 2 and self._sharing.hold_back(now):
                at, self._held_back = now + HOLD_BACK, local
        elif local.delivery is not None:
            self._messages[local] = None
        self._arm(local, at, now)
        if local.line is not None:
            self._look_for_overflow(now)
        return True

    def answered(self, batch: list[QueuedPass], now: int) -> None:
        """Each of a batch from `next` is now claimed, or has the answer why not."""
        self._claiming = False
        for local in batch:
            answer, local.asking = local.answer, False
            if answer is START:
                del self.waiting[local.identity]
                self._messages.pop(local, None)
                if local.needs:
                    self._make_ready(self.lines.hold(local), now)
                if local.starts_at > now:
                    self._early.set(local, local.starts_at)
                else:
                    self._claimed.add(local)
                continue
            self._free_thread(local)
            if answer.verdict is Verdict.DROP:
                if local is self._held_back:
                    self._sharing.taken_elsewhere()
                self._forget(local, now)
            elif answer.verdict in (Verdict.EARLY, Verdict.AGAIN):
                self._make_ready(self.lines.leave(local), now)
                self._arm(local, local.due, now)
            else:
                self._refused(local, now)
        self._look_for_overflow(now)
        copies, self._copies = self._copies, {}
        for twin, copy in copies.items():
            if twin.is_line or twin.answer.verdict is Verdict.DROP:
                self.offer(copy, now)
            else:
                self.dropped(copy)

    def ended(self, local: QueuedPass, took: int | None) -> None:
        local.has_thread = False
        self.threads.release(local.actor, took)

    def recorded(self, local: QueuedPass, now: int) -> None:
        """Its leases are free."""
        firsts = self.lines.firsts(local)
        self._make_ready(self.lines.release(local), now)
        for first in firsts:
            if first.timer is not None:
                self._arm(first, now, now)

    def tick(self, now: int) -> list[QueuedPass]:
        """Move on whatever has fallen due. Gives the claims that found no thread in time, to be given back."""
        for local in self._timers.due(now):
            self._join(local, now)
        self._release_early(now)
        return self._unclaim(lambda local, _: local.starts_at + SLOW <= now)

    def remove(self, unwanted: Callable[[QueuedPass], bool], now: int) -> list[QueuedPass]:
        """Take out waiting passes, other than those being claimed. Last in line first, so that none moves up."""
        removed = [local for local in self.waiting.values() if not local.asking and unwanted(local)]
        for local in reversed(removed):
            self._forget(local, now)
        return removed

    def unclaim_all(self) -> list[QueuedPass]:
        self._release_early(2**63)
        return self._unclaim(lambda *_: True)

    # Decisions

    def next(self, now: int, messages: Iterable[Ordinary]) -> QueuedPass | list[QueuedPass] | Ordinary | None:
        """What the thread that asks should do: run this pass, claim these, run one of `messages`, or rest."""
        threads = self.threads
        if self._early.times and self._early.times[0] <= now:
            self._release_early(now)
        local = self._claimed.first(self._may_start, now) if self._claimed.size else None
        if local is None and self._ready.size and not self._claiming and now >= self._claim_after:
            local = self._ready.first(self._may_start, now) or self._overtaker(now)
        if not messages:
            self._owed = 0
        elif (ordinary := next((each for each in messages if threads.allow(each.actor, False, now)), None)) and (
            local is None or (not local.has_thread and (ordinary.priority, -self._owed) < (local.priority, 0))
        ):
            threads.take(ordinary.actor)
            self._owed = max(self._owed - threads.cost(ordinary.actor) - 1, -SLICE)
            return ordinary
        if local is None:
            return None
        if local.answer is not START:
            return self._pick(now)
        self._claimed.remove(local)
        self._take_thread(local)
        local.begun = True
        if messages:
            self._owed = min(self._owed + threads.cost(local.actor) + 1, SLICE)
        return local

    def has_work(self) -> bool:
        return bool(self._claimed.size or (self._ready.size and not self._claiming))

    def early(self) -> tuple[int, int | None]:
        """How many claims are waiting for their time, and the first such time."""
        return self._early.size, self._early.times[0] if self._early.size else None

    def is_next_timer(self, local: QueuedPass) -> bool:
        return local.timer == self._timers.times[0]

    def wake_at(self, now: int) -> int | None:
        """When `tick` next has something to do, other than for early claims."""
        times = self._timers.times[:1]
        if self._claimed.size:
            times.append(min(local.starts_at for local in self._claimed.heads()) + SLOW)
        if self._claim_after > now:
            times.append(self._claim_after)
        if self._overflow_at is not None:
            times.append(self._overflow_at)
        return min(times, default=None)

    def behind(self, now: int) -> set[str]:
        """Actors whose due work this process should leave to others."""
        late = {local.actor for local in self._ready.heads() if now - local.ready_at > 2 * _BATCH_WORK}
        return late | ({self._held_back.actor} if self._held_back and self._held_back.timer else set())

    def overflow(self, now: int, elsewhere: Callable[[QueuedPass], Need | None]) -> list[tuple[QueuedPass, Need]]:
        """Take out the messages that a lease has kept waiting, each with that lease. `elsewhere` may name one too."""
        if self._overflow_at is None or self._overflow_at > now:
            return []
        self._overflow_at, leaving, lined = None, [], set[Need]()
        for local in tuple(self._messages):
            if local.due + GRACE > now:
                self._look_for_overflow(now, local.due)
            elif not local.asking and (need := elsewhere(local) or self._obstacle(local, lined)):
                self._forget(local, now)
                leaving.append((local, need))
                lined.add(need)
        return leaving

    # Steps

    def _obstacle(self, local: QueuedPass, lined: set[Need]) -> Need | None:
        """None for a message that is waiting only for a thread, or behind one that is."""
        if local.answer.verdict is Verdict.WAIT:
            return local.needs[local.answer.lease]
        return next((need for need in local.needs if need in lined), None) or self.lines.stuck_at(local)

    def _look_for_overflow(self, now: int, arrived: int | None = None) -> None:
        if self._messages:
            at = max((arrived or next(iter(self._messages)).due) + GRACE, now + GRACE // 4)
            self._overflow_at = min(self._overflow_at or at, at)

    def _may_start(self, local: QueuedPass, now: int) -> bool:
        return local.has_thread or self.threads.allow(local.actor, local.wakeup is not None, now)

    def _overtaker(self, now: int) -> QueuedPass | None:
        """A pass that may not have this thread must not keep a chain that may from a free lease."""
        for first in tuple(self._ready.heads()):
            if (following := self.lines.overtake(first, lambda chain: self._may_start(chain, now))) is not None:
                first.ready = False
                self._ready.remove(first)
                self._make_ready(following, now)
                self._settle_in_line(first, now)
                return self._ready.first(self._may_start, now)
        return None

    def _pick(self, now: int) -> list[QueuedPass]:
        """A pass for each thread that may be had, and beyond that only those that will free their thread at once."""
        batch: list[QueuedPass] = []
        work, room = _BATCH_WORK * self.threads.soon_free(), min(_BATCH, 2 * _BATCH - self._early.size)
        while (len(batch) < room or not batch) and (local := self._ready.first(self._may_start, now)) is not None:
            # A claim that dies unstarted counts as a lost pass, which must then be one that is made up.
            cost = self.threads.cost(local.actor) if local.policy.make_up or local.wakeup is None else SLICE
            if cost == SLICE:
                self._take_thread(local)
            elif (work := work - cost) < 0 and batch:
                break
            self._ready.remove(local)
            local.ready, local.asking = False, True
            batch.append(local)
        self._claiming = True
        return batch

    def _refused(self, local: QueuedPass, now: int) -> None:
        answer = local.answer
        # A claim counts a successor's own lease as its first, and that has no line.
        blocker = answer.lease - (local.wakeup is not None)
        if answer.verdict is Verdict.UNKNOWN:
            self._claim_after = now + POLL[1]
        # It keeps no place for a later lease, which others could be using meanwhile.
        self._make_ready(self.lines.leave(local, keep=blocker + 1), now)
        for_a_lease = answer.verdict is Verdict.WAIT and not answer.not_before
        local.waits.turn_to(
            BACKEND if not for_a_lease else local.needs[blocker].key if local.needs and blocker >= 0 else "chain", now
        )
        pause = poll_pause(now - answer.since)
        self._timers.set(local, max(now + pause, min(answer.not_before, now + 5 * SECOND)))

    def _arm(self, local: QueuedPass, at: int, now: int) -> None:
        if at > now:
            return self._timers.set(local, at)
        self._timers.cancel(local)
        return self._join(local, now)

    def _join(self, local: QueuedPass, now: int) -> None:
        self._make_ready(self.lines.join(local) if local.needs else (local,), now)
        self._settle_in_line(local, now)

    def _settle_in_line(self, local: QueuedPass, now: int) -> None:
        if local.line is not None:
            local.waits.turn_to(local.line, now)
        elif not local.ready:
            self._forget(local, now)

    def _make_ready(self, passes: Iterable[QueuedPass], now: int) -> None:
        for local in passes:
            local.ready, local.ready_at = True, now
            local.waits.turn_to(THREAD, now)
            self._ready.add(local)

    def _forget(self, local: QueuedPass, now: int) -> None:
        del self.waiting[local.identity]
        if local.wakeup is not None:
            self.dropped(local)
        self._messages.pop(local, None)
        self._timers.cancel(local)
        if local.ready:
            local.ready = False
            self._ready.remove(local)
        if local.needs:
            self._make_ready(self.lines.leave(local), now)

    def _release_early(self, now: int) -> None:
        for local in self._early.due(now):
            self._claimed.add(local)

    def _unclaim(self, stale: Callable[[QueuedPass, int], bool]) -> list[QueuedPass]:
        unclaimed = []
        while self._claimed.size and (local := self._claimed.first(stale, 0)) is not None:
            self._claimed.remove(local)
            self._free_thread(local)
            unclaimed.append(local)
        return unclaimed

    def _take_thread(self, local: QueuedPass) -> None:
        if not local.has_thread:
            local.has_thread = True
            self.threads.take(local.actor)

    def _free_thread(self, local: QueuedPass) -> None:
        if local.has_thread:
            local.has_thread = False
            self.threads.release(local.actor)

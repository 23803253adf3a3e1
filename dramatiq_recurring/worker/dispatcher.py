"""Holds turns until they are due, claims them in batches, and runs them on the threads that the worker lends it.

A turn goes from `_timers` to `_ready`, by way of its line if it needs shared leases. A free thread claims from there.
A claim made a little ahead of time rests in `_early`, so that the backend's latency adds nothing to a pass's lateness,
and then joins `_claimed`, from which threads run it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush

from dramatiq.broker import MessageProxy

from ..rules.records import Outcome
from ..rules.units import MILLISECOND, SECOND
from . import turns
from .claims import Claim, Verdict
from .context import Context
from .courier import Courier
from .gate import Gate
from .lines import Lines
from .loop import Loop
from .passes import ActivePass
from .turns import Parked, Turn
from .writer import Writer

LEAD = 30 * MILLISECOND
#: Passes known to be this brief are claimed ahead of free threads, up to a total of `_BRIEF_WORK` and `_BATCH`.
_BRIEF = 20 * MILLISECOND
_BRIEF_WORK = 100 * MILLISECOND
_BATCH = 250
#: A claim that has found no thread by then is given back. A worker with work that old takes no more than it must.
_STRAIN = 500 * MILLISECOND
#: A thread returns to the worker this often, to see to ordinary messages, pausing and shutdown.
_SLICE = 20 * MILLISECOND
_TICK = 50 * MILLISECOND
#: With more than `_STREAM` claims about to start, the timer releases them in groups, this far apart.
_BUSY_TICK = 4 * MILLISECOND
_STREAM = 25
#: About what it costs to wake a thread.
_INSTANT = MILLISECOND // 2
#: The first in line asks again after a tenth of the time that it has waited, within these bounds.
_POLL = (2 * MILLISECOND, 250 * MILLISECOND)
#: How long a lease remembers a waiter that has stopped asking.
_PLACE_KEPT = 2 * SECOND
#: The first in line has a place among the lease's waiters to lose, so it stays at least this long.
_FIRST_STAYS = 5 * SECOND
#: With more turns than this, a worker keeps no copy of their records.
_REMEMBERED = 8000


class Dispatcher:
    """`process` runs a message through the middleware and its actor. `lead` is how early a pass may be claimed."""

    def __init__(
        self,
        context: Context,
        gate: Gate,
        writer: Writer,
        courier: Courier,
        process: Callable[[MessageProxy, Parked | None], None],
        lead: int = LEAD,
    ) -> None:
        self._context, self._gate, self._writer, self._courier = context, gate, writer, courier
        self._clock = context.clock
        self._process = process
        self._lead = lead
        self._timers: list[tuple[int, int, Turn]] = []
        self._ready: list[tuple[int, int, int, Turn]] = []
        self._early: list[tuple[int, int, ActivePass]] = []
        self._claimed: deque[ActivePass] = deque()
        self._lines = Lines()
        self._held: set[tuple[str, int, str]] = set()
        self._costs: dict[str, float] = {}
        self._claiming = False
        self._claim_after = self._tick_at = self._swept_at = 0
        #: Guards all of the above. Idle worker threads wait on it, and count themselves in `idle`.
        self.changed = threading.Condition(threading.Lock())
        self.idle = 0
        self.loop = Loop("timer", self.tick, context.outage)

    def holding(self) -> int:
        return len(self._held)

    def in_line(self) -> int:
        return len(self._lines)

    def priority(self) -> int | None:
        """The priority of the actor that a free thread would run, or None if there is nothing for it."""
        try:
            if self._claimed:
                return self._claimed[0].turn.policy.actor.priority
            if self._ready and not self._claiming and self._clock.now() >= self._claim_after:
                return self._ready[0][0]
        except IndexError:  # Another thread has just taken it.
            pass
        return None

    def strained(self) -> bool:
        with self.changed:
            return bool(self._ready) and self._clock.now() - self._ready[0][3].ready_at > _STRAIN

    def next_at(self) -> int | None:
        """When `tick` next has something to do. Call it with the lock, unless there is only one thread."""
        return min((heap[0][0] for heap in (self._timers, self._early) if heap), default=None)

    def receive(self, message: MessageProxy) -> None:
        """Take a successor from the broker. One that this worker can't run goes back, for one that can."""
        if (wakeup := turns.read_wakeup(message)) is None:
            return
        turn = turns.of_wakeup(self._context, wakeup, message.actor_name)
        if turn is None or not self._context.consumes(turn.policy.actor.queue_name):
            self._writer.hand_back(wakeup)
        else:
            turn.message = message
            self.offer(turn)

    def offer(self, turn: Turn) -> None:
        with self.changed:
            if turn.wakeup is not None:
                if self._context.stopping:
                    return self._writer.hand_back(turn.wakeup)
                if (identity := _identity(turn)) in self._held:
                    return None
                self._held.add(identity)
                if len(self._held) > _REMEMBERED:
                    turn.seen = None
            self._arm(turn, turn.due - self._lead if _may_lead(turn) else turn.due, self._clock.now())

    def tick(self) -> float:
        with self.changed:
            now = self._clock.now()
            # Those that may be claimed early are gathered, so that a steady stream of them makes batches.
            timers = self._timers
            if timers and timers[0][0] <= now:
                later = []
                while timers and timers[0][0] <= now + self._lead // 2:
                    entry = heappop(timers)
                    if entry[0] <= now or entry[0] < entry[2].due:
                        self._make_ready(entry[2], now)
                    else:
                        later.append(entry)
                for entry in later:
                    heappush(timers, entry)
            self._release_early(now)
            if now - self._swept_at >= _TICK:
                self._sweep(now)
            if self.idle and self.priority() is not None:
                self.changed.notify()
            self._tick_at = min(self.next_at() or now + _TICK, now + (_BUSY_TICK if self._claimed else _TICK))
            if len(self._early) > _STREAM:
                self._tick_at = max(self._tick_at, now + _BUSY_TICK)
            return (self._tick_at - now) / SECOND

    def wait(self, timeout: float) -> None:
        """Rest an idle thread, which holds `changed`. It wakes for an early claim itself, sooner than if told."""
        if 0 < len(self._early) <= _STREAM:
            timeout = min(timeout, (self._early[0][0] - self._clock.now()) / SECOND)
        if not self.changed.wait(timeout):
            self._release_early(self._clock.now())

    def work(self) -> None:
        """Run passes on the calling thread, for a short while."""
        began = self._clock.monotonic()
        until = began + _SLICE
        while began <= until and not self._context.stopping:
            try:
                active = self._claimed.popleft()
            except IndexError:
                if not self._claim():
                    return
                began = self._clock.monotonic()
                continue
            actor = active.hold.step
            if self.idle and (self._claimed or self._ready):
                self._call_for_help(actor)
            self._run(active)
            ended = self._clock.monotonic()
            cost = min(ended - began, 10 * _BRIEF)
            self._costs[actor] = 0.9 * self._costs.get(actor, cost) + 0.1 * cost
            began = ended

    def drain(self) -> None:
        """Pass on every successor and unstarted claim. Parked messages go back with their consumers."""
        with self.changed:
            for turn in self._remove(lambda turn: turn.wakeup is not None):
                assert turn.wakeup is not None
                self._writer.hand_back(turn.wakeup)
            self._claimed.extend(active for _, _, active in self._early)
            self._early.clear()
            self._give_back(self._clock.now() + 10 * _STRAIN)

    def unpark(self, unwanted: Callable[[Parked], bool]) -> list[Turn]:
        with self.changed:
            return self._remove(lambda turn: turn.parked is not None and unwanted(turn.parked))

    def _release_early(self, now: int) -> None:
        while self._early and self._early[0][0] <= now:
            self._claimed.append(heappop(self._early)[2])

    def _call_for_help(self, actor: str) -> None:
        """Wake another thread. Behind a pass that should be over sooner than that, only if it turns out not to be."""
        if self._costs.get(actor, _BRIEF) > _INSTANT:
            with self.changed:
                self.changed.notify()
        elif self._tick_at > (soon := self._clock.now() + _BUSY_TICK):
            with self.changed:
                self._tick_by(soon)

    def _run(self, active: ActivePass) -> None:
        turn = active.turn
        parked, turn.parked = turn.parked, None
        try:
            message = parked.message if parked else MessageProxy(turns.to_message(self._context, turn))
            self._gate.enter(active, message)
            self._process(message, parked)
        except Exception as error:
            active.outcome, active.error = active.outcome or Outcome.FAILED, error
            raise
        finally:
            self._gate.leave(active)

    def _claim(self) -> bool:
        with self.changed:
            if self._claimed or self.priority() is None:
                return bool(self._claimed)
            batch = self._pick(self._clock.now())
            self._claiming = True
        try:
            claims = [
                Claim(self._context, turn, 2 * self._lead if _may_lead(turn) else 0, _PLACE_KEPT) for turn in batch
            ]
            won = self._gate.claim(claims)
            with self.changed:
                now = self._clock.now()
                for claim, active in zip(claims, won, strict=True):
                    self._follow(claim, active, now)
        finally:
            self._claiming = False
        if self._context.stopping:
            self.drain()
        return True

    def _pick(self, now: int) -> list[Turn]:
        """A turn for each free thread, and beyond that only those that will free their thread at once."""
        batch: list[Turn] = []
        threads, work = self.idle + 1 - len(self._early), float(_BRIEF_WORK)
        while self._ready and len(batch) < _BATCH:
            turn = self._ready[0][3]
            # A claim that dies unstarted counts as a lost pass, which must then be one that is made up.
            cost = self._costs.get(turn.policy.actor.actor_name, _BRIEF) if _may_lead(turn) else _BRIEF
            if cost < _BRIEF and cost <= work and (turn.due <= now or len(self._early) + len(batch) < 2 * _BATCH):
                work -= cost
            elif threads > 0 or (not batch and turn.due <= now):
                threads -= 1
            elif turn.due > now:
                self._arm(heappop(self._ready)[3], turn.due, now)
                continue
            else:
                break
            batch.append(heappop(self._ready)[3])
        return batch

    def _follow(self, claim: Claim, active: ActivePass | None, now: int) -> None:
        turn = claim.turn
        if active is not None:
            self._held.discard(_identity(turn))
            if turn.line:
                active.on_settled = self._settled
            if active.hold.started > now:
                heappush(self._early, (active.hold.started, turn.number, active))
                self._tick_by(active.hold.started)
            else:
                self._claimed.append(active)
        elif claim.verdict is Verdict.DROP:
            self._held.discard(_identity(turn))
            self._advance(turn, now)
        elif claim.verdict is Verdict.EARLY:
            self._advance(turn, now)
            self._arm(turn, turn.due, now)
        elif turn.parked is not None and turn.parked.overstayed(_FIRST_STAYS):
            self._advance(turn, now)
            self._courier.put_back(turn.parked)
        else:
            if not claim.done:
                self._claim_after = now + _POLL[1]
            pause = min(max((now - claim.since) // 10, _POLL[0]), _POLL[1])
            self._arm(turn, max(now + pause, min(claim.not_before, now + _FIRST_STAYS)), now)

    def _settled(self, active: ActivePass) -> None:
        with self.changed:
            turn, now = active.turn, self._clock.now()
            if turn.parked is not None:
                # Claimed and given back. Nothing else would bring this message round again.
                return self._make_ready(turn, now)
            following = self._advance(turn, now)
            if following is not None and following.keys == turn.keys:
                following.seen = active.seen

    def _advance(self, turn: Turn, now: int) -> Turn | None:
        following = self._lines.leave(turn)
        if following is not None:
            self._make_ready(following, now)
        return following

    def _arm(self, turn: Turn, at: int, now: int) -> None:
        """`now` is the caller's own reading. With a later one, `_pick` would be handed the same turn for ever."""
        if at <= now:
            return self._make_ready(turn, now)
        heappush(self._timers, (at, turn.number, turn))
        self._tick_by(at)

    def _tick_by(self, at: int) -> None:
        if at < self._tick_at:
            self._tick_at = at
            self.loop.wake()

    def _make_ready(self, turn: Turn, now: int) -> None:
        if turn.line:
            if not self._lines.join(turn):
                self._held.discard(_identity(turn))
            if self._lines.first(turn.line) is not turn:
                return
        turn.ready_at = now
        if self.idle and not self._ready:
            self.changed.notify()
        heappush(self._ready, (turn.policy.actor.priority, turn.due, turn.number, turn))

    def _sweep(self, now: int) -> None:
        self._swept_at = now
        self._give_back(now - _STRAIN)
        for turn in self._lines.evict(lambda turn: turn.parked is not None and turn.parked.overstayed()):
            assert turn.parked is not None
            self._courier.put_back(turn.parked)

    def _give_back(self, claimed_before: int) -> None:
        try:
            while self._claimed[0].hold.started < claimed_before:
                self._gate.release(self._claimed.popleft())
        except IndexError:
            pass

    def _remove(self, unwanted: Callable[[Turn], bool]) -> list[Turn]:
        removed = self._lines.evict(unwanted)
        firsts = list(filter(unwanted, [entry[2] for entry in self._timers] + [entry[3] for entry in self._ready]))
        self._timers[:] = [entry for entry in self._timers if not unwanted(entry[-1])]
        self._ready[:] = [entry for entry in self._ready if not unwanted(entry[-1])]
        heapify(self._timers)
        heapify(self._ready)
        for turn in firsts:
            self._advance(turn, self._clock.now())
        self._held.difference_update(map(_identity, removed + firsts))
        return firsts + removed


def _identity(turn: Turn) -> tuple[str, int, str]:
    return turn.name, turn.due, turn.policy.actor.actor_name


def _may_lead(turn: Turn) -> bool:
    return not turn.line and turn.policy.make_up

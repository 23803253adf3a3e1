"""Finds the lines in the backend, offers them to the run queue, and reads the message at the front of each."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dramatiq import DecodeError, Message
from dramatiq.broker import MessageProxy
from msgspec.structs import replace

from ...backends.store import BATCH, Apply, Edit, Found
from ...backends.writes import BACKLOGS
from ...rules import lines
from ...rules.leases import Need
from ...rules.line_records import Line, Waiting
from ...rules.records import Record
from ...rules.units import MILLISECOND, SECOND
from ..context import Context
from ..fleet import takeover
from ..loops import Alarm
from ..queue.dispatcher import Dispatcher
from ..queue.passes import QueuedPass
from . import sent

#: Messages that are read when the first can't be taken, and that are moved at once.
_PAGE = 64


class Watcher:
    """Reads the index of lines about once a second. `found` is called with each reading."""

    def __init__(self, context: Context, dispatcher: Dispatcher, alarm: Alarm, found: Callable[[Found], None]) -> None:
        self._context, self._dispatcher, self._alarm, self._found = context, dispatcher, alarm, found
        #: The keys of the lines, and their bytes, as last read and with what this process has done since.
        self.known: set[str] = set()
        self.weight = 0
        self.crowded = False
        #: Called with the queues that have messages in lines, so that `join` can wait for them.
        self.unfinished: Callable[[set[str]], None] = lambda queues: None
        self._queues: set[str] = set()

    def step(self) -> int:
        context, plan = self._context, self._context.plan
        if not plan.gated and not context.enabled:
            return SECOND
        # Unlike the plan's, the broker's actors include old names, whose lines may still have messages.
        actors = context.broker.actors
        # In a fresh order each time, so that one actor's many lines can't fill every page.
        partitions = [lines.partition(actor) for actor in random.sample(list(actors), len(actors))]
        found = context.store.read((), [BACKLOGS, *partitions], lines.MOST_LINES, -lines.BEYOND)
        stored = {key: line for key, snapshot in found.items() if (line := snapshot.record.line)}
        self.known, self.crowded = set(stored), found.more
        self.weight = sum(line.weight for line in stored.values())
        self.offer(key for key, line in stored.items() if line.attend_at <= context.clock.now())
        self._queues = set(filter(context.consumes, {actors[line.actor].queue_name for line in stored.values()}))
        self.unfinished(self._queues)
        self._found(found)
        # Without a shared lease, a line is rare, and the worker that stores it also runs it.
        return max(SECOND, len(stored) * MILLISECOND) if stored or sent.limited(plan) else 10 * SECOND

    def add(self, key: str, actor: str) -> None:
        """Note a line in which this process has stored a message. `join` must know of it before the ack."""
        if key not in self.known and actor in self._context.plan.actors:
            self.known.add(key)
            self._queues.add(self._context.plan.actors[actor].queue_name)
            self.unfinished(self._queues)
            self._alarm.set(SECOND)

    def close(self) -> None:
        unfinished, self.unfinished = self.unfinished, lambda queues: None
        unfinished(set())

    def emptied(self, key: str) -> None:
        self.known.discard(key)
        self._alarm.set(max(100, len(self.known)) * MILLISECOND)

    def offer(self, keys: Iterable[str]) -> None:
        """Have the run queue try for each of these lines that this worker can run."""
        context = self._context
        for key in keys if context.handoff else ():
            policy = sent.policy_of(context.plan, lines.lease_and_actor(key)[1])
            if policy is not None and context.consumes(policy.actor.queue_name):
                self._dispatcher.offer(QueuedPass(policy=policy, name=key, needs=(), due=context.clock.now()))

    def freed(self, actor: str, needs: Iterable[Need], records: Iterable[Record]) -> None:
        """Offer the lines that are next for these leases, which have a free slot, without waiting for a poll."""
        keys = {lines.line_key(need.key, actor) for need in needs} & self.known if self.known else set()
        for record in records:
            if ranked := [(waiter.rank, waiter.name) for waiter in record.waiters if waiter.rank]:
                keys.add(min(ranked)[1])
        self.offer(keys)


class Head(NamedTuple):
    """The message at the front of a line."""

    key: str
    waiting: Waiting
    line: Line
    message: MessageProxy
    needs: tuple[Need, ...]


def peek(context: Context, key: str) -> Head | None:
    """The first readable message of a line. One whose holder has gone comes before any other."""
    lease = context.store.names.lease(lines.lease_and_actor(key)[0])
    for partitions, limit in (([lines.taken(key), key], 1), ([lines.taken(key), key], _PAGE), ([key], BATCH)):
        # The lease is read too, so that the claim is a single call.
        found = context.store.read([key, lease], partitions, limit, -lines.BEYOND)
        if (head := next(iter(_heads(context, key, found)), None)) or not found.more:
            break
    line = found[key].record.line if key in found else None
    if head is not None or line is None or line.first >= lines.BEYOND:
        return head
    passed_over = any(each.unreadable or (each.record.waiting and not each.record.hold) for each in found.values())
    if passed_over or not context.store.backend.indexed([lines.taken(key)], 0, 2 * lines.BEYOND, 1):
        # Its messages are unreadable or missing. They must not keep later ones, in other lines, from this line's lease.
        unranked = replace(line, first=lines.BEYOND)
        context.store.update([Apply(key, lambda old, now: replace(old, line=unranked) if old.line == line else old)])
    return None


def _heads(context: Context, key: str, found: Found) -> Iterable[Head]:
    line = found[key].record.line if key in found else None
    for each, snapshot in found.items():
        waiting = snapshot.record.waiting
        if snapshot.unreadable:
            context.report_unreadable(each, snapshot.unreadable)
        elif line and waiting and takeover.free_if_forfeit(context, snapshot.record, context.clock.now()).hold is None:
            try:
                if not sent.may_store(context, waiting.data):
                    raise DecodeError("It is a pickle from a server other than the broker's.", b"", ValueError())
                message = MessageProxy(Message.decode(waiting.data))
            except DecodeError:
                context.report_unreadable(each, "this worker's encoder can't read its message")
                continue
            yield Head(each, waiting, line, message, sent.needs_or_fail(context.plan, message))


def move(context: Context, head: Head, need: Need) -> str | None:
    """Move the messages near the front that need this lease to its line. Gives that line's key if it could."""
    source = head.waiting.line
    found = context.store.read([source], [source], _PAGE, -lines.BEYOND)
    keys = dict.fromkeys([head.key, *(each.key for each in _heads(context, source, found) if need in each.needs)])
    context.store.update(
        [edit := _Move(context, source, Line(need.key, need.label, head.line.actor, head.line.priority), list(keys))]
    )
    return None if edit.unreadable else edit.keys[1]


class _Move(Edit):
    def __init__(self, context: Context, source: str, target: Line, keys: Sequence[str]) -> None:
        super().__init__([source, lines.line_key(target.lease, target.actor), *keys])
        self._context, self._target = context, target

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        moved = []
        for position, record in enumerate(records):
            freed = takeover.free_if_forfeit(self._context, record, now)
            if (waiting := freed.waiting) and waiting.line == self.keys[0] and freed.hold is None:
                moved.append(waiting)
                records[position] = replace(freed, waiting=replace(waiting, line=self.keys[1]))
        if moved:
            records[:2] = lines.remove(records[0], moved, now), lines.add(records[1], self._target, moved, now)
        return records

"""Takes messages that must wait off their consumers: into lines if the backend may hold them, or back to the broker.

A message is acknowledged only once one of the two has it.
"""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b

from dramatiq import Message
from dramatiq.broker import MessageProxy
from msgspec import Struct
from msgspec.structs import replace

from ... import telemetry
from ...backends.store import MISSING, Edit
from ...rules import lines
from ...rules.leases import MOST_SLOTS, Need
from ...rules.line_records import WAITING_PREFIX, Line, Waiting
from ...rules.records import BLANK, Record
from ...rules.units import MINUTE, SECOND
from ..context import Context
from ..loops import IDLE, Alarm, logger
from ..queue.passes import QueuedPass
from . import sent
from .receipts import Receipts
from .serving import Watcher

#: The options that say what follows a message's run. Only messages that agree in them can stand for each other.
_SEQUELS = ("pipe_target", "on_success", "on_failure", "on_retry_exhausted", "retries")


class _Joiner(Struct, eq=False):
    """A message on its way into a line."""

    #: None for a message that is being put back after a rollback.
    local: QueuedPass | None
    #: Its lease, as declared.
    label: str
    waiting: Waiting
    #: The keys that it may be stored under. All but the last are shared by the messages that it coalesces with.
    keys: tuple[str, ...]
    #: The one that it is stored under. Empty if it was merged into an equal message.
    key: str = ""


class Storer:
    """`send_again` gives a message back to the broker, for a later try. `storing` and `leaving` wake its two steps."""

    def __init__(
        self,
        context: Context,
        watcher: Watcher,
        send_again: Callable[[MessageProxy], None],
        storing: Alarm,
        leaving: Alarm,
    ) -> None:
        self._context, self._watcher, self._send_again = context, watcher, send_again
        self._storing, self._leaving = storing, leaving
        self._receipts = Receipts(context)
        self._arrived: deque[tuple[QueuedPass, Need]] = deque()
        self._joiners: list[_Joiner] = []
        self._logged: set[str] = set()
        #: The line and the data of the latest message that a line refused.
        self._refused = "", b""
        #: What the broker has yet to be told of these messages, in order.
        self._calls: deque[Callable[[], None]] = deque()

    @property
    def idle(self) -> bool:
        return not (self._arrived or self._joiners or self._calls)

    def obstacle(self, local: QueuedPass) -> Need | None:
        """A lease that the message is known to have to wait for: it has a line, or the backend is down."""
        if self._context.outage.lasting():
            return local.needs[0]
        if known := self._watcher.known:
            return next((need for need in local.needs if lines.line_key(need.key, local.actor) in known), None)
        return None

    def take(self, local: QueuedPass, need: Need) -> None:
        """`need` is the lease that is in its way."""
        if self._context.outage.lasting():
            return self._leave(local, stored=False)
        self._arrived.append((local, need))
        return self._storing.set()

    def store(self) -> int:
        """Put the messages that have been taken in their lines. Gives how long until it should be called again."""
        context = self._context
        while self._arrived and context.outage.lasting():
            self._leave(self._arrived.popleft()[0], stored=False)
        if self._arrived and not context.store.continuity.compared:
            # The first read tells whether the server may hold messages.
            context.store.read(())
        arrived = list(self._arrived)
        skipped = skipped_as_busy(context, arrived)
        for local, need in arrived:
            self._skip(local) if local in skipped else self._prepare(local, need)
            self._arrived.popleft()
        for key, label, waiting, *_ in self._receipts.undone():
            self._joiners.append(_Joiner(None, label, waiting, (key,)))
        by_line = defaultdict(list)
        for joiner in self._joiners:
            by_line[joiner.waiting.line].append(joiner)
        edits = [_Join(context, joiners) for joiners in by_line.values()]
        try:
            context.store.update(edits)
        finally:
            # After a lost reply the same keys are tried again, so that a message that did land isn't stored twice.
            self._joiners = [joiner for edit in edits for joiner in edit.joiners if not self._ended(edit, joiner)]
            self._watcher.offer(edit.keys[0] for edit in edits if edit.done and edit.unattended)
        # Lines that were full may have drained since, with no later message to find that out.
        context.refusal = context.refusal and self._refusal(*self._refused)
        return self._receipts.step() if edits or self._receipts.kept or context.refusal else IDLE

    def leave(self) -> int:
        """Tell the broker what has become of each message. A call that fails is made again before any other."""
        while self._calls:
            try:
                self._calls[0]()
            except Exception as error:
                self._context.broker_outage.failed(error)
                return SECOND
            self._calls.popleft()
        return IDLE

    def _prepare(self, local: QueuedPass, need: Need) -> None:
        assert local.delivery is not None
        message, line = local.delivery.message, lines.line_key(need.key, local.actor)
        data = message.encode()
        if sent.routed(local.policy, message):
            # That says nothing of the next message, so it is not a reason for `check` to give.
            refusal = "they were sent to a queue other than their actor's"
        elif refusal := self._refusal(line, data):
            self._context.refusal, self._refused = refusal, (line, data)
        if refusal:
            if refusal not in self._logged:
                self._logged.add(refusal)
                logger.warning(lines.REFUSED, refusal)
            return self._leave(local, stored=False)
        waiting = Waiting(os.urandom(12).hex(), line, sent.place(message), message.message_id, local.due, data)
        shared = _coalescing_keys(local, message) if local.policy.when_busy == "coalesce" else ()
        self._watcher.weight += len(data)
        return self._joiners.append(_Joiner(local, need.label, waiting, (*shared, WAITING_PREFIX + waiting.id)))

    def _refusal(self, line: str, data: bytes) -> str:
        context, watcher, server = self._context, self._watcher, self._context.store.continuity.server
        if not (server.keeps_messages or context.store.backend.shares_server(context.broker)):
            return (
                "the backend is less safe than the broker. Give Redis `appendonly yes` and `maxmemory-policy"
                " noeviction`, or vouch for it with RedisBackend(..., durable=True)"
            )
        if not sent.may_store(context, data):
            return "they are pickled, and the backend is not the broker's server"
        if watcher.weight + len(data) > (cap := lines.cap(server.capacity)):
            return f"the lines have reached their cap of {cap / 2**20:.3g} MiB"
        if line not in watcher.known and (watcher.crowded or len(watcher.known) >= lines.MOST_LINES):
            return "there are too many lines"
        return ""

    def _ended(self, edit: _Join, joiner: _Joiner) -> bool:
        """Act on what came of storing a message. False if it must be tried again."""
        local, stored = joiner.local, edit.done and edit.unreadable is None
        if stored and joiner.key:
            self._receipts.note(joiner.key, joiner.label, joiner.waiting)
            self._watcher.add(edit.keys[0], edit.empty.actor)
        if edit.unreadable is not None:
            self._context.report_unreadable(*edit.unreadable)
            joiner.keys = tuple(key for key in joiner.keys if key != edit.unreadable[0])
            if joiner.keys and edit.unreadable[0] != edit.keys[0]:
                # The line is sound, and only one message's record is not. The others are stored around it.
                return False
        # One whose write was sent may be in its line, and would run twice if it also went back to the broker.
        in_doubt = bool(joiner.key) and self._context.clock.now() < joiner.waiting.since + MINUTE
        if local is None or not (edit.done or (self._context.outage.lasting() and not in_doubt)):
            return edit.done
        if stored and not joiner.key:
            telemetry.message_skipped(local.actor, joiner.label, "coalesce")
            self._skip(local)
        else:
            self._leave(local, stored=stored)
        return True

    def _leave(self, local: QueuedPass, *, stored: bool) -> None:
        """Acknowledge a message, after sending it again if it is not `stored` and its consumer still has it."""
        assert local.delivery is not None
        source, message = local.delivery
        if not stored:
            self._calls.append(lambda: self._send_again(message) if source.has(message) else None)
        self._calls.append(partial(source.acknowledge, message))
        self._leaving.set()

    def _skip(self, local: QueuedPass) -> None:
        assert local.delivery is not None
        self._calls.append(partial(local.delivery.source.skip, local.delivery.message))
        self._leaving.set()


def skipped_as_busy(context: Context, refused: Sequence[tuple[QueuedPass, Need]]) -> set[QueuedPass]:
    """The messages that `when_busy="skip"` drops, because other runs are at work in every slot of their lease."""
    store, asking = context.store, {local: need for local, need in refused if local.policy.when_busy == "skip"}
    # A claim looks at only one page of a wide limit's slots, and there may be room in another.
    slots = {
        need: {
            key for first in range(0, need.limit, MOST_SLOTS) for key in context.stored(need).slots(first // MOST_SLOTS)
        }
        for need in set(asking.values())
    }
    found = dict(store.fetch(key for keys in slots.values() for key in keys))
    holders = {hold.worker: hold for snapshot in found.values() if (hold := snapshot.record.hold)}
    dead, now, skipped = {worker for worker, hold in holders.items() if store.absent(hold)}, context.clock.now(), set()
    for local, need in asking.items():
        assert local.delivery is not None
        holds, message_id = (
            (found.get(key, MISSING).record.hold for key in slots[need]),
            local.delivery.message.message_id,
        )
        if all(hold and hold.worker not in dead and lines.excuses_a_skip(hold, message_id, now) for hold in holds):
            telemetry.message_skipped(local.actor, need.label, "skip")
            skipped.add(local)
    return skipped


def _coalescing_keys(local: QueuedPass, message: MessageProxy) -> tuple[str, ...]:
    """The keys that equal calls share: one for each that can be running, up to 8, and one for a call that waits.

    A message that can expire gets no such keys, since the equal one that it was dropped for might expire first. Nor
    does a member of a group, whose callback waits for each of them to run.
    """
    options = local.policy.actor.options | message.options
    if local.policy.max_lateness is not None or options.get("max_age") or "group_completion_uuid" in options:
        return ()
    sequels = {name: message.options[name] for name in _SEQUELS if name in message.options}
    call = Message[object]("", local.actor, message.args, dict(sorted(message.kwargs.items())), sequels, "", 0)
    digest = blake2b(call.encode(), digest_size=16).hexdigest()
    return tuple(f"{WAITING_PREFIX}{digest}:{n}" for n in range(min(8, *(need.limit for need in local.needs)) + 1))


class _Join(Edit):
    """Adds messages to one line, but for those that coalesce with a message that is there and has not been taken."""

    #: Whether no worker is running the line or asking for its lease, so that this one should.
    unattended = False
    cache = False

    def __init__(self, context: Context, joiners: list[_Joiner]) -> None:
        self.joiners, line = joiners, joiners[0].waiting.line
        lease, actor = lines.lease_and_actor(line)
        policy = sent.policy_of(context.plan, actor)
        self.empty = Line(lease, joiners[0].label, actor, policy.priority if policy else 0)
        super().__init__([line, *dict.fromkeys(key for joiner in joiners for key in joiner.keys)])

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        by_key, added = dict(zip(self.keys, records, strict=True)), []
        for joiner in self.joiners:
            there = {key: waiting for key in joiner.keys if (waiting := by_key[key].waiting)}
            joiner.key = next((key for key in there if there[key].id == joiner.waiting.id), "")
            if joiner.key:
                continue
            if twin := next((key for key in there if by_key[key].hold is None), ""):
                # Written again, so that this fails if a worker has taken the twin meanwhile.
                by_key[twin] = replace(by_key[twin])
            elif key := next((key for key in joiner.keys if key not in there), ""):
                joiner.key, by_key[key] = key, replace(BLANK, waiting=joiner.waiting)
                added.append(joiner.waiting)
        by_key[self.keys[0]] = record = lines.add(records[0], self.empty, added, now)
        self.unattended = record.line is not None and record.line.attend_at <= now
        return list(by_key.values())

"""Passes as Dramatiq's messages, and back.

A successor is only a wake-up call, so one may be dropped at the price of a late pass. Any other message is the work,
and is never dropped.
"""

import itertools
import json
import re
import time
import uuid
from contextlib import suppress
from typing import Any
from zlib import crc32

import msgspec
from dramatiq import Message
from dramatiq.broker import MessageProxy
from dramatiq.common import q_name

from ...declaring import payloads
from ...rules.records import FORMAT_VERSION
from ...rules.units import MILLISECOND
from ..chains import successors
from ..context import Context
from ..queue.passes import Delivery, QueuedPass, Source, Wakeup
from ..running.passes import ClaimedPass, RunningPass
from ..waiting import sent

#: The message option that marks a successor.
OPTION = "dramatiq_recurring"
#: Marks a message that is resting with the broker while it waits for a lease.
WAITING = "dramatiq_recurring_waiting"
#: Marks a message that failed in a line, and was sent only to be dead-lettered.
REJECTED = "dramatiq_recurring_rejected"
#: An attribute of a message that its `when_busy` has dropped.
BUSY = "_dramatiq_recurring_busy"
#: An attribute of a message: a call that sends its retry or its next try, and must succeed before it is acknowledged.
UNSENT = "_dramatiq_recurring_unsent"
#: The actor option that declares a chain.
SCHEDULE_OPTION = "recurring"

_HOLDING_SUFFIX = re.compile(r"\.W[0-9a-f]{8}$")
_ids = itertools.count()


def read_wakeup(message: MessageProxy) -> Wakeup | None:
    """None if it is damaged or from a later release. Dropping it is safe, since a reviver sends another."""
    try:
        wakeup = msgspec.convert(message.options[OPTION], Wakeup)
    except msgspec.ValidationError:
        return None
    return wakeup if wakeup.v <= FORMAT_VERSION else None


def of_successor(context: Context, wakeup: Wakeup, message: MessageProxy) -> QueuedPass | None:
    """None if this worker can't run it."""
    local = successors.of_wakeup(context, wakeup, message.actor_name, "")
    if local is not None:
        local.message = message
        if local.policy.limits.keyed:
            # If they are wrong or stale, the claim finds that out and sends another.
            with suppress(ValueError):
                local.needs = local.policy.limits.needs(message.args, message.kwargs)
    return local


def of_sent(context: Context, message: MessageProxy, source: Source) -> QueuedPass:
    """Raises `ValueError` if its arguments can't name its lease."""
    needs = sent.needs(context.plan, message)
    return QueuedPass(
        policy=context.plan.gated[message.actor_name][0],
        # Messages share one place among a lease's waiters, or a free lease would wait for one that the broker has.
        name="messages:" + needs[0].key,
        needs=needs,
        due=context.clock.now(),
        delivery=Delivery(source, message),
    )


def unpack(item: Any) -> tuple[int, Any]:
    """The priority and the message of an item in a worker's queues, which before Dramatiq 2.2 is just that pair."""
    return item if isinstance(item, tuple) else (item.priority, item.message)


class Successors:
    """Makes the messages of one process."""

    def __init__(self, context: Context) -> None:
        self._prefix, self._watched = str(uuid.uuid4())[:-12], context.watched

    def message(self, local: QueuedPass, delay: int = 0, stored: str | None = None) -> Message[Any]:
        """Stamped with the time that it falls due, because `AgeLimit` would count its delay as age.

        `stored` are the chain's arguments as its claim found them.
        """
        actor, delivered = local.policy.actor, local.message
        stored = local.arguments if stored is None else stored
        args, kwargs = arguments(local, stored)
        if delivered is None:
            options = json.loads(local.policy.send_options) if local.policy.send_options else {}
            options[OPTION] = msgspec.to_builtins(local.wakeup)
            if self._watched:
                options[OPTION]["arguments"] = crc32(stored.encode())
            if local.retried:
                options |= local.retried
            # `uuid4` gives up the GIL, which on a busy worker costs more than the rest of a pass.
            message_id = f"{self._prefix}{next(_ids):012x}"
        else:
            options = {name: value for name, value in delivered.options.items() if name != "eta"}
            message_id = delivered.message_id
        timestamp = time.time_ns() // 1_000_000 + delay // MILLISECOND
        return Message(local.policy.queue_name, actor.actor_name, args, kwargs, options, message_id, timestamp)


def stored_arguments(local: ClaimedPass) -> str:
    return local.chain.spec.arguments if local.chain else ""


def arguments(local: QueuedPass, stored: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A pass's arguments: as delivered, since the app may have added to them, unless the `stored` ones have changed."""
    delivered = local.message
    if delivered is not None and delivered.options[OPTION].get("arguments") == crc32(stored.encode()):
        return delivered.args, delivered.kwargs
    return payloads.load_arguments(stored, local.policy.actor)


def apply_policy(running: RunningPass, message: MessageProxy) -> None:
    """Set a chain's options on its message. Those that the sender or `message_options` gave come first."""
    local, running.message = running.claim, message
    policy, options = local.policy, message.options
    if local.run is None:
        options.update(policy.sent_options | options)
    else:
        options.update(policy.message_options)
        if local.run.tries or "retries" in options:
            options["retries"] = local.run.failures
        if policy.send_options:
            given = json.loads(policy.send_options)
            options.update({name: given[name] for name in given.keys() & policy.message_options})


def home_queue(queue: str) -> str:
    """The queue that this one delays messages for, or held them for in an earlier release, or else itself."""
    return _HOLDING_SUFFIX.sub("", q_name(queue))


def as_sent(message: MessageProxy | Message[Any]) -> Message[Any]:
    """A copy of a message that may have been moved or delayed, as it was on its own queue."""
    plain: Message[Any] = message.copy(queue_name=home_queue(message.queue_name))
    for name in ("eta", WAITING, REJECTED):
        plain.options.pop(name, None)
    return plain

"""What a message that someone sent needs, and where it stands among others."""

import os
import time
from collections.abc import Iterable
from typing import Any

from dramatiq import Message
from dramatiq.broker import MessageProxy

from ...declaring.catalog import Plan
from ...declaring.policies import Policy
from ...rules import lines
from ...rules.leases import Need
from ...rules.records import lease_key
from ...rules.units import MILLISECOND, SECOND
from ..context import Context
from ..loops import logger

#: The message option with the microsecond at which it was sent. A loop sends several in one of Dramatiq's milliseconds.
SENT = "dramatiq_recurring_sent"
#: A message that waits with the broker rests between tries for about a tenth of its age, within these bounds.
REST = (200 * MILLISECOND, 5 * SECOND)


def stamp(message: Message[Any]) -> None:
    message.options[SENT] = time.time_ns() // 1000


def sent_at(message: MessageProxy) -> int:
    stamped = message.options.get(SENT)
    return stamped if isinstance(stamped, int) else int(message.message_timestamp * 1000)


def too_late(policy: Policy, message: MessageProxy) -> bool:
    """Whether it is past its `max_lateness`, which a retry never is. A delayed one is stamped anew as it falls due."""
    allowed = None if message.options.get("retries") else policy.max_lateness
    return allowed is not None and time.time_ns() // 1000 - sent_at(message) > allowed


def place(message: MessageProxy) -> int:
    priority = message.options.get("broker_priority")
    return lines.place(sent_at(message), priority if isinstance(priority, int) else 0)


def rivals(
    context: Context, needs: Iterable[Need], actor: str, priority: int, place: int
) -> dict[str, tuple[int, int]]:
    """The lines that a message may have to follow: the position of each one's lease, and the place that it must beat.

    Another actor's line is among the lease's waiters only while a worker asks for it, which none does in a restart. So
    where one message runs at a time, those that this worker could run are looked at too.
    """
    found = {}
    for position, need in enumerate(needs):
        sharers = context.plan.sharers.get(need.label, {}) if need.limit == 1 and context.handoff else {}
        for name, other in sharers.items():
            if other.priority <= priority and context.consumes(other.actor.queue_name):
                found[lines.line_key(need.key, name)] = position, place if other.priority == priority else lines.BEYOND
        found[lines.line_key(need.key, actor)] = position, place
    return found


def routed(policy: Policy, message: MessageProxy) -> bool:
    """Whether it was sent to another queue than its actor's. It can't join a line, which that queue's workers run."""
    return message.queue_name != policy.actor.queue_name


def limited(plan: Plan) -> bool:
    """Whether any actor declares a `singleton` or a `concurrency`."""
    return any(policy.limits.names for policy, _ in plan.gated.values())


def policy_of(plan: Plan, actor: str) -> Policy | None:
    """The policy for a line's messages, even if a deploy has since renamed their actor or taken away its lease."""
    if actor in plan.gated:
        return plan.gated[actor][0]
    name = next((new for new, old in plan.renamed_actors.items() if old == actor), actor)
    return plan.policy(name, name, "")


def needs(plan: Plan, message: MessageProxy) -> tuple[Need, ...]:
    """A message's leases, or one of its own if it needs none. Raises `ValueError` if its arguments can't name one."""
    policy, chains = plan.gated.get(message.actor_name, (None, ()))
    return chains + (policy.limits.needs(message.args, message.kwargs) if policy else ()) or _own_lease()


def needs_or_fail(plan: Plan, message: MessageProxy) -> tuple[Need, ...]:
    try:
        return needs(plan, message)
    except ValueError as error:
        logger.error("The message %s is dead-lettered. %s", message.message_id, error)
        message.fail()
        message.stuff_exception(error)
        return _own_lease()


def _own_lease() -> tuple[Need, ...]:
    return (Need(lease_key(f"key:message:{os.urandom(8).hex()}"), 1, "message"),)


def may_store(context: Context, data: bytes) -> bool:
    """False for a pickle outside the broker's server: whoever can write one there could run code in the workers."""
    return not data.startswith(b"\x80") or context.store.backend.shares_server(context.broker)

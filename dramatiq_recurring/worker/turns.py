"""A request to run, and its form as a message.

A successor is only a wake-up call: it names a chain, and the backend decides whether anything is due. So any copy is
harmless, and one may be dropped at the price of a late pass. Any other message is the work, and is never dropped.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
from dramatiq import Message
from dramatiq.broker import MessageProxy
from msgspec.structs import replace

from ..backends.store import Snapshot
from ..declaring import payloads
from ..declaring.catalog import Plan
from ..declaring.policies import Policy
from ..rules import chains
from ..rules.frozen import Frozen
from ..rules.records import FORMAT_VERSION, Chain, Record, chain_key
from ..rules.units import MILLISECOND
from .context import Context

#: The one message option that is ours.
OPTION = "dramatiq_recurring"
#: The actor option that declares a chain.
SCHEDULE_OPTION = "recurring"

_numbers = itertools.count(1)


class Wakeup(Frozen, frozen=True):
    v: int
    chain: str
    due: int
    #: The stored options of a run-time chain. None for a declared one.
    options: str | None = None


class Parked(Protocol):
    """A broker's message that waits in this process, unacknowledged."""

    message: MessageProxy

    def overstayed(self, at_least: int = 0) -> bool:
        """Whether it has been here longer than it should, and longer than `at_least`."""

    def settle(self) -> None:
        """Acknowledge or reject it, now that it has run."""

    def put_back(self) -> None:
        """Move it to the broker's delay queue, where it holds up no other message."""


class Turn:
    __slots__ = (
        "arguments",
        "due",
        "keys",
        "line",
        "message",
        "name",
        "number",
        "parked",
        "policy",
        "ready_at",
        "seen",
        "wakeup",
    )

    def __init__(
        self, policy: Policy, name: str, chain_keys: tuple[str, ...], due: int, wakeup: Wakeup | None = None
    ) -> None:
        self.policy = policy
        #: Its name among a lease's waiters.
        self.name = name
        self.keys = chain_keys + policy.lease_keys
        self.due = self.ready_at = due
        self.wakeup = wakeup
        #: Breaks ties, first come first served.
        self.number = next(_numbers)
        self.arguments = ""
        #: The successor as the broker delivered it, if it did. Other middleware may have added to it.
        self.message: MessageProxy | None = None
        self.parked: Parked | None = None
        self.seen: Sequence[Snapshot] | None = None
        #: Turns that need the same shared leases wait in one line. Empty if it needs none.
        self.line = policy.lease_keys if wakeup else self.keys


def of_message(plan: Plan, message: MessageProxy, now: int) -> Turn:
    policy, chain_keys = plan.gated[message.actor_name]
    return Turn(policy, f"message:{message.message_id}", chain_keys, now)


def read_wakeup(message: MessageProxy) -> Wakeup | None:
    """None if it is damaged or from a later release. Dropping it is safe, since a reviver sends another."""
    try:
        wakeup = msgspec.convert(message.options[OPTION], Wakeup)
    except msgspec.ValidationError:
        return None
    return wakeup if wakeup.v == FORMAT_VERSION else None


def of_wakeup(context: Context, wakeup: Wakeup, actor: str, key: str | None = None) -> Turn | None:
    """None if this worker is in no position to run or send it."""
    if context.stopping or not context.enabled:
        return None
    policy = context.plan.policy(wakeup.chain, actor, wakeup.options)
    key = key or chain_key(wakeup.chain)
    return Turn(policy, key, (key,), wakeup.due, wakeup) if policy else None


def stored_options(chain: Chain) -> str | None:
    return chain.spec.options if chain.spec.run_time else None


def successor(
    context: Context, key: str, record: Record, chain: Chain, now: int, pace: chains.Pace | None = None
) -> tuple[Record, Turn | None]:
    """The record with this chain in it, marked as having its successor sent, and that successor if there is one."""
    sent, run = chains.dispatch(chain, now, pace or context.pace)
    if run is None:
        return replace(record, chain=sent), None
    turn = of_wakeup(context, Wakeup(FORMAT_VERSION, chain.name, run.due, stored_options(chain)), run.step, key)
    if turn is None:
        return replace(record, chain=chains.unsent(chain, now)), None
    turn.arguments = chain.spec.arguments
    return replace(record, chain=sent), turn


def to_message(context: Context, turn: Turn, delay: int = 0) -> Message[Any]:
    """Stamped with the time that it falls due, because `AgeLimit` would count its delay as age."""
    actor = turn.policy.actor
    args, kwargs = payloads.load_arguments(turn.arguments)
    timestamp = time.time_ns() // 1_000_000 + delay // MILLISECOND
    if turn.message is None:
        options = {OPTION: msgspec.to_builtins(turn.wakeup)}
        return Message(actor.queue_name, actor.actor_name, args, kwargs, options, context.message_id(), timestamp)
    options = {name: value for name, value in turn.message.options.items() if name != "eta"}
    return Message(actor.queue_name, actor.actor_name, args, kwargs, options, turn.message.message_id, timestamp)

"""A pass in this process. lifecycle.py makes every change of its state, and the run queue keeps its place."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

from dramatiq.broker import MessageProxy
from msgspec.structs import replace
from opentelemetry.trace import INVALID_SPAN, Span

from ..declaring.policies import Policy
from ..errors import LeaseLost
from ..fanout.scope import Scope
from ..rules import chains, claims
from ..rules.frozen import Frozen
from ..rules.leases import Need, Term
from ..rules.records import CHAIN_PREFIX, Chain, Hold, Outcome, Record, Run
from .context import Context

_numbers = itertools.count(1)


class State(Enum):
    WAITING = auto()
    #: It holds its leases, and has not begun.
    CLAIMED = auto()
    RUNNING = auto()
    #: It still holds its leases, until its outcome has been written.
    ENDED = auto()
    RECORDED = auto()


class Wakeup(Frozen, frozen=True):
    """What a successor carries. The backend decides whether anything is due, so any copy is harmless."""

    v: int
    chain: str
    due: int
    #: The stored options of a run-time chain. None for a declared one.
    options: str | None = None


class Source(Protocol):
    """The consumer that a message came from."""

    def settle(self, delivery: Delivery) -> None:
        """Acknowledge or reject the message, now that it has run."""


class Delivery(NamedTuple):
    """A message that someone sent, which stays unacknowledged while it waits here."""

    source: Source
    #: As the broker gave it, and as it was first sent.
    received: MessageProxy
    message: MessageProxy
    #: The key of the lease for which it was moved to a holding queue. Empty if it came from its own queue.
    moved_for: str = ""
    #: On the monotonic clock.
    arrived: int = 0


class Interruptible(Protocol):
    sent: type[BaseException] | None

    def interrupt(self, exception: type[BaseException]) -> None: ...


class LocalPass(Scope):
    """A successor or a sent message, from its arrival until its outcome is recorded.

    Defaults live on the class, since most passes change few of them.
    """

    state = State.WAITING
    #: JSON of a chain's arguments.
    arguments = ""
    delivery: Delivery | None = None
    #: Before it runs, the successor as the broker delivered it, if it did. Other middleware may have added to it.
    message: MessageProxy | None = None

    # Its place in the run queue: the time of its timer, how many of its lines it is first in, and the one that it
    # is standing in.
    timer: int | None = None
    fronts = 0
    line: str | None = None
    ready = asking = has_thread = False
    ready_at = 0
    answer = claims.UNKNOWN

    # From its claim on.
    context: Context
    #: The keys that it holds, and their records as last confirmed.
    keys: Sequence[str] = ()
    records: Sequence[Record] = ()
    hold: Hold
    term: Term
    token = 0
    chain: Chain | None = None
    #: None for a message that someone sent.
    run: Run | None = None
    step_state = chains.NO_STATE

    # While it runs.
    thread: threading.Thread | None = None
    body: Interruptible | None = None
    started = 0
    span: Span = INVALID_SPAN
    trace = run_trace = ""
    outcome: Outcome | None = None
    error: BaseException | None = None
    retry_in: int | None = None
    next_in: int | None = None
    warned = False
    #: Ends the pass, from its own thread.
    end: Callable[[LocalPass], None] | None = None

    def __init__(
        self, policy: Policy, name: str, needs: tuple[Need, ...], due: int, wakeup: Wakeup | None = None
    ) -> None:
        """`name` is its chain's key, or else anything unique. `needs` are its leases, but for a successor's own."""
        super().__init__(policy.fan_out_limit)
        self.policy, self.name, self.needs, self.due, self.wakeup = policy, name, needs, due, wakeup
        self.actor: str = policy.actor.actor_name
        self.priority: int = policy.actor.priority
        #: Breaks ties, first come first served.
        self.number = next(_numbers)
        self.identity: object = (name, due, self.actor) if wakeup else self.number
        #: Whether it may be claimed ahead of its time. A shared lease would stand idle meanwhile.
        self.may_lead = not needs and policy.make_up

    @property
    def recurring(self) -> bool:
        """False for the message of an actor that has no chain."""
        return self.keys[0].startswith(CHAIN_PREFIX)

    @property
    def title(self) -> str:
        """The name of its chain, or else of its actor."""
        return self.chain.name if self.chain else self.policy.label

    def stop(self, interrupt: type[BaseException]) -> None:
        """Interrupt the body, unless that has been done. A lost lease outranks a cancellation."""
        if self.interrupt is not LeaseLost:
            self.interrupt = interrupt
        if (body := self.body) is not None:
            body.interrupt(self.interrupt)

    def annotated(self, hold: Hold) -> Hold:
        """The stored hold, with what only this process knows."""
        if not self.trace and self.progress is None:
            return hold
        return replace(hold, progress=self.progress, trace=self.trace, run_trace=self.run_trace)

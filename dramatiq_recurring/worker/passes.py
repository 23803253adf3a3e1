"""A pass in this process, from its claim until its outcome is recorded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from dramatiq.broker import MessageProxy
from msgspec.structs import replace
from opentelemetry.trace import INVALID_SPAN, Span

from ..backends.store import Snapshot
from ..errors import LeaseLost
from ..fanout.scope import Scope
from ..rules import chains, leases
from ..rules.records import CHAIN_PREFIX, Hold, Outcome, Run
from .context import Context
from .interrupts import Target
from .turns import Turn


class ActivePass(Scope):
    # Defaults live on the class, since most passes change few of them.
    message: MessageProxy | None = None
    thread: threading.Thread | None = None
    span: Span = INVALID_SPAN
    trace = run_trace = ""
    #: Whether the actor's body has been entered, and whether the pass has been handed over for recording.
    entered = ended = False
    outcome: Outcome | None = None
    error: BaseException | None = None
    retry_in: int | None = None
    next_in: int | None = None
    #: Whether the warn deadline has been reported.
    warned = False
    #: Ends the pass, from its own thread.
    leave: Callable[[ActivePass], None] | None = None
    #: Called once the leases are free, or given up for lost.
    on_settled: Callable[[ActivePass], None] | None = None

    def __init__(self, context: Context, turn: Turn, seen: Sequence[Snapshot], run: Run | None) -> None:
        super().__init__(turn.policy.fan_out_limit)
        self.context = context
        self.turn = turn
        #: None for a message that someone sent.
        self.run = run
        #: Its records as last confirmed.
        self.seen = seen
        record = seen[0].record
        assert record.hold is not None
        self.token = record.token
        self.hold: Hold = record.hold
        self.chain = record.chain
        self.name = record.chain.name if record.chain else turn.policy.label
        self.step_state = record.chain.marks.get(self.hold.step, chains.NO_STATE) if record.chain else chains.NO_STATE
        self.started = self.hold.started
        self.target = Target()

    @property
    def recurring(self) -> bool:
        """False for an ordinary singleton's message."""
        return self.turn.keys[0].startswith(CHAIN_PREFIX)

    def stop(self, interrupt: type[BaseException]) -> None:
        """Interrupt the body, unless that has been done. A lost lease outranks a cancellation."""
        if self.interrupt is not LeaseLost:
            self.interrupt = interrupt
        self.target.interrupt(self.interrupt)

    def trusted(self) -> bool:
        return self.interrupt is not LeaseLost and self.context.clock.latest() < leases.trusted_until(self.hold)

    def remember(self, state: str) -> None:
        self.step_state = replace(self.step_state, state=state)

    def annotated(self, hold: Hold) -> Hold:
        """The stored hold, with what only this process knows."""
        if not self.trace and self.progress is None:
            return hold
        return replace(hold, progress=self.progress, trace=self.trace, run_trace=self.run_trace)

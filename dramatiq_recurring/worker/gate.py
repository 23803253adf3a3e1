"""The way into and out of a pass, with or without the hand-off."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from dramatiq.broker import MessageProxy
from dramatiq.middleware import Shutdown

from .. import telemetry
from ..errors import BackendError, LeaseLost, PassCancelled
from ..fanout.scope import current_scope
from ..rules.outcomes import Ending
from ..rules.records import Outcome
from . import body
from .claims import Claim, Verdict, Withdraw
from .context import Context
from .courier import Courier
from .holding import Finish
from .keeper import Keeper
from .loop import logger
from .passes import ActivePass
from .writer import Writer

_ERROR_LIMIT = 300


class Gate:
    def __init__(self, context: Context, keeper: Keeper, writer: Writer, courier: Courier) -> None:
        self._context = context
        self._keeper = keeper
        self._writer = writer
        self._courier = courier

    def claim(self, claims: Sequence[Claim]) -> list[ActivePass | None]:
        """The pass that each claim won, if any. One that the backend didn't answer is left with the verdict to wait."""
        context = self._context
        try:
            context.store.update(claims)
        except BackendError as error:
            context.outage.failed(error)
        except Exception:
            logger.exception("Unexpected failure while claiming passes. None of them starts.")
        return [self._won(claim) for claim in claims]

    def _won(self, claim: Claim) -> ActivePass | None:
        if not claim.done or claim.seen is None:
            if claim.verdict is Verdict.START:
                self._writer.submit(Withdraw(claim))
            claim.verdict = Verdict.WAIT
            return None
        claim.after_write()
        if claim.successor is not None:
            self._courier.deliver(claim.successor)
        if claim.verdict is not Verdict.START:
            return None
        active = ActivePass(self._context, claim.turn, claim.seen, claim.run)
        if active.chain is not None:
            claim.turn.arguments = active.chain.spec.arguments
        self._keeper.passes.add(active)
        return active

    def enter(self, active: ActivePass, message: MessageProxy) -> None:
        """Make `active` this thread's pass, and set the message up for it."""
        turn, run = active.turn, active.run
        active.message, active.leave = message, self.leave
        active.started = self._context.clock.now()
        current_scope.set(active)
        body.guard(turn.policy.actor)
        if run is None:
            for name, value in turn.policy.message_options.items():
                message.options.setdefault(name, value)
        else:
            message.options.update(turn.policy.message_options)
        if not active.trusted():
            active.stop(LeaseLost)
        # An ordinary singleton stays in its sender's trace.
        if active.recurring:
            self._open_span(active)
        # Last, since it lets the keeper warn under the span.
        active.thread = threading.current_thread()

    def _open_span(self, active: ActivePass) -> None:
        turn, run, chain = active.turn, active.run, active.chain
        if run is not None and chain is not None and chain.spec.sequence:
            active.run_trace = run.trace or telemetry.start_run(chain.name)
        active.span = telemetry.start_pass(
            active.name,
            turn.policy.label,
            active.hold,
            active.token,
            max(active.started - run.due, 0) if run else 0,
            run.missed if run else 0,
            chain.last if chain else None,
            active.run_trace,
        )
        active.trace = telemetry.dump_context(active.span)

    def leave(self, active: ActivePass) -> None:
        """End this thread's pass. Its leases are freed when the outcome has been written."""
        # `release` does this last, so a stray interrupt on the way there leaves the rest to a second call.
        if active not in self._keeper.passes:
            return
        active.close()
        outcome, error = active.outcome or Outcome.SKIPPED, active.error
        if (active.interrupt is LeaseLost and outcome is not Outcome.SUCCEEDED) or isinstance(error, Shutdown):
            outcome = Outcome.LOST
        retry_in = None if active.interrupt is PassCancelled else active.retry_in
        ending = Ending(outcome, active.started, self._context.clock.now(), _describe(error), retry_in, active.next_in)
        self.release(active, ending)
        current_scope.set(None)
        active.error = active.message = None
        telemetry.end_pass(active.span, outcome, error)
        if active.interrupt is LeaseLost:
            telemetry.lease_lost(active.turn.policy.label, active.hold.step)
            logger.warning("A pass of %r could not keep its lease, and was interrupted.", active.name)

    def release(self, active: ActivePass, ending: Ending | None = None) -> None:
        """With no `ending`, give back a claim whose pass never began."""
        active.ended = True
        awaited = bool(active.turn.line) or (active.chain is not None and active.chain.spec.sequence)
        self._writer.submit(Finish(active, ending, self._courier.deliver), urgent=awaited)
        self._keeper.passes.discard(active)


def _describe(error: BaseException | None) -> str:
    if error is None:
        return ""
    try:
        text = str(error)[:_ERROR_LIMIT].encode(errors="replace").decode()
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__

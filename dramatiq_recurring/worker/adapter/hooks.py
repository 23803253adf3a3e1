"""Decides on a message that is already on a worker thread. With the hand-off off, this is the only way in.

Here a message can wait only by keeping its thread, so one that is refused goes back to the broker for a later try.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn, cast

from dramatiq import Broker
from dramatiq.broker import MessageProxy
from dramatiq.middleware import Middleware, SkipMessage, TimeLimit
from opentelemetry import trace

from ...errors import BackendError
from ...fanout.scope import current_scope
from ...rules.chain_records import Outcome
from ...rules.claims import START, UNKNOWN, Verdict
from ...rules.units import MILLISECOND, SECOND
from ..chains import successors
from ..context import Context
from ..loops import logger
from ..queue.passes import QueuedPass, Source
from ..queue.run_queue import LEAD
from ..running.lifecycle import Lifecycle
from ..running.passes import RunningPass
from ..waiting import sent
from ..waiting.storing import skipped_as_busy
from ..writer import Writer
from . import body, enqueueing, messages
from .brokers import Brokers
from .returns import Returns

#: A successor that is refused a lease asks again after the first of these for each waiter ahead, or at most the second.
_ROUND = (200 * MILLISECOND, 5 * SECOND)
#: How long a lease keeps its place meanwhile: twice that wait, with a reviver's and both of Dramatiq's polling loops.
_PATIENCE = 2 * (_ROUND[1] + 3 * SECOND)
#: An attribute of a message that we have skipped, of which Dramatiq needn't warn.
_QUIET = "_dramatiq_recurring_quiet"


class _First(Middleware):
    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        # Any span that is current later is one that the app opened for this message.
        vars(message)["_outer_span"] = trace.get_current_span()


class Hooks:
    def __init__(
        self, context: Context, lifecycle: Lifecycle, writer: Writer, returns: Returns, brokers: Brokers
    ) -> None:
        self._context, self._lifecycle, self._writer = context, lifecycle, writer
        self._returns, self._brokers = returns, brokers
        broker = context.broker
        if not context.handoff and not any(isinstance(each, _First) for each in broker.middleware):
            broker.middleware = [_First(), *broker.middleware]

    def admit(self, message: MessageProxy) -> None:
        """Return with the leases held, or raise `SkipMessage`. Dramatiq would swallow any other error, and run it."""
        try:
            local = self._successor(message) if messages.OPTION in message.options else self._sent(message)
        except SkipMessage:
            raise
        except Exception:
            logger.exception("Unexpected failure while claiming a pass. It doesn't start.")
            local = None
        if local is None:
            self._skip(message)
        messages.apply_policy(local, message)
        local.outer_span = vars(message).get("_outer_span", local.outer_span)
        body.guard(local.claim.policy.actor)
        # A `TimeLimit` ahead of us has read the message before the pass's own limit was set on it.
        for middleware in self._neighbours()[0]:
            if isinstance(middleware, TimeLimit):
                middleware.after_process_message(self._context.broker, message)
                middleware.before_process_message(self._context.broker, message)

    def skipped(self, message: MessageProxy) -> None:
        """Middleware ahead of ours has skipped a successor. Its pass is recorded as skipped, or it would come again."""
        # A successor that `AgeLimit` has skipped is no verdict on the pass, and a reviver will send a fresh one.
        if _QUIET not in vars(message) and "age limit" not in str(message._exception):
            self._successor(message)

    def before_ack(self, message: MessageProxy, running: RunningPass | None) -> None:
        """Leave nothing undone that needs this message: its next try, its retry, or its dead letter."""
        if send := vars(message).pop(messages.UNSENT, None):
            self._persist(send)
        if message.failed and running and running.claim.stored is message:
            stored = running.claim.records[-1].waiting
            assert stored is not None
            self._persist(partial(self._brokers.bury, message, stored.data))

    def _successor(self, message: MessageProxy) -> RunningPass | None:
        context, wakeup = self._context, messages.read_wakeup(message)
        if wakeup is None:
            return None
        local, until = messages.of_successor(context, wakeup, message), 0
        if local is not None:
            # Dramatiq's delays are whole milliseconds on another clock, so a successor may come a little early.
            if running := self._start(local, 2 * LEAD, _PATIENCE):
                message.args, message.kwargs = messages.arguments(local, messages.stored_arguments(running.claim))
                return running
            answer = local.answer
            if answer.verdict not in (Verdict.EARLY, Verdict.WAIT):
                return None
            pause = min(_ROUND[0] * (answer.place + 1), _ROUND[1])
            waited = max(context.clock.now() + pause, answer.not_before)
            until = wakeup.due if answer.verdict is Verdict.EARLY else waited
        # Through the backend: sending it again would spin on a broker or a clock that ignores the delay.
        self._writer.submit(successors.give_up(wakeup, until))
        return None

    def _sent(self, message: MessageProxy) -> RunningPass | None:
        if messages.BUSY not in vars(message):
            sent.needs_or_fail(self._context.plan, message)
            if message.failed:
                self._skip(message, str(message._exception))
            # It has no consumer to be settled by, since Dramatiq does that.
            local = messages.of_sent(self._context, message, cast(Source, None))
            if running := self._start(local, 0, 0):
                return running
            if not self._is_dropped(local):
                return None
        return self._skip(message, "Its lease is taken", final=True)

    def _is_dropped(self, local: QueuedPass) -> bool:
        if local.answer.verdict is Verdict.WAIT:
            with suppress(BackendError):
                return bool(skipped_as_busy(self._context, [(local, local.needs[local.answer.lease])]))
        return False

    def _start(self, local: QueuedPass, lead: int, patience: int) -> RunningPass | None:
        running, local.answer = None, UNKNOWN if local.answer is START else local.answer
        try:
            self._lifecycle.claim([local], lead, patience)
        finally:
            # Whatever else was raised, a claim that was won has this thread as its owner.
            if local.answer is START:
                self._context.clock.sleep_until(local.starts_at)
                running = self._lifecycle.begin(local)
        return running

    def _persist(self, send: Callable[[], object]) -> None:
        while True:
            try:
                send()
                return
            except Exception as error:
                # Giving up would acknowledge the only copy.
                self._context.broker_outage.failed(error)
                self._context.clock.sleep_until(self._context.clock.now() + SECOND)

    def _skip(self, message: MessageProxy, reason: str = "Not this message's turn", *, final: bool = False) -> NoReturn:
        """Skip a message. Unless that is `final`, one that someone sent goes back to the broker for a later try."""
        # Middleware behind ours will hear that it was skipped, and any that counts expects to have heard it begin.
        for middleware in self._neighbours()[1]:
            with suppress(Exception):
                middleware.before_process_message(self._context.broker, message)
        if not message.failed and not final:
            if messages.OPTION not in message.options:
                # It is sent only after the app has heard of this skip, which must not be the last news of it.
                vars(message)[messages.UNSENT] = partial(self._returns.send_again, MessageProxy(message.copy()))
            message.options["store_results"] = False
        setattr(message, _QUIET, True)
        raise SkipMessage(reason)

    def _neighbours(self) -> tuple[list[Middleware], list[Middleware]]:
        """The middleware ahead of ours, and behind it."""
        stack = self._context.broker.middleware
        ours = next(place for place, each in enumerate(stack) if enqueueing.is_ours(each))
        return stack[:ours], stack[ours + 1 :]


def _is_news(record: logging.LogRecord) -> bool:
    """Drops Dramatiq's warning about a message that we skipped, which is no sign of trouble."""
    if record.msg != "Message %s was skipped." or not isinstance(record.args, tuple):
        return True
    local = current_scope.get()
    declined = isinstance(local, RunningPass) and local.outcome is Outcome.SKIPPED
    return not declined and not hasattr(record.args[0], _QUIET)


logging.getLogger("dramatiq.worker.WorkerThread").addFilter(_is_news)

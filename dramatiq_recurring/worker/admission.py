"""Decides on a message that is already on a worker thread, using only Dramatiq's public hooks.

This is the way in when the hand-off is off. A thread can't wait here, so whatever must wait goes round again.
"""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from typing import Any

from dramatiq import Message
from dramatiq.broker import MessageProxy
from dramatiq.middleware import Middleware, SkipMessage, TimeLimit

from ..declaring import payloads
from ..fanout.scope import current_scope
from ..rules.records import Outcome
from ..rules.units import MILLISECOND, SECOND
from . import turns
from .claims import Claim, Verdict
from .context import Context
from .courier import Courier
from .gate import Gate
from .passes import ActivePass
from .writer import Writer

#: Dramatiq's delays are whole milliseconds on another clock, so a successor may come a little early.
_LEAD = 50 * MILLISECOND
_WAIT_PER_PLACE = 200 * MILLISECOND
_LONGEST_WAIT = 5 * SECOND
#: Covers the wait, and then a reviver's and both of Dramatiq's polling loops.
_PATIENCE = 2 * (_LONGEST_WAIT + 3 * SECOND)
_QUIET = "_dramatiq_recurring_quiet"


class Admission:
    def __init__(self, context: Context, gate: Gate, writer: Writer, courier: Courier) -> None:
        self._context = context
        self._gate = gate
        self._writer = writer
        self._courier = courier

    def admit(self, message: MessageProxy) -> None:
        """Return with the leases held, or raise `SkipMessage`. Dramatiq would swallow any other error, and run it."""
        successor = turns.OPTION in message.options
        try:
            wait = self._try(message, successor)
        except Exception as error:
            self._context.outage.failed(error)
            wait = SECOND
        if wait is None:
            return
        waiting = message.copy()
        # They will all hear that it was skipped, and those that count expect to have heard that it began.
        for middleware in self._neighbours()[1]:
            with suppress(Exception):
                middleware.before_process_message(self._context.broker, message)
        if not successor:
            self._send_again(waiting, wait)
        message.options["store_results"] = False
        setattr(message, _QUIET, True)
        raise SkipMessage("Not this message's turn")

    def _try(self, message: MessageProxy, successor: bool) -> int | None:
        """None once the pass has begun. Otherwise how long to wait before asking again."""
        context = self._context
        wakeup = turns.read_wakeup(message) if successor else None
        if successor:
            turn = turns.of_wakeup(context, wakeup, message.actor_name) if wakeup else None
        else:
            turn = turns.of_message(context.plan, message, context.clock.now())
        if turn is None:
            if wakeup is not None:
                self._writer.hand_back(wakeup)
            return 0
        claim = Claim(context, turn, _LEAD, _PATIENCE)
        [active] = self._gate.claim([claim])
        if active is not None:
            context.clock.sleep_until(active.hold.started)
            if successor:
                # They may have changed since it was sent.
                message.args, message.kwargs = payloads.load_arguments(turn.arguments)
            self._gate.enter(active, message)
            self._restart_time_limit(message)
            return None
        wait = min(_WAIT_PER_PLACE * (claim.place + 1), _LONGEST_WAIT) if claim.done else SECOND
        if wakeup is not None and claim.done and claim.verdict is not Verdict.DROP:
            # Through the backend: sending it again would spin on a broker or a clock that ignores the delay.
            at = wakeup.due if claim.verdict is Verdict.EARLY else max(context.clock.now() + wait, claim.not_before)
            self._writer.hand_back(wakeup, at)
        return wait

    def _neighbours(self) -> tuple[list[Middleware], list[Middleware]]:
        """The middleware ahead of ours, and behind it."""
        stack = self._context.broker.middleware
        ours = next(place for place, each in enumerate(stack) if turns.SCHEDULE_OPTION in each.actor_options)
        return stack[:ours], stack[ours + 1 :]

    def _restart_time_limit(self, message: MessageProxy) -> None:
        """A `TimeLimit` ahead of us has read the message before the pass's own limit was set on it."""
        for middleware in self._neighbours()[0]:
            if isinstance(middleware, TimeLimit):
                middleware.after_process_message(self._context.broker, message)
                middleware.before_process_message(self._context.broker, message)

    def _send_again(self, message: Message[Any], wait: int) -> None:
        while True:
            try:
                self._context.broker.enqueue(message, delay=wait // MILLISECOND)
                return
            except Exception as error:
                # Giving up would acknowledge the only copy.
                self._courier.outage.failed(error)
                time.sleep(1)


def _is_news(record: logging.LogRecord) -> bool:
    """Drops Dramatiq's warning about a message that we skipped, which is no sign of trouble."""
    if record.msg != "Message %s was skipped." or not isinstance(record.args, tuple):
        return True
    active = current_scope.get()
    declined = isinstance(active, ActivePass) and active.outcome is Outcome.SKIPPED
    return not declined and not hasattr(record.args[0], _QUIET)


logging.getLogger("dramatiq.worker.WorkerThread").addFilter(_is_news)

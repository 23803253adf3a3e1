"""What an actor can see and do of its own pass."""

import json
import threading
import time
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn

from msgspec.structs import replace

from ...declaring import payloads
from ...declaring.options import Duration
from ...errors import BackendError, LeaseLost
from ...rules.units import from_datetime, from_timedelta, to_datetime
from ...schedules import parse_duration
from ...schedules.base import in_utc
from .holder_writes import Renew
from .passes import ClaimedPass, PassState, RunningPass

#: Seconds that `save` keeps trying while the backend is down.
_SAVE_PATIENCE = 5.0


class Pass:
    """One run of an actor. A detached pass, which an actor gets when it is called directly, stores nothing."""

    def __init__(self, running: RunningPass | None = None) -> None:
        self._running, self._local = running, running.claim if running else None
        self._detached_state = ""

    @property
    def chain(self) -> str:
        """The chain's name: the actor's, `actor:key`, or the sequence's. Empty when detached."""
        return self._local.title if self._local else ""

    @property
    def scheduled_at(self) -> datetime:
        """The occurrence, in UTC. Retries, make-ups and all the steps of a run share it."""
        return to_datetime(self._local.hold.occurrence) if self._local else datetime.now(UTC)

    @property
    def last_success_at(self) -> datetime | None:
        """When the last pass that succeeded began, so anything newer is still to do. None if there has been none."""
        started = self._local.step_state.succeeded_at if self._local else None
        return None if started is None else to_datetime(started)

    @property
    def attempt(self) -> int:
        """1, or more for a retry or a make-up of the same occurrence."""
        local = self._local
        if local is not None and local.run is None and self._running and (message := self._running.message):
            return int(message.options.get("retries", 0)) + 1
        return local.hold.attempt if local else 1

    @property
    def token(self) -> int:
        """Higher than that of any earlier holder of this pass's leases. 0 when detached."""
        return self._local.token if self._local else 0

    @property
    def stopping(self) -> bool:
        """Whether to wrap up: the worker is shutting down, the lease is lost, or the pass was cancelled."""
        local = self._local
        return local is not None and (local.context.stopping or local.interrupt is not None)

    @property
    def state(self) -> Any:
        """A fresh copy of what was last saved, by this pass or an earlier one. None at first."""
        text = self._local.step_state.state if self._local else self._detached_state
        return json.loads(text) if text else None

    def save(self, state: object) -> None:
        """Store up to 64 KiB of JSON for later passes, before returning.

        Raises `ValueError` for anything else, and `LeaseLost` if another pass may have begun. The old state stays.
        """
        try:
            text = payloads.dump(state, payloads.STATE_LIMIT)
        except ValueError as error:
            raise ValueError(f"The state {error}.") from None
        local = self._local
        if local is None:
            self._detached_state = text
            return
        if not local.recurring:
            raise ValueError(f"Actor {local.title!r} is not recurring, so it has no chain to keep state in.")
        deadline = time.monotonic() + _SAVE_PATIENCE
        while True:
            _check(local)
            renewal = Renew(local, text)
            try:
                local.context.store.update([renewal])
                break
            except BackendError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        if not renewal.confirm():
            _lose(local)
        local.step_state = replace(local.step_state, state=text)

    def progress(self, done: int, total: int | None = None) -> None:
        """Show how far the pass has come in `status`, within about a second. Cheap enough to call for every item."""
        progress = int(done), None if total is None else int(total)
        if self._running is not None:
            _check(self._running.claim)
            self._running.progress = progress

    def next_in(self, duration: Duration) -> None:
        """Run the next pass this long after this one ends, whatever the schedule says. That then resumes."""
        self._ask_next(parse_duration(duration, zero=True), None)

    def next_at(self, when: datetime) -> None:
        """As `next_in`, but at this aware time, or at once if that has passed."""
        if not isinstance(when, datetime):
            raise ValueError(f"next_at({when!r}) is not given a datetime. For a duration, use next_in.")
        self._ask_next(timedelta(0), in_utc(when))

    def _ask_next(self, delay: timedelta, when: datetime | None) -> None:
        if self._running is not None:
            self._running.next_pass = from_timedelta(delay), from_datetime(when) if when else 0


#: The pass whose body is running in this context.
running_pass: ContextVar[RunningPass | None] = ContextVar("dramatiq_recurring.pass", default=None)
#: What `current_pass` gives outside any pass, in a test.
stand_in: ContextVar[Pass | None] = ContextVar("dramatiq_recurring.stand_in", default=None)


def _check(local: ClaimedPass) -> None:
    if local.state is not PassState.RUNNING:
        raise LeaseLost(f"This pass of {local.title!r} has ended.")
    if local.interrupt is LeaseLost:
        _lose(local)


def _lose(local: ClaimedPass) -> NoReturn:
    local.interrupt = LeaseLost
    if (running := local.running) is not None:
        running.interrupt = LeaseLost
        if threading.current_thread() is running.thread and running.body is not None:
            running.body.sent = LeaseLost
    raise LeaseLost(f"The lease of {local.title!r} may have passed to another worker.")


def current_pass() -> Pass:
    """The pass that is running, from the actor or from any item of its fan-outs. Elsewhere, a detached pass."""
    local = running_pass.get()
    return Pass(local) if local is not None else stand_in.get() or Pass()

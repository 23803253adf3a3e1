"""What an actor can see and do of its own pass."""

from __future__ import annotations

import json
import threading
import time
from datetime import UTC, datetime
from typing import Any, NoReturn

from ..declaring import payloads
from ..declaring.options import Duration
from ..errors import BackendError, LeaseLost
from ..rules.units import from_timedelta, to_datetime
from ..schedules import parse_duration
from .body import running_pass
from .holding import Renew
from .passes import ActivePass

#: Seconds that `save` keeps trying while the backend is down.
_SAVE_PATIENCE = 5.0


class Pass:
    """One run of an actor. A detached pass, which an actor gets when it is called directly, stores nothing."""

    def __init__(self, active: ActivePass | None = None) -> None:
        self._active = active
        self._detached_state = ""

    @property
    def chain(self) -> str:
        """The chain's name: the actor's, `actor:key`, or the sequence's. Empty when detached."""
        return self._active.name if self._active else ""

    @property
    def scheduled_at(self) -> datetime:
        """The occurrence, in UTC. Retries, make-ups and all the steps of a run share it."""
        return to_datetime(self._active.hold.occurrence) if self._active else datetime.now(UTC)

    @property
    def last_success_at(self) -> datetime | None:
        """When the last pass that succeeded began, so anything newer is still to do. None if there has been none."""
        started = self._active.step_state.succeeded_at if self._active else None
        return None if started is None else to_datetime(started)

    @property
    def attempt(self) -> int:
        """1, or more for a retry or a make-up of the same occurrence."""
        active = self._active
        if active is not None and active.run is None and active.message is not None:
            return int(active.message.options.get("retries", 0)) + 1
        return active.hold.attempt if active else 1

    @property
    def token(self) -> int:
        """Higher than that of any earlier holder of this pass's leases. 0 when detached."""
        return self._active.token if self._active else 0

    @property
    def stopping(self) -> bool:
        """Whether to wrap up: the worker is shutting down, the lease is lost, or the pass was cancelled."""
        active = self._active
        return active is not None and (active.context.stopping or active.interrupt is not None or not active.trusted())

    @property
    def state(self) -> Any:
        """A fresh copy of what was last saved, by this pass or an earlier one. None at first."""
        text = self._active.step_state.state if self._active else self._detached_state
        return json.loads(text) if text else None

    def save(self, state: object) -> None:
        """Store up to 64 KiB of JSON for later passes, before returning.

        Raises `ValueError` for anything else, and `LeaseLost` if another pass may have begun. The old state stays.
        """
        try:
            text = payloads.dump(state, payloads.STATE_LIMIT)
        except ValueError as error:
            raise ValueError(f"The state {error}.") from None
        active = self._active
        if active is None:
            self._detached_state = text
            return
        if not active.recurring:
            raise ValueError(f"Actor {active.name!r} is not recurring, so it has no chain to keep state in.")
        deadline = time.monotonic() + _SAVE_PATIENCE
        while True:
            _check(active)
            renewal = Renew(active, text)
            try:
                active.context.store.update([renewal])
                break
            except BackendError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        if not renewal.confirm():
            _lose(active)
        active.remember(text)

    def progress(self, done: int, total: int | None = None) -> None:
        """Show how far the pass has come in `status`, within about a second. Cheap enough to call for every item."""
        progress = int(done), None if total is None else int(total)
        if self._active is not None:
            _check(self._active)
            self._active.progress = progress

    def next_in(self, duration: Duration) -> None:
        """Run the next pass this long after this one ends, whatever the schedule says. That then resumes."""
        delay = from_timedelta(parse_duration(duration))
        if self._active is not None:
            self._active.next_in = delay


def _check(active: ActivePass) -> None:
    if active.ended:
        raise LeaseLost(f"This pass of {active.name!r} has ended.")
    if not active.trusted():
        _lose(active)


def _lose(active: ActivePass) -> NoReturn:
    active.interrupt = LeaseLost
    if threading.current_thread() is active.thread:
        active.target.sent = LeaseLost
    raise LeaseLost(f"The lease of {active.name!r} may have passed to another worker.")


def current_pass() -> Pass:
    """The pass that is running, from the actor or from any item of its fan-outs. Elsewhere, a detached pass."""
    return Pass(running_pass.get())

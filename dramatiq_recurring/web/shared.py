"""Readings that every open tab shares, so that ten tabs cost the backend what one does."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: Seconds for which a reading is current, however cheap it was.
FRESH = 1.5
#: After a read, this many times its duration passes before the next, and that again for each other slow reading that
#: is being watched. So between them they take a tenth of the time at most.
REST = 9
#: Seconds for which a reading counts as watched. An open tab asks every 2.
_WATCHED = 5.0
#: Seconds from the start of a read for which a request waits for it, rather than show the one before.
PATIENCE = 0.06
#: Seconds for which a request waits when there is no earlier reading to show, or only an outdated one.
_COLD_PATIENCE = 1.0
#: Seconds without a request after which a reading is dropped, to give its memory back.
KEPT = 300.0
_MOST_KEYS = 64


@dataclass(frozen=True)
class Reading(Generic[T]):
    #: The latest that succeeded, or None if none has.
    value: T | None = None
    #: The monotonic time at which that read began, and the seconds that it took.
    began: float = 0.0
    took: float = 0.0
    #: What went wrong with the latest read, if it failed.
    error: Exception | None = None
    #: Seconds from the end of one read to the start of the next.
    rest: float = FRESH

    @property
    def age(self) -> timedelta:
        return timedelta(seconds=time.monotonic() - self.began)

    @property
    def outdated(self) -> bool:
        """Whether it is older than steady watching would ever leave it."""
        return self.error is not None or self.age.total_seconds() > 2 * (self.took + self.rest) + 5


@dataclass
class _Slot:
    reading: Reading[Any] = field(default_factory=Reading)
    started: float = 0.0
    ended: float = 0.0
    asked: float = 0.0
    reader: threading.Thread | None = None
    #: Whether the latest read was worked out from another reading that was no longer current.
    provisional: bool = False

    def read(self, read: Callable[[], object]) -> None:
        try:
            value, before = read(), self.reading
            # A read that ends an outage may have waited for the backend, which says nothing of what it costs.
            self.reading = Reading(
                value, self.started, before.took if before.error else time.monotonic() - self.started
            )
        except Exception as error:
            self.reading = replace(self.reading, error=error)
        self.ended = time.monotonic()


class Shared:
    """The latest reading for each key. Only a request starts a read, so nothing runs while nobody is looking."""

    def __init__(self) -> None:
        self._process, self._expired = 0, 0.0

    def get(
        self, key: Hashable, read: Callable[[], T], *, wait: bool = True, basis: Reading[Any] | None = None
    ) -> Reading[T]:
        """Starts `read` in the background if it is due, and waits for it only if it is likely to be quick.

        If `read` builds on a `basis` that is out of date, it is repeated as soon as it is given a current one.
        """
        if self._process != os.getpid():
            # A parent's lock may have been held at the fork, and its threads don't come along.
            self._lock, self._slots, self._process = threading.Lock(), dict[Hashable, _Slot](), os.getpid()
        with self._lock:
            if not self._slots:
                self._sweep_later()
            now, slot = time.monotonic(), self._slots.pop(key, None) or _Slot()
            self._slots, slot.asked = dict([*list(self._slots.items())[-_MOST_KEYS:], (key, slot)]), now
            slow = sum(s.reading.took * REST > FRESH and s.asked > now - _WATCHED for s in self._slots.values())
            rest = slot.reading.took * REST * slow if slot.reading.took * REST > FRESH else FRESH
            # A read that failed is soon tried again, however slow the one before it was.
            due = now >= slot.ended + (FRESH if slot.reading.error else rest) or slot.started <= self._expired
            provisional = basis is not None and (basis.outdated or basis.began < self._expired)
            if (due or (slot.provisional and not provisional)) and not (slot.reader and slot.reader.is_alive()):
                slot.started, slot.provisional = now, provisional
                slot.reader = threading.Thread(target=slot.read, args=[read], name="recurring-dashboard", daemon=True)
                slot.reader.start()
            before = replace(slot.reading, rest=rest)
        cold = before.error is None and (before.value is None or before.outdated)
        patience = _COLD_PATIENCE if cold else PATIENCE if wait else 0
        if slot.reader is not None and before.took < patience:
            slot.reader.join(slot.started + patience - time.monotonic())
        return replace(slot.reading, rest=max(rest, slot.reading.took * REST))

    def expire(self) -> None:
        """Something has changed, so the next request for any key reads again."""
        self._expired = time.monotonic()

    def _sweep_later(self) -> None:
        timer = threading.Timer(KEPT, self._sweep)
        timer.daemon = True
        timer.start()

    def _sweep(self) -> None:
        with self._lock:
            self._slots = {key: slot for key, slot in self._slots.items() if slot.asked + KEPT > time.monotonic()}
            if self._slots:
                self._sweep_later()

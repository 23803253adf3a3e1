"""The bound on items in flight, which all the fan-outs of a message share, on threads and event loops alike.

An item that starts a nested fan-out lends it its own slot. So the nested call can always advance, even when every
slot is held by an item that is waiting as this one is, and the total doesn't rise.

A thread that can be interrupted never calls in here, since an interrupt could leave the count half changed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class SlotRequest:
    """One item's request for a slot, and then its hold on it."""

    bound: int
    parent: SlotRequest | None
    held: bool = False
    lender: SlotRequest | None = None
    borrower: SlotRequest | None = None


class Slots:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy = 0
        self._waiting: dict[SlotRequest, Callable[[], None]] = {}

    def take(self, request: SlotRequest) -> bool:
        """Set `request.held`, if that needs no waiting."""
        with self._lock:
            return self._grant(request)

    def request(self, request: SlotRequest, wake: Callable[[], None]) -> None:
        """Set `request.held` now, or else in its turn and then call `wake`, which must not block."""
        with self._lock:
            if not self._grant(request):
                self._waiting[request] = wake

    def release(self, request: SlotRequest) -> None:
        """Give the slot back, or stop waiting for one."""
        with self._lock:
            if not request.held:
                self._waiting.pop(request, None)
                return
            request.held = False
            # The requests on one slot form a chain of loans, and the slot is free when the last one leaves.
            lender, borrower = request.lender, request.borrower
            if lender is not None:
                lender.borrower = borrower
            if borrower is not None:
                borrower.lender = lender
            if lender is None and borrower is None:
                self._busy -= 1
            # Handed over here: left to a race, the releaser would always win and starve the other fan-outs.
            for waiter in self._waiting:
                if self._grant(waiter):
                    self._waiting.pop(waiter)()
                    break

    def _grant(self, request: SlotRequest) -> bool:
        parent = request.parent
        if parent is not None and parent.held and parent.borrower is None:
            parent.borrower, request.lender = request, parent
        elif self._busy < request.bound:
            self._busy += 1
        else:
            return False
        request.held = True
        return True

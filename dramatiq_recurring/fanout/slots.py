"""The bound on items in flight, which all the fan-outs of a message share, on threads and event loops alike.

An item that starts a nested fan-out lends it its own slot. So the nested call can always advance, even when every
slot is held by an item that is waiting as this one is, and the total doesn't rise.

A thread that can be interrupted never calls in here, since an interrupt could leave the count half changed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable


class Claim:
    """One item's request for a slot, and then its hold on it."""

    __slots__ = ("borrower", "bound", "held", "lender", "parent")

    def __init__(self, bound: int, parent: Claim | None) -> None:
        self.bound = bound
        self.parent = parent
        self.held = False
        self.lender: Claim | None = None
        self.borrower: Claim | None = None


class Slots:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy = 0
        self._waiting: dict[Claim, Callable[[], None]] = {}

    def request(self, claim: Claim, wake: Callable[[], None]) -> None:
        """Set `claim.held` now, or else in its turn and then call `wake`, which must not block."""
        with self._lock:
            if not self._grant(claim):
                self._waiting[claim] = wake

    def release(self, claim: Claim) -> None:
        """Give the slot back, or stop waiting for one."""
        with self._lock:
            if not claim.held:
                self._waiting.pop(claim, None)
                return
            claim.held = False
            # The claims on one slot form a chain of loans, and the slot is free when the last one leaves.
            lender, borrower = claim.lender, claim.borrower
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

    def _grant(self, claim: Claim) -> bool:
        parent = claim.parent
        if parent is not None and parent.held and parent.borrower is None:
            parent.borrower, claim.lender = claim, parent
        elif self._busy < claim.bound:
            self._busy += 1
        else:
            return False
        claim.held = True
        return True

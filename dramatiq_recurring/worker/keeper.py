"""Looks after running passes. Each job has a thread, so no hung backend or slow log delays an interrupt."""

from __future__ import annotations

from .. import telemetry
from ..errors import LeaseLost, PassCancelled
from ..rules import leases
from ..rules.records import Cause
from ..rules.units import SECOND, to_timedelta
from ..schedules import format_duration
from .context import Context
from .holding import Renew
from .loop import logger
from .passes import ActivePass

_TICK = 0.05


class Keeper:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.passes: set[ActivePass] = set()

    def renew(self) -> float:
        now = self._context.clock.now()
        urgency = {active: _urgency(active, now) for active in tuple(self.passes)}
        if any(value >= 1 for value in urgency.values()):
            # Those that are half way go along, so that passes come to share one call.
            renewals = [Renew(active) for active, value in urgency.items() if value >= 0.5]
            self._context.store.carry_out(renewals)
        return _TICK

    def guard(self) -> float:
        """Interrupt any pass whose lease may soon go to another worker, or that was cancelled."""
        for active in tuple(self.passes):
            if active.thread is not None and not active.thread.is_alive():
                self.passes.discard(active)
                active.interrupt, active.ended = LeaseLost, True
                if active.on_settled is not None:
                    active.on_settled(active)
            elif not active.trusted():
                active.stop(LeaseLost)
            elif active.hold.cancelled:
                active.stop(PassCancelled)
        return _TICK

    def warn(self) -> float:
        now = self._context.clock.now()
        for active in tuple(self.passes):
            if active.thread is not None and not active.warned and now >= active.hold.warn_at:
                active.warned = True
                policy = active.turn.policy
                telemetry.warn_deadline(active.span, active.name, policy.label, active.hold, active.token)
                what = "message" if active.hold.cause is Cause.MESSAGE else "pass"
                deadline = format_duration(to_timedelta(policy.warn_after))
                logger.warning(
                    "A %s of %r has run past its warn deadline of %s. It goes on.", what, active.name, deadline
                )
        return _TICK


def _urgency(active: ActivePass, now: int) -> float:
    """1 or more when a renewal is due."""
    hold = active.hold
    gap = leases.renewal_gap(hold.ttl)
    if active.progress != hold.progress:
        gap = min(gap, SECOND)
    return (now - (hold.expires - hold.ttl)) / gap

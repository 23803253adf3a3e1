"""Looks after passes that hold leases: renews them, interrupts those that can't be renewed, and warns of slow ones.

Each of the three runs on another thread, so that no hung backend or slow exporter delays an interrupt.
"""

from collections.abc import Sequence
from operator import attrgetter

from ... import telemetry
from ...backends.base import TIMEOUT
from ...errors import LeaseLost
from ...rules import leases
from ...rules.chain_records import Cause
from ...rules.units import SECOND, to_timedelta
from ...schedules import format_duration
from ..context import Context
from ..loops import IDLE, RETRY, Alarm, logger
from ..queue.passes import QueuedPass
from .holder_writes import Renew
from .passes import ClaimedPass, PassState, RunningPass

#: How often presence is checked, and progress is carried to the backend.
_PULSE = SECOND
#: A process that wakes from a freeze has this long to ask the backend, before it interrupts anything.
_TO_ASK = int(TIMEOUT * SECOND)


class Deadlines:
    def __init__(self, context: Context, renew: Alarm, guard: Alarm, warn: Alarm) -> None:
        self._context, self._clock = context, context.clock
        self._renew, self._guard, self._warn = renew, guard, warn
        #: Those that are claimed or running, oldest first.
        self.passes: dict[QueuedPass, ClaimedPass] = {}
        self._guard_due: int | None = None
        self._asking_until = 0

    def watch(self, claimed: Sequence[ClaimedPass]) -> None:
        self.passes.update({local.queued: local for local in claimed})
        gap = leases.renewal_gap(min([local.hold for local in claimed], key=attrgetter("ttl")))
        self._renew.set(gap)
        self._guard.set(gap)
        self._warn.set(min([local.policy.warn_after for local in claimed]))
        if self._guard_due is None:
            self._guard_due = self._clock.monotonic() + gap

    def renew(self) -> int:
        """A renewal that fails is tried again, until `guard` gives up on it. One that is refused stops the pass."""
        context = self._context
        telemetry.look_for_providers()
        if context.floor is not None:
            context.keep_presence()
        now = self._clock.now()
        waits = {local: self._until_renewal(local, now) for local in tuple(self.passes.values())}
        if min(waits.values(), default=1) <= 0:
            # Those that are half way go along, so that passes come to share one call.
            due = [local for local, wait in waits.items() if wait <= leases.renewal_gap(local.hold) // 2]
            context.store.carry_out([Renew(local) for local in due])
            waits |= {local: leases.renewal_gap(local.hold) for local in due}
        return min([_PULSE, *waits.values()])

    def _until_renewal(self, local: ClaimedPass, now: int) -> int:
        hold = local.hold
        gap = leases.renewal_gap(hold)
        if (running := local.running) is not None and running.progress != hold.progress:
            gap = min(gap, _PULSE)
        return leases.renewed_at(hold) + gap - now

    def guard(self) -> tuple[int, list[RunningPass]]:
        """Interrupt any pass whose lease may soon go to another worker. Also gives those whose thread has died."""
        awake, latest = self._clock.monotonic(), self._clock.latest()
        if self._guard_due is not None and awake > self._guard_due + 2 * RETRY:
            # This thread has overslept, so the renewer has had no chance either.
            self._asking_until = awake + _TO_ASK
        wait, dead = IDLE, []
        for local in tuple(self.passes.values()):
            if (running := local.running) and local.state is PassState.RUNNING and not running.thread.is_alive():
                dead.append(running)
            trusted_for = max(leases.trusted_until(local.hold) - latest, self._asking_until - awake)
            if trusted_for <= 0:
                local.stop(LeaseLost)
            # Once a renewal is overdue, look often enough to tell a freeze from an outage.
            overdue_in = leases.renewed_at(local.hold) + leases.renewal_gap(local.hold) + RETRY - latest
            wait = min(wait, max(overdue_in, RETRY), trusted_for if trusted_for > 0 else IDLE)
        self._guard_due = awake + wait if wait < IDLE else None
        return wait, dead

    def warn(self) -> int:
        now, wait = self._clock.now(), IDLE
        for local in tuple(self.passes.values()):
            if local.warned:
                continue
            if now < local.hold.warn_at or (running := local.running) is None:
                wait = min(wait, local.hold.warn_at - now if now < local.hold.warn_at else RETRY)
                continue
            local.warned = True
            telemetry.warn_deadline(running.span, local.title, local.policy.label, local.hold, local.token)
            what = "message" if local.hold.cause is Cause.MESSAGE else "pass"
            deadline = format_duration(to_timedelta(local.policy.warn_after))
            logger.warning("A %s of %r has run past its warn deadline of %s. It goes on.", what, local.title, deadline)
        return wait

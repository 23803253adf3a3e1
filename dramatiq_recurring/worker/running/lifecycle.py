"""Every change of a pass's state, with or without the hand-off.

    waiting --claim--> claimed --begin--> running --end--> ended --(the writer)--> recorded
                          '------------give_back------------^

A message that was given back is then waiting again. Only a running pass can be lost. An ended one is written down
however long that takes, and until then its ticket stops this process from taking its lease for expired.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dramatiq.middleware import Shutdown
from opentelemetry import trace

from ... import telemetry
from ...backends.store import Snapshot
from ...errors import BackendError, LeaseLost, PassCancelled
from ...fanout.scope import current_scope
from ...rules import chains, claims, grid, history, leases, lines
from ...rules.chain_records import Outcome
from ...rules.outcomes import Ending
from ...rules.records import Record
from ...rules.units import MILLISECOND
from ...rules.waits import BACKEND, THREAD, Waits
from ..chains import successors
from ..chains.sender import Sender
from ..context import Context
from ..fleet import takeover
from ..loops import logger
from ..queue.dispatcher import Dispatcher
from ..queue.passes import QueuedPass
from ..queue.threads import SLICE
from ..waiting import serving
from ..waiting.serving import Watcher
from ..writer import GATHER, Writer
from .claims import Claim, Withdraw
from .deadlines import Deadlines
from .holder_writes import Finish
from .messages import DeliveryClaim, LineClaim, LineFinish
from .passes import ClaimedPass, PassState, RunningPass

_CROWDED_WAIT = 200 * MILLISECOND


class Lifecycle:
    def __init__(
        self,
        context: Context,
        dispatcher: Dispatcher,
        deadlines: Deadlines,
        writer: Writer,
        sender: Sender,
        watcher: Watcher,
    ) -> None:
        self._context, self._clock, self._watcher = context, context.clock, watcher
        self._dispatcher, self._deadlines, self._writer, self._sender = dispatcher, deadlines, writer, sender

    def claim(self, batch: Sequence[QueuedPass], lead: int, patience: int) -> None:
        """Leave each pass claimed, or with the answer why not. That holds even if this raises."""
        context = self._context
        if self._writer.crowded(local.name for local in batch):
            # Passes must not end faster than they can be recorded.
            self._clock.sleep_until(self._clock.now() + _CROWDED_WAIT)
        asked: list[Claim] = []
        try:
            if context.floor is None:
                context.connect()
            now = self._clock.now()
            for local in batch:
                if context.outage.within(now - local.waits.since):
                    # No pass is sent or claimed during an outage, whatever else it seemed to be waiting for.
                    local.waits.cause = BACKEND
                local.waits.turn_to(BACKEND, now)
                if (claim := self._ask(local, lead, patience)) is not None:
                    asked.append(claim)
                    context.running[claim.ticket] = local.wakeup is not None
            context.store.update(asked)
        except BackendError as error:
            context.outage.failed(error)
        finally:
            if claimed := [won for claim in asked if (won := self._answer(claim))]:
                self._deadlines.watch(claimed)
        for claim in asked:
            if claim.unreadable is not None:
                context.report_unreadable(*claim.unreadable)
            elif claim.done and claim.seen is not None and claim.was_eventful():
                self._follow(claim, claim.seen)
        for claim in asked:
            if isinstance(claim, LineClaim) and claim.done and claim.seen:
                self._follow_line(claim, claim.seen)

    def _ask(self, local: QueuedPass, lead: int, patience: int) -> Claim | None:
        if local.wakeup is not None:
            return Claim(self._context, local, lead, patience)
        if local.delivery is not None:
            return DeliveryClaim(self._context, local)
        if (head := serving.peek(self._context, local.name)) is not None:
            return LineClaim(self._context, local, head)
        local.answer = claims.DROP
        return None

    def _follow_line(self, claim: LineClaim, seen: Sequence[Snapshot]) -> None:
        local = claim.local
        if local.answer is claims.START and any(need.limit > 1 for need in claim.needs):
            self._watcher.offer([local.name] if claim.has_more_slots() else [])
            self._watcher.freed(local.actor, (), [snapshot.record for snapshot in seen])
        elif claim.misplaced is not None:
            with suppress(BackendError):
                if (target := serving.move(self._context, claim.head, claim.misplaced)) is not None:
                    local.answer = claims.AGAIN
                    self._watcher.offer([target])

    def _follow(self, claim: Claim, seen: Sequence[Snapshot]) -> None:
        """Tell of what a claim has found on its way: a lost pass, missed occurrences, or a chain that has moved on."""
        for before, after in zip(claim.before, seen, strict=False):
            if takeover.has_news(before, after.record):
                self._sender.later(partial(takeover.report, self._context, before, after.record))
        if retry := successors.overtaken(self._context, claim.keys[0], claim.before[0].chain, seen[0].record.chain):
            self._sender.give_up(retry)
        if claim.successor is not None:
            self._sender.deliver(claim.successor)

    def _answer(self, claim: Claim) -> ClaimedPass | None:
        """Note what came of a claim, and give the pass if it was won."""
        local, seen = claim.local, claim.seen
        if not claim.done or seen is None or (claim.unreadable is None and claim.outlived_a_deletion()):
            local.answer = claims.UNKNOWN
            if claim.taken:
                self._writer.submit(Withdraw(self._context, claim))
                return None
        elif claim.unreadable is not None:
            local.answer = claims.DROP if local.wakeup else claims.Answer(claims.Verdict.WAIT)
        else:
            local.answer = claim.answer
        if local.answer is not claims.START or seen is None:
            self._context.running.pop(claim.ticket, None)
            return None
        now = self._clock.now()
        if local.needs and not self._context.handoff:
            # It has been round the broker meanwhile, so only the lease remembers since when it has waited.
            local.waits = Waits(local.due)
            local.waits.turn_to(local.needs[0].key, leases.waiting_since(claim.before, local.name, now))
        local.waits.turn_to(THREAD, now)
        records = tuple([seen[position].record for position in claim.taken])
        hold, chain = records[0].hold, records[0].chain
        assert hold is not None
        local.starts_at, stored = hold.started, None
        if isinstance(claim, LineClaim) and (waiting := records[-1].waiting) is not None:
            stored, local.waits = claim.head.message, Waits(waiting.since, claim.head.line.lease)
            local.waits.turn_to(THREAD, now)
            if waiting.losses >= lines.MOST_LOSSES:
                logger.error("The message %s is dead-lettered, after %d losses.", stored.message_id, waiting.losses)
                stored.fail()
                stored.stuff_exception(LeaseLost(f"Workers were lost {waiting.losses} times while running it."))
        return ClaimedPass(
            queued=local,
            context=self._context,
            policy=local.policy,
            needs=claim.needs,
            stored=stored,
            keys=tuple([claim.keys[position] for position in claim.taken]),
            records=records,
            hold=hold,
            term=claim.term,
            token=records[0].token,
            chain=chain,
            run=claim.run,
            step_state=chain.marks.get(local.actor, chains.NO_STATE) if chain else chains.NO_STATE,
        )

    def begin(self, queued: QueuedPass) -> RunningPass | None:
        """Make a claimed pass this thread's. None if its claim has gone stale, and it has been given back."""
        local = self._deadlines.passes[queued]
        if local.interrupt is LeaseLost or self._clock.latest() >= leases.trusted_until(local.hold):
            self.give_back(queued)
            return None
        thread, now = threading.current_thread(), self._clock.now()
        running = RunningPass(queued.policy.fan_out_limit, claim=local, thread=thread, started=now, end=self.end)
        local.running, local.state, running.run_trace = running, PassState.RUNNING, queued.run_trace
        current_scope.set(running)
        # An ordinary singleton stays in its sender's trace.
        if telemetry.installed and local.recurring:
            running.open_span, running.outer_span = self._open_span, trace.get_current_span()
        if local.needs and telemetry.installed:
            since = waiting.since if (waiting := local.records[-1].waiting) else queued.due
            telemetry.waited(queued.actor, local.needs[0].label, max(now - since, 0))
        return running

    def _open_span(self, running: RunningPass) -> None:
        local, queued, running.open_span = running.claim, running.claim.queued, None
        run, chain = local.run, local.chain
        parent = telemetry.opened_since(running.outer_span)
        if run is not None and chain is not None and chain.spec.sequence:
            running.run_trace = run.trace or telemetry.start_run(chain.name, parent)
        before = chain.last if chain else None
        running.span = telemetry.start_pass(
            local.title,
            local.policy.label,
            local.hold,
            local.token,
            max(running.started - run.due, 0) if run else 0,
            run.missed if run else 0,
            before,
            parent or running.run_trace,
        )
        running.trace = telemetry.dump_context(running.span)
        queued.waits.turn_to(THREAD, running.started)
        telemetry.explain_start(running.span, local.policy.label, local.hold, queued.waits.spent, queued.due, before)

    def end(self, running: RunningPass) -> None:
        """End this thread's pass. A stray interrupt on the way leaves the rest to a second call."""
        local = running.claim
        if local.state is not PassState.RUNNING:
            return
        if running.shared:
            running.close()
        outcome, error, now = running.outcome or Outcome.SKIPPED, running.error, self._clock.now()
        if (local.interrupt is LeaseLost and outcome is not Outcome.SUCCEEDED) or isinstance(error, Shutdown):
            outcome = Outcome.LOST
        elif local.interrupt is PassCancelled and outcome is Outcome.FAILED:
            outcome = Outcome.CANCELLED
        retried = running.retry_at is not None and local.interrupt is not PassCancelled
        retry_in = max((running.retry_at or 0) - now, 0) if retried else None
        if running.open_span is not None:
            running.open_span(running)
        described = (history.describe(error), history.format_traceback(error)) if error else ("", "")
        shut_down = isinstance(error, Shutdown)
        ending = Ending(
            outcome, running.started, now, described[0], retry_in, running.next_pass, described[1], shut_down
        )
        running.error_type = history.error_type(error) if error else ""
        self._finish(local, ending, self._shares(running, now))
        current_scope.set(None)
        running.error = running.message = running.body = running.end = None
        if running.trace:
            telemetry.end_pass(running.span, outcome, error, running.span_ends)
        if local.interrupt is LeaseLost:
            telemetry.lease_lost(local.policy.label, local.queued.actor)
            logger.warning("A pass of %r could not keep its lease, and was interrupted.", local.title)

    def _shares(self, running: RunningPass, now: int) -> float | None:
        queued, chain = running.claim.queued, running.claim.chain
        if not self._sender.keeps or running.claim.needs or chain is None:
            return None
        since_due = now - max(queued.ready_at, queued.due)
        period = grid.period(chains.schedule(chain)) if since_due > SLICE else None
        return self._dispatcher.sharing.share(now - running.started, now, since_due, period)

    def give_back(self, queued: QueuedPass) -> None:
        """Undo the claim of a pass that hasn't begun. This process is behind, so others may have its successor."""
        self._sender.skip(queued.message)
        self._finish(self._deadlines.passes[queued], None, 0 if self._sender.keeps else None)

    def abandon(self, running: RunningPass) -> None:
        """The thread of a running pass has died."""
        self._finish(running.claim, Ending(Outcome.LOST, running.started, self._clock.now(), "its thread died"), None)

    def offer(self, local: QueuedPass) -> None:
        """Take in a successor or a message from the broker."""
        offered = self._dispatcher.offer(local)
        if local.wakeup is None:
            return
        if not offered:
            self._writer.submit(successors.give_up(local.wakeup))
        elif local.timer is not None and not local.needs and not successors.is_cached(self._context, local):
            self._writer.submit(successors.look_up(local))

    def drain(self) -> None:
        """Pass on every successor and unstarted claim. Waiting messages go back with their consumers."""
        waiting, claimed = self._dispatcher.drain()
        for local in waiting:
            assert local.wakeup is not None
            self._writer.submit(successors.give_up(local.wakeup))
        for local in claimed:
            self.give_back(local)

    def _finish(self, local: ClaimedPass, ending: Ending | None, share: float | None) -> None:
        local.state, settled = PassState.ENDED, local.running is not None and local.running.settled
        self._deadlines.passes.pop(local.queued, None)
        if local.stored is None:
            self._writer.submit(Finish(local, ending, share, self._recorded), within=self._may_wait(local))
        else:
            self._writer.submit(LineFinish(local, ending, settled, self._recorded), within=0)

    def _may_wait(self, local: ClaimedPass) -> int:
        """How long an outcome may wait to be written with others. Not at all if anything is waiting for it."""
        chain = local.chain
        if chain is not None and (chain.spec.sequence or len(chain.cursors) > 1):
            return 0
        if not local.needs:
            return GATHER
        awaited = any(record.waiters for record in local.records) or self._dispatcher.queue.lines.awaited(local.needs)
        return 0 if awaited else GATHER // 4

    def _recorded(self, finish: Finish) -> None:
        if finish.wait and finish.unreadable is None:
            return self._writer.defer(finish, finish.wait)
        local, successor = finish.local, finish.successor
        # The two refer to each other, and would otherwise wait for the garbage collector.
        queued, running, local.running = local.queued, local.running, None
        self._context.running.pop(local.hold.ticket, None)
        if queued.needs and queued.queued:
            self._dispatcher.recorded(queued, again=finish.ending is None and queued.delivery is not None)
        if finish.ending is not None:
            # A stub broker's message keeps its exception, which leads back here in a cycle that nothing would collect.
            queued.delivery = queued.message = None
        if finish.unreadable is not None:
            return self._context.report_unreadable(*finish.unreadable)
        if finish.seen and (local.needs or self._watcher.known):
            self._offer_lines(local, [snapshot.record for snapshot in finish.seen])
        if successor is not None:
            self._sender.deliver(successor, revived=queued.copy > 1, shared=finish.share is not None)
        if finish.recorded is not None and local.chain is not None and running is not None:
            telemetry.written(self._context.broker, local.chain, finish.recorded, running.error_type)
        return None

    def _offer_lines(self, local: ClaimedPass, records: list[Record]) -> None:
        if local.stored is not None and records[-1].line is None:
            self._watcher.emptied(local.queued.name)
        elif local.stored is not None:
            self._watcher.offer([local.queued.name])
        self._watcher.freed(local.queued.actor, local.needs, records)

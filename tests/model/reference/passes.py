"""Which passes may begin, and what follows from how they end."""

from copy import deepcopy
from datetime import timedelta

from .ledger import Ledger
from .runs import Broken, Owed, Run, Step, require

RETRY_DELAY = timedelta(minutes=100)
MAKE_UPS = 3


class Passes(Ledger):
    def begin(self, cause, step, scheduled_at, attempt, state, last_success_at, argument):
        what = f"The {cause} pass of {step} for {scheduled_at}, at {self.now},"
        require(self.running is None, f"{what} overlaps another.")
        fitting = [
            run
            for run in self._waiting()
            if run.cause == cause and scheduled_at in run.shown and self._fits(run, step)
            if attempt == (len(run.attempts) + 1 if step == run.step else 1)
        ]
        if scheduled_at - self.terms.offset in self.owed:
            fitting = [run for run in fitting if run.required or run.kind != "next_in" or run.begun]
        if not fitting and cause == "schedule":
            require(attempt == 1, f"{what} is attempt {attempt} at nothing that is to be tried again.")
            fitting = [self._begin_occurrence(scheduled_at - self.terms.offset, what)]
        require(fitting, f"{what} was not asked for.")
        # Requests for one occurrence look alike, so this may be the pass of any of them.
        others = [deepcopy((self, run)) for run in fitting[1:]]
        twins = []
        for chain, run in others:
            try:
                chain._start(run, step, what, state, last_success_at, argument)
                twins.append(chain)
            except Broken:
                continue
        self._start(fitting[0], step, what, state, last_success_at, argument)
        return twins

    def _begin_occurrence(self, occurrence, what):
        require(occurrence in self.owed, f"{what} is for no occurrence that is owed.")
        require(self.owed[occurrence] is not Owed.MISSED, f"{what} should have been missed.")
        ahead = [run for run in self.runs if run.scheduled and run.required]
        require(not ahead or self._one_off(occurrence), f"{what} is out of turn.")
        earlier = [self.owed.pop(each) for each in sorted(self.owed) if each <= occurrence][:-1]
        require(self.terms.catch_up != "all" or Owed.MUST not in earlier, f"{what} passed over an occurrence.")
        shown = occurrence + self.terms.offset
        self.runs = [run for run in self.runs if not (run.scheduled and run.begun and not run.required)]
        for run in self.runs:
            run.required &= not run.scheduled
        self.runs.append(run := Run("schedule", occurrence, {shown}, not_before=shown))
        self.begun.append(occurrence)
        if self.override and self.override.once == occurrence and self.moves:
            self.moved.add(self.moves)
        return run

    def _start(self, run, step, what, state, last_success_at, argument):
        require(self._free(run), f"{what} ran while it was {'paused' if self.terms.enabled else 'switched off'}.")
        require(self._fits(run, step), f"{what} is out of order.")
        require((run.not_before or self.now) <= self.now or run.step not in (None, step), f"{what} is early.")
        require(argument == self.terms.argument, f"{what} has old arguments.")
        known = self.steps.setdefault(step, Step())
        require(state == known.passes, f"{what} has the state {state}, not {known.passes}.")
        require(last_success_at in known.succeeded_at, f"{what} has the wrong last success, {last_success_at}.")
        self.occurrences.update(dict.fromkeys(run.shown, run.occurrence))
        if run.kind != "trigger":
            self.latest = max(run.occurrence, self.latest or run.occurrence)
        known.passes, known.succeeded_at = known.passes + 1, {last_success_at}
        if self.owed.get(self.declared.phase) is Owed.MISSED and not self._held:
            self._restart_delay(self.now)
        if run.kind == "next_in" and not run.begun:
            self._resume_after(run)
        if run.scheduled:
            self.last_active = self.now
        if step != run.step:
            left = self._steps_left(run)
            run.done.update((each, "left out") for each in left[: left.index(step)] if each in run.optional)
            run.step, run.attempts = step, []
        run.begun = run.required = True
        run.optional.discard(step)
        self.running, self.started = run, self.now

    def _resume_after(self, run):
        """A pass that `next_in` asked for stands in for the occurrences before it, other than a backlog."""
        for each in [each for each in self.owed if each + self.terms.offset <= run.occurrence]:
            if self._one_off(each):
                continue
            if self.terms.catch_up != "all" and run.required:
                del self.owed[each]
            elif each > run.asked_at - self.terms.offset:
                self._doubt([each])

    def end(self, outcome, next_in, ended=None):
        """`outcome` is "succeeded", "failed", "cancelled", "crashed" or "interrupted"."""
        run, self.running = self.running, None
        if run is None:
            return []  # It was a pass of a chain that has been removed.
        self._judge_health(run, outcome)
        run.attempts.append(outcome)
        if run.scheduled:
            self.last_active = self.now
            self._restart_delay(ended or self.now)
            run.expires = self._expiry(run)
        if run not in self._waiting():
            if run.kind == "backfill":
                self._count(run, outcome)
            return []
        if not self._goes_again(run, outcome):
            self._go_on(run, outcome, next_in)
        elif not run.required:
            twin, its_run = deepcopy((self, run))
            its_run.required = True
            twin._go_on(its_run, outcome, next_in)
            return [twin]
        return []

    def _go_on(self, run, outcome, next_in):
        """The step has had its last attempt."""
        step = run.step
        run.done[step], run.step, run.attempts, run.not_before = outcome, None, [], None
        if run.kind in ("rerun", "backfill"):
            self._satisfy(run)
        stops = outcome != "succeeded" and self.terms.stop_on_failure
        if run.occurrence in self.stopped:
            # Another pass for that occurrence may have finished its run.
            self.stopped[run.occurrence] = self.stopped[run.occurrence][0], False
        if stops and self._steps_left(run):
            self.stopped[run.occurrence] = step, run.kind == "schedule" and outcome == "failed"
        if stops or not self._steps_left(run):
            self._finish(run)
        if next_in is not None and run.kind in ("schedule", "next_in", "trigger"):
            self._ask_next(run, self.now + next_in)
        self._catch_up()

    def _expiry(self, run):
        """When the next occurrence is due, or would be but for `ends_at`."""
        since = run.occurrence - self.terms.offset if run.kind == "next_in" else run.occurrence
        following = [each for each in self.owed if each > since or run.begun]
        following = following or [self._next(max(since, self.edited - self.terms.offset), bounded=False)]
        return following[0] and min(following) + self.terms.offset

    def _goes_again(self, run, outcome):
        allowed = self.terms.max_retries
        if outcome in ("crashed", "interrupted"):
            run.not_before = None
            if run.moved:
                self._overtake(run)
            return allowed and run.attempts.count("crashed") <= MAKE_UPS
        if outcome != "failed" or not run.scheduled or run.moved or run.attempts.count("failed") > allowed:
            return False
        run.not_before = self.now + RETRY_DELAY
        # A worker may give up a retry by the schedule that its pass began with.
        ended = self.terms.ends_at and self.terms.ends_at <= run.not_before and self.edited > run.occurrence
        if ended or self.edited >= self.started or self._next_in():
            self._overtake(run)
            return True
        if run.expires is not None and run.not_before >= run.expires:
            if set(self.owed.values()) <= {Owed.MUST} and run.not_before > run.expires:
                return False
            self._overtake(run)
        return True

    def _finish(self, run):
        self._close(run)
        if run.answer and run.begun:
            self.ended.append(run)
        if run.scheduled:
            self.sound = [run.done.get(step) for step in self.terms.steps] == ["succeeded"] * len(self.terms.steps)
        if run.kind == "backfill":
            self._count(run, "succeeded" if set(run.done.values()) <= {"succeeded"} else "failed")
        self._lapse()

    def _count(self, run, outcome):
        if run.backfill is self.backfill:
            self.backfill.done += 1
            self.backfill.failed += outcome != "succeeded"

    def _satisfy(self, rerun):
        """A rerun that succeeds takes the place of the schedule's run. A run that has begun leaves out its steps."""
        occurrence, good = rerun.occurrence, {step for step, outcome in rerun.done.items() if outcome == "succeeded"}
        whole = good >= set(self.terms.steps)
        if good:
            self.doubtful.add(occurrence)
        for run in [run for run in self.runs if run.scheduled and run.begun and run.occurrence == occurrence]:
            run.done.update(dict.fromkeys(good, "succeeded"))
            if not self._steps_left(run):
                self._finish(run)
            elif run.step in good:
                run.step, run.attempts, run.not_before = None, [], None
        if whole and occurrence in self.owed:
            del self.owed[occurrence]
            self.satisfied.add(occurrence)
            if self.declared.fixed_delay and occurrence == self.declared.phase:
                self._restart_delay(occurrence + self.terms.offset)
            if self.terms.catch_up == "skip":
                self.owed.update(dict.fromkeys(self.owed, Owed.MAY))

    def _ask_next(self, asker, when):
        for run in self.runs:
            run.required &= not run.scheduled or run is asker
        self.runs = [run for run in self.runs if run not in self._next_in()]
        run = Run("next_in", when, {when}, not_before=when, required=self.terms.allow(when))
        run.asked_at, run.expires = self.now, self._expiry(run)
        self.runs.append(run)

    def _judge_health(self, run, outcome):
        step, good = self.steps[run.step], outcome == "succeeded"
        older = step.occurrence is not None and run.occurrence < step.occurrence
        past = run.kind in ("rerun", "backfill")
        latest = not past or run.occurrence == step.occurrence == self.latest
        if good and not (older and past):
            step.succeeded_at = {self.started, *(() if latest else step.succeeded_at)}
        if good and run.kind != "trigger":
            self.went_well.add(run.occurrence)
        if run.scheduled:
            step.occurrence = max(run.occurrence, step.occurrence or run.occurrence)
            known = not older and (
                outcome in ("succeeded", "failed") or (outcome, step.failing) == ("cancelled", False)
            )
            step.failing = outcome == "failed" if known else None
        elif not older and good:
            step.failing = False if latest or step.failing is False else None
        elif not older and not step.failing:
            step.failing = None

"""What operators do to a chain, and what they must then see."""

from copy import deepcopy
from datetime import timedelta

from .deploys import Deploys
from .runs import Backfill, Owed, Run, Step, require
from .terms import INSTANT, Timetable

LONGEST_JITTER = timedelta(hours=1)
LOST = {"crashed": "lost", "interrupted": "lost"}


class Chain(Deploys):
    """Each public method is an event. Those that give a list give the other chains that this may now be."""

    # Operators

    def pause(self):
        self.paused, others = True, []
        if self.backfill and self.backfill.in_pause:
            # Pausing again may be the same pause, or a new one.
            others.append(deepcopy(self))
            self.backfill.in_pause = False
        return others

    def resume(self):
        was_held, self.paused = self._held, False
        if self.backfill:
            self.backfill.in_pause = False
        if was_held and not self._held:
            self._release()

    def trigger(self, step, at, answer):
        """`at` is the time asked for, if any. The answer is None for a refusal."""
        if answer is None:
            usual = self._usual()
            known = at and usual.has(at - self.terms.offset) and self.terms.allow(at - self.terms.offset)
            require(at and not (known and not usual.fixed_delay), f"The trigger for {at} was refused.")
            return []
        kind, shown = "rerun" if at else "trigger", answer.occurrence
        occurrence = self.occurrences.get(shown, shown - self.terms.offset) if at else shown
        require(abs(shown - at) < LONGEST_JITTER if at else shown <= self.now, f"The trigger is for {shown}.")
        run = Run(kind, occurrence, {shown}, step, named=step, answer=answer)
        for other in self.runs:
            alike = (other.kind, other.named) == (kind, step) and (not at or other.occurrence == occurrence)
            if alike and not other.begun and other.required:
                require(shown in other.shown, "Asking again before the run starts added another.")
                return []
            if other.cause == "trigger" and shown in other.shown and other is not self.running:
                run.required &= other.named != step
        self.runs.append(run)
        stopped_at, certain = self.stopped.get(occurrence, (None, False))
        if not at or step is None or step != stopped_at or step not in self.terms.steps:
            return []
        alone = deepcopy(self)
        run.only, run.done = None, dict.fromkeys(self.terms.steps[: self.terms.steps.index(step)], "earlier")
        run.optional = set() if certain else set(self.terms.steps) - {step}
        self.stopped[occurrence] = step, False
        return [] if certain else [alone]

    def start_backfill(self, step, start, end, planned):
        """`planned` are the occurrences in the answer, or None for a refusal."""
        usual, terms = self._usual(), self.terms
        expected = list(filter(terms.allow, usual.between(*(at - terms.offset - INSTANT for at in (start, end)))))
        busy = self.backfill is not None and self.backfill.waiting
        if planned is None:
            busy = busy or (self.running and self.running.kind == "backfill")
            require(busy or usual.fixed_delay or not expected, f"The backfill of {expected} was refused.")
            return
        require(not (busy and self.backfill.exact), "A second backfill was accepted.")
        occurrences = [each - terms.offset for each in planned]
        require(occurrences == expected, f"The backfill is of {planned}, not {expected}.")
        runs = [Run("backfill", each, {each + terms.offset}, step) for each in occurrences]
        self.backfill = Backfill(runs, len(runs), self.paused)
        for run in runs:
            run.backfill = self.backfill

    def cancel_backfill(self, answer):
        backfill = self.backfill
        if backfill is None or backfill.exact:
            require(answer == bool(backfill and backfill.waiting), f"Cancelling the backfill gave {answer}.")
        if answer:
            # A run that is cut short between its steps is neither done nor not done.
            backfill.exact &= len(self.terms.steps) == 1 or not any(run.begun for run in backfill.waiting)
            backfill.waiting = []

    def reschedule(self, text, accepted):
        timetable = Timetable(text)
        if not accepted:
            first = timetable.once or self.terms.ends_at or self.now + timedelta(days=1)
            spent = first in self.satisfied | self.moved | self.doubtful | self.went_well
            require(first < self.now or spent or not self.terms.allow(first), f"The override {text!r} was refused.")
            return []
        if self.override and self.override.text == text:
            return []
        self._reconsider()
        self._move_one_off()
        if self.override and self.override.once:
            self._doubt(list(self.owed))
        self.first_overridden = self.first_overridden if self.override else self.now
        self.override, self.overridden_at, self.moves = timetable, self.now, self.declared.once
        return self._change_timetable(self.terms)

    def end_override(self):
        if self.override is None:
            return
        self._move_one_off()
        self.override, missed = None, Owed.MISSED in self.owed.values() or Owed.MAY in self.owed.values()
        self.owed.clear()
        self.sound &= not missed
        once, last = self.declared.once, max(self.begun, default=None)
        if once:
            if once in self.begun and once not in self.went_well:
                self.begun.remove(once)
                self.doubtful.add(once)
            self._owe(once - INSTANT, self.now, Owed.MUST)
            if missed or max(self.last_active or self.missed_at, self.missed_at) >= min(once, self.first_overridden):
                self.doubtful.add(once)
                self._doubt(list(self.owed))
        else:
            since = max(self.declared_since, self.last_active or self.missed_at, self.missed_at, self.overridden_at)
            since = self.now if missed else since
            self._owe(
                min(last or since, self.declared_since, self.first_overridden) - self.terms.offset - INSTANT,
                since,
                Owed.MAY,
            )
            self._owe(since, self.now, Owed.MUST)
            self.owed = {each: owed for each, owed in self.owed.items() if last is None or each > last}
        self._unsettle()

    # What the product reports

    def wait(self, outcome_of):
        """`outcome_of` gives what `wait` says of a triggered run, or None if that has not ended."""
        for run in self.runs:
            require(not (run.answer and run.required and outcome_of(run.answer)), "A trigger ended without its pass.")
        while self.ended:
            run = self.ended.pop()
            outcomes = {LOST.get(outcome, outcome) for outcome in run.done.values()}
            worst = next(each for each in ("failed", "lost", "cancelled", "succeeded") if each in outcomes)
            require(outcome_of(run.answer) == worst, f"The trigger for {run.occurrence} was not said to have {worst}.")

    def show(self, status, name):
        terms, backfill = self.terms, self.backfill
        require(status.name == name or not self.up, f"It is called {status.name}.")
        if self.up and self.running is None:
            require((status.state == "paused") == self._held or self._waiting(), f"Its state is {status.state}.")
        if not (self.override and self.override.once) and terms.ends_at is None and not self.declared.once:
            require((status.override is None) == (self.override is None), f"Its override is {status.override}.")
        require(status.passes >= sum(step.passes for step in self.steps.values()) - 1, "It has forgotten passes.")
        failing = {self.steps.get(step, Step()).failing for step in terms.steps}
        if self.up and (True in failing or None not in failing):
            require(status.failing == (True in failing), f"It shows failing={status.failing}.")
        require((status.backfill is None) == (backfill is None), f"Its backfill is {status.backfill}.")
        if backfill and backfill.exact and self.up:
            held = "paused" if backfill.waiting and not self._free(backfill.waiting[0]) else "running"
            state = held if backfill.waiting else "finished" if backfill.done == backfill.total else "cancelled"
            shown = status.backfill.state, status.backfill.done, status.backfill.failed, status.backfill.total
            expected = state, backfill.done, backfill.failed, backfill.total
            require(shown == expected, f"Its backfill shows {shown}, not {expected}.")
        if self.up and not (self._held or self.owed or self._waiting() or self.running):
            following = self._next(self.now)
            if following not in self.doubtful | self.satisfied:
                following = following and following + terms.offset
                require(status.next_at == following, f"Its next pass is at {status.next_at}, not {following}.")
            stale = "stale" in status.problems
            require(not (stale and self.sound and failing == {False}), "It is stale, though its last run went well.")
            neglected = True in failing and self.now - self.quiet_since > timedelta(hours=1)
            require(stale or not neglected or self._usual().once, "It is not stale, though its last run failed.")

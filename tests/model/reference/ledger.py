"""What a chain owes as time passes, and which of it must have started."""

from dataclasses import replace
from datetime import timedelta

from .runs import Owed, require
from .terms import INSTANT, Timetable

#: How late a pass may start on an idle fleet.
SLACK = timedelta(seconds=10)
ONE_OFF_LATENESS = timedelta(days=7)


class Ledger:
    def __init__(self, now, terms, up):
        #: The time, that of the last event, and when the last pass began.
        self.now = self.quiet_since = self.started = now
        #: When the declared schedule began, when the override did, and when the first of an unbroken series did.
        self.declared_since = self.overridden_at = self.first_overridden = now
        #: When the timetable last changed in any way.
        self.edited = now - INSTANT
        self.terms, self.up, self.paused = terms, up, False
        self.declared = Timetable(terms.schedule)
        if self.declared.period:
            start = terms.starts_at or now
            self.declared = Timetable(terms.schedule, max(start, now) if self.declared.fixed_delay else start)
        #: The override, and the one-off that was declared when it was made.
        self.override = self.moves = None
        #: The occurrences that have fallen and not begun, the runs that are asked for or begun, and the one at work.
        self.owed, self.runs, self.running, self.backfill = {}, [], None, None
        self.steps = {}
        #: Triggered runs that have ended since the last look, and whether the schedule's last run was all successes.
        self.ended, self.sound = [], False
        #: The occurrences that the schedule has begun, when it was last at work, and when it last missed one.
        self.begun, self.last_active, self.missed_at = [], None, now - INSTANT
        #: Occurrences that the schedule must leave out, those that it may, and those that have had a good pass.
        self.satisfied, self.doubtful, self.went_well = set(), set(), set()
        #: The times of one-offs whose moved runs have begun, which no one-off may run.
        self.moved = set()
        #: The step at which each occurrence's run last stopped, and whether that was the schedule's run.
        self.stopped = {}
        #: The occurrence behind each `scheduled_at` so far, and the latest of them but for plain triggers.
        self.occurrences, self.latest = {}, None
        self._owe(now - terms.offset - INSTANT, now, Owed.MAY)
        if self.declared.once or self.declared.phase == now:
            self._owe(now - ONE_OFF_LATENESS if self.declared.once else now - INSTANT, now, Owed.MUST)

    # Time

    def reach(self, now):
        """Nothing has happened since the last event. Whatever had to start meanwhile is late."""
        moment = self.quiet_since
        while self.up and self.running is None and moment is not None and moment + SLACK < now:
            self._fall(moment + SLACK)
            self._expect_nothing(moment)
            moment = min((at for at in self._times_due() if at > moment), default=None)
        self._fall(now)

    def stir(self):
        self.quiet_since = self.now

    def _times_due(self):
        upcoming = [*self.owed, *filter(None, [self._next(self.now)])]
        return [each + self.terms.offset for each in upcoming] + [run.not_before for run in self.runs if run.not_before]

    def _expect_nothing(self, moment):
        for run in [run for run in self._waiting() if self._free(run) and (run.not_before or moment) <= moment]:
            if not run.begun and self._under_way():
                continue
            if run in self._next_in() and not self.terms.allow(run.occurrence):
                continue
            needed = set(self._steps_left(run)) - run.optional
            require(not (run.required and needed), f"The {run.kind} for {run.occurrence} did not run at {moment}.")
            self.sound &= not run.scheduled
            self._close(run)
        for occurrence in [each for each in self.owed if each + self.terms.offset <= moment and not self._held]:
            waiting = any(run.required or run.occurrence >= occurrence for run in self._next_in())
            if not (waiting and not self._one_off(occurrence)) and not self._under_way():
                require(self.owed.pop(occurrence) is not Owed.MUST, f"{occurrence} did not run at {moment}.")
                self.missed_at, self.sound = moment, False
                if self.declared.phase and self.declared.phase <= occurrence:
                    self._restart_delay(moment)
        self._lapse()

    def _fall(self, now):
        if now > self.now:
            self._owe(self.now, now, Owed.MUST)
            self.now = now
        self._catch_up()

    def _next(self, moment, bounded=True):
        """The next occurrence. An override of one run is followed by the declared schedule."""
        start = max(moment, (self.terms.starts_at or moment) - INSTANT)
        moved = self.override and self.override.once
        if not moved:
            occurrence = (self.override or self.declared).after(start)
        elif moment < moved and self.terms.allow(moved):
            occurrence = moved
        else:
            once = self.declared.once
            replaced = once and (once == self.moves or once <= moved) and moved not in self.begun
            occurrence = None if replaced else self.declared.after(max(start, moved))
        if occurrence in self.satisfied or (occurrence in self.moved and self._one_off(occurrence)):
            return self._next(occurrence, bounded)
        return occurrence if occurrence and (not bounded or self.terms.allow(occurrence)) else None

    def _owe(self, start, end, owed):
        while (start := self._next(start)) and start <= end:
            if start not in self.begun and start not in self.satisfied:
                doubtful = start in self.doubtful or (self.begun and start < max(self.begun))
                self.owed[start] = Owed.MAY if doubtful else owed

    def _catch_up(self):
        terms, now, owed = self.terms, self.now, self.owed
        due = sorted(each for each in owed if each + terms.offset <= now)
        limit = terms.max_lateness or ((self.override or self.declared).once and ONE_OFF_LATENESS)
        for run in self.runs:
            if run.scheduled and run is not self.running and run.expires and run.expires <= now + SLACK:
                self._overtake(run)
            if run.kind == "next_in" and not run.begun:
                run.required &= not (limit and now + SLACK > run.occurrence + limit)
        if any(not run.required for run in self._next_in()):
            self._doubt(each for each in owed if each <= self._next_in()[0].occurrence and not self._one_off(each))
        for each in due if limit else ():
            if now - each - terms.offset > limit:
                owed[each] = Owed.MISSED
        sure = [each for each in due if owed[each] is Owed.MUST]
        # Past `ends_at`, an occurrence that would have been due may count for `catch_up`.
        ended = due and (self._next(due[-1], bounded=False) or now + SLACK) + terms.offset <= now
        if self.override and self.override.once in due[:-1]:
            # A moved run may still have its pass, beside the declared occurrences that have fallen since.
            self._doubt(due[:1] if terms.catch_up == "once" else due if terms.catch_up == "skip" else ())
            sure = [each for each in sure if each != self.override.once and owed[each] is Owed.MUST]
            due.remove(self.override.once)
        if terms.catch_up == "once" and sure:
            owed.update((each, Owed.MISSED) for each in due if each < sure[-1])
        elif terms.catch_up == "skip" and len(sure) > 1:
            owed.update((each, Owed.MISSED) for each in due if each <= sure[-1])
        elif terms.catch_up == "skip" and (
            len(due) > 1 or ended or any(r.scheduled and not r.required for r in self.runs)
        ):
            self._doubt(sure)

    def _overtake(self, run):
        """The next occurrence is due. A sequence that is only between steps goes on."""
        if run.attempts or not run.begun or self._held or not self.up:
            run.required = False
            run.optional.add(run.step)

    def _doubt(self, occurrences):
        self.owed.update({each: Owed.MAY for each in occurrences if self.owed[each] is Owed.MUST})

    def _lapse(self):
        moved = self.override and self.override.once
        unfinished = [*self.owed, *(run.occurrence for run in self.runs if run.kind == "schedule")]
        if moved and moved <= self.now and moved not in unfinished and (self.terms.allow(moved) or moved in self.begun):
            self.override, self.declared_since = None, moved
            if moved not in self.begun:
                self.doubtful.update(filter(None, [self.declared.once, self.moves]))

    def _restart_delay(self, moment):
        if self.declared.fixed_delay:
            self.owed.pop(self.declared.phase, None)
            phase = max(moment + self.declared.period - self.terms.offset, self.declared_since)
            self.declared = replace(self.declared, phase=max(phase, self.terms.starts_at or phase))
            self._owe(moment - INSTANT, self.now, Owed.MUST) if self._usual() is self.declared else None

    # What may run

    @property
    def _held(self):
        return self.paused or not self.terms.enabled

    def _free(self, run):
        if run.kind == "backfill":
            return self.terms.enabled and (not self.paused or self.backfill.in_pause)
        return not self._held if run.scheduled else self.terms.enabled

    def _under_way(self):
        """Whether a sequence's run is waiting for the retry of a step. Other runs may wait for it."""
        retrying = [run for run in self.runs if run.attempts and run.not_before and self._free(run)]
        return self.terms.steps != ("job",) and any(run.not_before >= self.now - SLACK for run in retrying)

    def _one_off(self, occurrence):
        return occurrence == (self.override or self.declared).once

    def _waiting(self):
        return self.runs + (self.backfill.waiting[:1] if self.backfill else [])

    def _next_in(self):
        return [run for run in self.runs if run.kind == "next_in" and not run.begun]

    def _steps_left(self, run):
        return [step for step in self.terms.steps if step not in run.done and run.only in (None, step)]

    def _fits(self, run, step):
        """Whether this step may be the run's next."""
        left = self._steps_left(run)
        return step in left and (step == run.step or set(left[: left.index(step)]) <= run.optional)

    def _close(self, run):
        if run in self.runs:
            self.runs.remove(run)
        elif self.backfill and run in self.backfill.waiting:
            self.backfill.waiting.remove(run)

    def _usual(self):
        """The schedule that past occurrences belong to."""
        return self.override if self.override and not self.override.once else self.declared

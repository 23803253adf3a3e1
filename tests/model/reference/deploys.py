"""What a new declaration, or a change of timetable, does to what is owed."""

from copy import deepcopy
from dataclasses import replace
from itertools import product

from .passes import Passes
from .runs import Owed
from .terms import INSTANT, Timetable

#: A one-off for a time before this many unbroken runs of successes is missed. Each success may be such a run.
REMEMBERED = 16


class Deploys(Passes):
    def serve(self, up):
        self.up = up

    def declare(self, terms):
        before, self.terms = self.terms, terms
        if terms == before:
            return []
        self._reconsider()
        for run in self.runs + (self.backfill.waiting if self.backfill else []):
            if run.kind in ("schedule", "rerun", "backfill"):
                run.shown.add(run.occurrence + terms.offset)
            if run.only not in (None, *terms.steps):
                self._close(run)
            if run.kind == "backfill" and terms.steps != before.steps:
                self.backfill.exact = False
            if run.step is not None and run.step not in terms.steps and run is not self.running:
                run.not_before = None
        if terms.steps != before.steps:
            self.stopped = {occurrence: (step, False) for occurrence, (step, _) in self.stopped.items()}
        if terms.enabled and not before.enabled and not self.paused:
            self._release()
        if terms.schedule != before.schedule:
            return self._edit(before)
        if (terms.starts_at, terms.ends_at, terms.offset) != (before.starts_at, before.ends_at, before.offset):
            return self._change_timetable(before)
        return []

    def _reconsider(self):
        """What was to be missed may have been by now, or may run after all under the new terms."""
        self.sound &= Owed.MISSED not in self.owed.values()
        self.owed.update({each: Owed.MAY for each, owed in self.owed.items() if owed is Owed.MISSED})

    def _edit(self, before):
        if not self.override:
            self._move_one_off()
        self.declared, self.declared_since = Timetable(self.terms.schedule), self.now
        others, once = self._change_timetable(before), self.declared.once
        if (
            once
            and once <= self.now
            and self.terms.allow(once)
            and (not self.override or self.override.once in self.begun)
        ):
            if once in self.satisfied | self.moved:
                self.owed[once] = Owed.MAY
            elif once not in self.went_well:
                self.owed[once] = Owed.MAY if self.running else Owed.MUST
            elif len(self.terms.steps) > 1:
                self.owed[once] = Owed.MAY
            elif len(self.went_well) > REMEMBERED:
                self.owed[once] = Owed.MISSED
            self._unsettle()
        return others

    def _move_one_off(self):
        """Its pending retry is dropped, though a sequence may finish its run. No schedule need go back for it."""
        self._doubt([each for each in self.owed if self._one_off(each) and self.latest and each <= self.latest])
        for run in [run for run in self.runs if run.kind == "schedule" and self._one_off(run.occurrence)]:
            run.moved = True
            if run is not self.running and run.attempts[-1:] == ["failed"] and self.terms.steps == ("job",):
                self._close(run)
            elif run is not self.running and run.attempts:
                self._overtake(run)

    def _change_timetable(self, before):
        """Gives a twin for each other phase that an interval may now have."""
        timetables = list(product(self._phased(self.declared, before), self._phased(self.override, before)))
        chains = [self, *(deepcopy(self) for _ in timetables[1:])]
        for chain, (chain.declared, chain.override) in zip(chains, timetables, strict=True):
            chain._keep_what_both_have()
        return chains[1:]

    def _phased(self, timetable, before):
        """A new interval counts from the last occurrence, from `starts_at` or from now. An old one keeps its phase."""
        terms = self.terms
        if timetable is None or not timetable.period:
            return [timetable]
        phases = [timetable.phase]
        starting = (
            terms.starts_at != before.starts_at and max(filter(None, [terms.starts_at, before.starts_at])) > self.now
        )
        rebounded = (terms.starts_at, terms.ends_at) != (before.starts_at, before.ends_at)
        if (
            timetable.phase is None
            or starting
            or (rebounded and (timetable.fixed_delay or (terms.starts_at or self.now) > self.now))
        ):
            last = filter(None, [*self.begun[-1:], self.last_active, self.latest])
            phases += [self.now, terms.starts_at, *(each + timetable.period for each in last)]
        if timetable.phase and timetable.fixed_delay:
            phases.append(timetable.phase + before.offset - terms.offset)
        return [replace(timetable, phase=phase) for phase in dict.fromkeys(filter(None, phases))]

    def _keep_what_both_have(self):
        """Of the occurrences that are overdue, only those that the new schedule has too are still owed."""
        before, self.owed = self.owed, {}
        timetable = self.override or self.declared
        earliest = min([*before, self.now - self.terms.offset, timetable.once or self.now])
        if timetable.phase or timetable.text.startswith("every "):
            earliest = min(earliest, max(self.begun, default=earliest))
        self._owe(earliest - INSTANT, self.now, Owed.MAY)
        self.owed.update({each: owed for each, owed in before.items() if each in self.owed})
        self._unsettle()

    def _unsettle(self):
        """A retry outlasts a new schedule, until that has an occurrence."""
        self.edited = self.now
        for run in self.runs:
            if run.scheduled:
                run.expires = self._expiry(run)
                run.required &= run.begun and (self.terms.allow(run.occurrence) or run is self.running)
                if run is not self.running and run.expires and run.not_before and run.expires <= run.not_before:
                    self._overtake(run)

    def _release(self):
        if self.terms.catch_up == "skip":
            # A fixed delay has no next occurrence to wait for.
            fate = Owed.MAY if self._usual().fixed_delay else Owed.MISSED
            self.owed.update({each: fate for each in self.owed if each + self.terms.offset < self.now})
            for run in self.runs:
                run.required &= not run.scheduled or run is self.running

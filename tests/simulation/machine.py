"""The faults, as rules for Hypothesis to combine. The model checks every start and every write as it happens."""

from functools import partial

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from .releases import CHAINS, DURATIONS, LEASE, RELEASES
from .world import SIZE, World

slots = st.integers(0, SIZE - 1)
#: Requests and replies that a worker gets through before the fault strikes.
steps = st.integers(0, 12)
spans = st.sampled_from([2 * LEASE, LEASE + 2, LEASE - 1, 3])
#: Seconds until the next fault.
gaps = st.sampled_from([4, 9, 1.5, 0.3, 0])


class Faults(RuleBasedStateMachine):
    world = None

    @initialize(seed=st.integers(0, 2**32), gap=gaps)
    def boot(self, seed, gap):
        self.world = World(seed)
        self._run(gap)

    @rule(slot=slots, steps=steps, gap=gaps)
    def crash(self, slot, steps, gap):
        worker = self.world.workers[slot]
        worker.link.after_steps(steps, worker.crash)
        self._run(gap)

    @rule(slot=slots, crash=st.booleans(), gap=gaps)
    def restart(self, slot, crash, gap):
        self.world.replace(slot, crash=crash)
        self._run(gap)

    @rule(release=st.integers(0, len(RELEASES) - 1), count=st.integers(1, SIZE), crash=st.booleans(), gap=gaps)
    def deploy(self, release, count, crash, gap):
        self.world.release = release
        for slot in range(count):
            self.restart(slot, crash, gap)

    @rule(slot=slots, steps=steps, seconds=spans, gap=gaps)
    def freeze(self, slot, steps, seconds, gap):
        worker = self.world.workers[slot]
        worker.link.after_steps(steps, partial(worker.freeze, seconds))
        self._run(gap)

    @rule(chain=st.sampled_from(CHAINS), seconds=spans, gap=gaps)
    def freeze_holder(self, chain, seconds, gap):
        if body := self.world.await_pass(chain):
            body.host.freeze(seconds)
        self._run(gap)

    @rule(release=st.integers(0, len(RELEASES) - 1), step=st.sampled_from(sorted(DURATIONS)), gap=gaps)
    def deploy_over(self, release, step, gap):
        """Every worker is killed in the middle of a step that the new release may not have."""
        self.world.await_pass(step)
        self.deploy(release, SIZE, crash=True, gap=0)
        self._run(gap)

    @rule(cut=st.sets(slots, min_size=1), seconds=spans, gap=gaps)
    def cut_links(self, cut, seconds, gap):
        for slot in cut:
            self.world.workers[slot].link.cut(self.world.later(seconds))
        self._run(gap)

    @rule(slot=slots, seconds=spans, gap=gaps)
    def slow_link(self, slot, seconds, gap):
        """A worker that boots on a slow link has a clock that lags."""
        self.world.workers[slot].link.slow_until = self.world.later(seconds)
        self._run(gap)

    @rule(slot=slots, lost=st.integers(1, 6), stragglers=st.integers(0, 3), gap=gaps)
    def lose_replies(self, slot, lost, stragglers, gap):
        link = self.world.workers[slot].link
        link.lost_replies, link.stragglers = lost, stragglers
        self._run(gap)

    @rule(kind=st.sampled_from(["lose", "repeat", "delay"]), chance=st.sampled_from([0.5, 1, 0]), gap=gaps)
    def upset_broker(self, kind, chance, gap):
        self.world.mischief[kind] = chance
        self._run(gap)

    @rule(gap=gaps)
    def toggle_failures(self, gap):
        self.world.failing = not self.world.failing
        self._run(gap)

    @rule(command=st.sampled_from(["pause", "resume"]), name=st.sampled_from(CHAINS), gap=gaps)
    def pause_or_resume(self, command, name, gap):
        self.world.operate(command, name)
        self._run(gap)

    @rule(command=st.sampled_from(["trigger", "cancel"]), name=st.sampled_from([*CHAINS, "clean", "load"]), gap=gaps)
    def trigger_or_cancel(self, command, name, gap):
        self.world.operate(command, name)
        self._run(gap)

    @rule(slot=slots, actor=st.sampled_from(sorted(DURATIONS)), gap=gaps)
    def send_by_hand(self, slot, actor, gap):
        self.world.send_by_hand(slot, actor)
        self._run(gap)

    def teardown(self):
        if self.world is not None:
            try:
                if not self.world.model.broken:
                    self.world.recover()
            finally:
                self.world.close()

    def _run(self, seconds):
        self.world.timeline.run(seconds)

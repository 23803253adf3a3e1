"""The promises, judged from what bodies did in true time. Holds and expiries in the records are never believed."""

import json
from dataclasses import dataclass

from .releases import LEASE, leases_of
from .timeline import SECOND, START, Host

#: A slow reply can leave a worker's clock this far behind, which shortens the lease that it asks for.
LONGEST_LAG = 2.5
LONG_LEASE = 120
#: Seconds for which a holder that has woken asks the backend before it interrupts.
TO_ASK = 2.5


class Violation(AssertionError):
    """A promise was broken."""


@dataclass(eq=False)
class Body:
    host: Host
    worker: str
    chain: str
    step: str
    occurrence: int
    cause: str
    token: int
    #: By the worker's own clock, which is how the history names it.
    started: int
    working: bool = True
    succeeded: bool = False

    @property
    def name(self):
        return f"{self.chain}/{self.step} on {self.worker} with token {self.token}"

    @property
    def slot(self):
        return self.chain, self.step, self.occurrence, self.cause


class Model:
    def __init__(self, timeline):
        self._timeline = timeline
        self.bodies = []
        self.successes = {}
        self.broken = False
        self._holders = {}
        self._by_start = {}
        self._states = {}
        self._heard = {}

    def start(self, body):
        """Gives the state that this body should save."""
        self._require(body.occurrence <= self._timeline.now, f"early: {body.name}")
        self._require(body.slot not in self.successes, f"repeat: {body.name} began after a recorded success")
        for lease in leases_of(body.chain, body.step):
            if previous := self._holders.get(lease):
                if previous.working:
                    self._require(self._frozen_past_lease(previous), f"overlap: {body.name} during {previous.name}")
                self._require(body.token > previous.token, f"token: {body.name} follows {previous.name}")
            self._holders[lease] = body
        self._by_start[body.worker, body.chain, body.started] = body
        self.bodies.append(body)
        return len(self.bodies) - 1

    def written(self, worker, asked_at, write):
        """Take note of a write that the backend has just accepted."""
        name = write.key.removeprefix("chain:")
        self._heard[worker, name] = asked_at
        chain = json.loads(write.data or "{}").get("chain", {})
        for step, mark in chain.get("marks", {}).items():
            if mark.get("state") and mark["state"] != self._states.get((name, step)):
                self._states[name, step] = mark["state"]
                self._require_holder(self.bodies[int(mark["state"])], "saved its state")
        if write.entry and (entry := json.loads(write.entry)).get("outcome") == "succeeded":
            body = self._by_start.get((entry["worker"], name, entry["started"]))
            self._require(body and body.succeeded, f"false success: no body did {entry}")
            if body is None:
                return
            self._require_holder(body, "recorded a success")
            slot = name, entry["step"], entry["occurrence"], entry.get("cause", "schedule")
            self._require(slot == body.slot, f"false success: {body.name} was recorded as {entry}")
            self._require(slot not in self.successes, f"repeat: {slot} has two recorded successes")
            self.successes[slot] = body

    def stalled(self, release, since):
        """The steps that have had no success for an occurrence after `since`."""
        moved = {(chain, step) for chain, step, at, cause in self.successes if at > since and cause == "schedule"}
        return sorted({(chain, step) for chain, (_, steps) in release.items() for step in steps} - moved)

    def _frozen_past_lease(self, body):
        """A frozen holder keeps its lease for two minutes, or for the short lease if it has lost its connection."""
        now = self._timeline.now
        silence = now - self._heard[body.worker, body.chain]
        lease = LEASE if body.host.link.was_cut_since(now - silence) else LONG_LEASE
        return body.host.frozen_until + TO_ASK * SECOND >= now and silence >= (lease - LONGEST_LAG) * SECOND

    def _require_holder(self, body, what):
        replaced = any(self._holders[lease] is not body for lease in leases_of(body.chain, body.step))
        self._require(not replaced, f"late write: {body.name} {what} after it was replaced")

    def _require(self, condition, text):
        if not condition:
            self.broken = True
            at = (self._timeline.now - START) / SECOND
            self._timeline.failure = self._timeline.failure or Violation(f"{text}, at {at:.3f} s")

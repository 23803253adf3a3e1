"""The promises, judged from what bodies did in true time.

Writes are watched only as things that a worker did, and are then held against the bodies. No hold, expiry or outcome
in a record is believed.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from urllib.parse import unquote

from .excuses import TO_ASK
from .messages import Messages
from .timeline import SECOND, Host

#: A pass that is lost this often is given up. So is one that had been cancelled.
MOST_LOSSES = 4


class Violation(AssertionError):
    """A promise was broken."""


@dataclass(eq=False)
class Claim:
    host: Host
    #: Its first record, and its lease in seconds before any growth.
    key: str
    lease: int
    #: When it was sent, when it landed, and when that record first went without it.
    asked: int
    at: int
    freed: int | None = None
    cancelled: bool = False
    body: "Body | None" = None


@dataclass(eq=False)
class Body:
    host: Host
    #: By their first names. `chain` is empty for the message of an actor that has none.
    chain: str
    step: str
    #: For a message that was sent, its id.
    occurrence: int | str
    cause: str
    token: int
    #: By the worker's own clock, which is how the history names it.
    started: int
    #: How many may hold each lease that it needs, and the slots that it was given.
    limits: dict[str, int]
    slots: list[str]
    claim: Claim = field(init=False)
    number: int = 0
    #: Whether it is inside one long call, which no interrupt can reach.
    blocked: bool = False
    interrupted: bool = False
    ended: int | None = None
    #: Whether it came to an end of its own, and whether that was a success.
    finished: bool = False
    succeeded: bool = False
    recorded: bool = False

    @property
    def working(self):
        return self.ended is None and self.host.alive and (self.blocked or not self.interrupted)

    @property
    def name(self):
        return f"{self.chain}/{self.step} on {self.host.name} with token {self.token}"

    @property
    def slot(self):
        return self.chain, self.step, self.occurrence, self.cause


class Model:
    def __init__(self, timeline, app, excuses):
        self._timeline, self._app, self._excuses = timeline, app, excuses
        self.bodies, self.messages = [], Messages(timeline, excuses, self.require)
        #: The bodies of each slot, and how often it was recorded as lost.
        self.attempts, self.losses = defaultdict(list), Counter()
        #: What an operator has been told is in force, by chain and kind: its record, when it began, and its value.
        self.orders = {}
        #: The chain, cause and range of occurrences of each rerun and backfill that has been asked for.
        self.requests = []
        #: The chain and time of each pass that the one before has asked for.
        self.asked_next = set()
        #: Actors that must keep their time from now on.
        self.punctual = ()
        self._holders, self._latest = defaultdict(list), {}
        self._claims, self._standing, self._by_attempt, self._by_start = {}, {}, {}, {}
        self._entries = set()
        #: When each process last wrote each key.
        self.last_written = {}
        self._written_states, self._saved = {}, {}

    # What bodies do

    def start(self, body, ticket, state):
        now, sent = self._timeline.now, body.cause == "message"
        body.number, body.claim = len(self.bodies), self._claims[body.host.name, ticket]
        body.claim.body = body
        self.require(sent or body.occurrence <= now, f"early: {body.name}")
        self._check_repeat(body)
        self._check_leases(body)
        self._check_orders(body)
        self._check_state(body, state)
        if sent:
            self.messages.start(body)
        if body.cause == "schedule":
            self.check_time(body.step, body.occurrence)
        self._by_start[body.host.name, body.chain, body.started] = body
        self.attempts[body.slot].append(body)
        self.bodies.append(body)

    def check_time(self, actor, due):
        late = (self._timeline.now - due) / SECOND
        self.require(actor not in self.punctual or late < 1, f"late: {actor} began {late:.1f} s after its time")

    def interrupt(self, body, *, lost):
        excused = not lost or body.interrupted or self._excuses.may_interrupt(body.claim)
        self.require(excused, f"interrupted: {body.name} was healthy")
        body.interrupted = True

    def saved(self, body):
        if body.cause != "message" and not self._about_to_be_undone(body):
            self._saved[body.chain, body.step] = body, self.last_written[body.host.name, body.claim.key]

    def _check_repeat(self, body):
        standing = [
            earlier.name for earlier in self.attempts[body.slot] if earlier.succeeded and not self._may_repeat(earlier)
        ]
        if body.cause == "schedule" and body.step == body.chain:
            reruns = [each for cause in ("trigger", "backfill") for each in self.attempts[*body.slot[:3], cause]]
            standing += [each.name for each in reruns if each.recorded and not self._may_repeat(each)]
        copies = self._asked(body.slot) + sum(map(self.messages.may_be_doubled, self.attempts[body.slot]))
        self.require(len(standing) < copies, f"repeat: {body.name} began after {standing} had succeeded")

    def _may_repeat(self, earlier):
        if earlier.cause == "message":
            return self.messages.may_repeat(earlier)
        return (self._excuses.rolled_back if earlier.recorded else self._excuses.may_be_lost)(earlier.claim)

    def _asked(self, slot):
        """How many successes a slot may have: one, or one for each request that names it."""
        chain, _, occurrence, cause = slot
        ours = [(start, end) for *request, start, end in self.requests if request == [chain, cause]]
        return max(sum(start <= occurrence < end for start, end in ours), 1)

    def _check_leases(self, body):
        for lease in body.limits:
            holders = self._holders[lease] = [other for other in self._holders[lease] if other.working]
            others = [other for other in holders if not self._may_overlap(other, body)]
            # While a deploy changes a limit, the larger of the two holds.
            limit = max(each.limits[lease] for each in [body, *others])
            self.require(len(others) < limit, f"overlap: {body.name} during {[other.name for other in others]}")
            holders.append(body)
        for slot in body.slots:
            if previous := self._latest.get(slot):
                rose = body.token > previous.token or self._excuses.rolled_back(body.claim)
                self.require(rose, f"token: {body.name} follows {previous.name}")
            self._latest[slot] = body

    def _may_overlap(self, holder, body):
        excuses = self._excuses
        if excuses.rolled_back(holder.claim) or excuses.rolled_back(body.claim):
            return True
        unreachable = holder.blocked or holder.host.frozen_until + TO_ASK >= self._timeline.now
        return unreachable and excuses.may_be_taken(holder.claim)

    def _check_orders(self, body):
        for kind in ("pause", "override") if body.cause == "schedule" else ():
            key, at, value = self.orders.get((body.chain, kind), (None, 0, None))
            if key is None or body.claim.at < at or self._excuses.forgotten(key, at):
                continue
            # A run that has begun goes on, and it may have been claimed a little before its time.
            begun = any(
                (b.chain, b.occurrence) == (body.chain, body.occurrence) and b.claim.at < at for b in self.bodies[-50:]
            )
            asked_for = (body.chain, body.occurrence) in self.asked_next
            kept = kind == "override" and (
                body.occurrence <= at or body.occurrence // SECOND % 60 % value == 0 or begun or asked_for
            )
            self.require(kept, f"{kind}: {body.name} ran in spite of it")

    def _check_state(self, body, state):
        saver, at = self._saved.get((body.chain, body.step), (None, 0))
        if saver is not None and body.cause != "message" and (state is None or state < saver.number):
            excused = self._excuses.forgotten(saver.claim.key, at)
            self.require(excused, f"state: {body.name} got {state}, after {saver.name} saved {saver.number}")

    # What workers write

    def written(self, host, asked_at, write):
        """Take note of a write that the backend has just accepted."""
        if write.key.startswith("waiting:"):
            self.messages.written(host, asked_at, write)
        if not write.key.startswith(("chain:", "lease:")):
            return
        self.last_written[host.name, write.key] = self._timeline.now
        record, name = json.loads(write.data or "{}"), self._app.first_name(unquote(write.key.partition(":")[2]))
        self._note_claim(host, asked_at, write.key, name, record.get("hold"))
        for step, mark in record.get("chain", {}).get("marks", {}).items():
            states = self._written_states.setdefault((name, self._app.first_name(step)), {""})
            if mark.get("state", "") not in states:
                states.add(mark["state"])
                if not self._about_to_be_undone(saver := self.bodies[int(mark["state"])]):
                    self._require_holder(saver, "saved its state")
        entry = json.loads(write.entry or "{}")
        # An entry is written again when a rollback is put right.
        if (
            "outcome" in entry
            and (seen := (name, entry["worker"], entry["started"], entry["outcome"])) not in self._entries
        ):
            self._entries.add(seen)
            self._check_entry(name, entry)

    def _note_claim(self, host, asked_at, key, name, hold):
        claim, now = None, self._timeline.now
        if hold is not None and (claim := self._claims.get((hold["worker"], hold["ticket"]))) is None:
            chains = {"chain:" + self._app.first_name(each): chain for each, chain in host.release.chains.items()}
            chain = chains.get(key)
            claim = Claim(host, key, chain.lease if chain else 10 if key.startswith("chain:") else 30, asked_at, now)
            self._claims[hold["worker"], hold["ticket"]] = claim
        if claim is not None:
            claim.cancelled |= host.name == "operator" and hold.get("cancelled", False)
            self._by_attempt[self._attempt(name, hold)] = claim
        before, self._standing[key] = self._standing.get(key), claim
        if before is not None and before is not claim and before.key == key:
            before.freed = before.freed or now

    def _attempt(self, name, stored):
        """What a hold and its entry in history have in common."""
        step = self._app.first_name(stored["step"])
        return name, step, *map(stored.get, ("worker", "occurrence", "cause", "attempt"))

    def _check_entry(self, name, entry):
        slot = name, self._app.first_name(entry["step"]), entry["occurrence"], entry.get("cause", "schedule")
        if entry["outcome"] == "lost":
            claim = self._by_attempt[self._attempt(name, entry)]
            self.losses[slot] += MOST_LOSSES if claim.cancelled else 1
            cut_short = claim.body is not None and claim.body.interrupted
            what = claim.body.name if claim.body else f"a claim of {name} by {claim.host.name} that never began"
            self.require(cut_short or self._excuses.may_be_lost(claim), f"lost: {what} was recorded as lost")
        elif entry["outcome"] == "succeeded":
            body = self._by_start.get((entry["worker"], name, entry["started"]))
            self.require(body and body.succeeded, f"false success: no body did {entry}")
            if body is None:
                return
            self._require_holder(body, "recorded a success")
            self.require(slot == body.slot or body.cause == "message", f"false success: {body.name} as {entry}")
            before = sum(e.recorded and not self._excuses.rolled_back(e.claim) for e in self.attempts[body.slot])
            excused = body.cause == "message" or self._excuses.rolled_back(body.claim)
            self.require(before < self._asked(body.slot) or excused, f"repeat: {slot} has two successes")
            body.recorded = True

    def _require_holder(self, body, what):
        self.require(
            not self._replacements(body) or self._excuses.rolled_back(body.claim),
            f"late write: {body.name} {what} after it was replaced",
        )

    def _replacements(self, body):
        later = {self._latest[slot] for slot in body.slots} - {body}
        return [other for other in later if not self._excuses.rolled_back(other.claim)]

    def _about_to_be_undone(self, body):
        """After a rollback a holder finds its own token, and may save, until its replacement's copy is put back."""
        later = self._excuses.settling() and self._replacements(body)
        return later and all(self._excuses.undone(other.claim.at) for other in later)

    # What must happen in the end

    def stalled(self, steps, since):
        """Those of `steps` that have had no success for an occurrence after `since`."""
        moved = {
            (b.chain, b.step) for b in self.bodies if b.recorded and b.cause == "schedule" and b.occurrence > since
        }
        return sorted(steps - moved)

    def had_its_turn(self, slot, since):
        """A pass that began before a request was made is not counted for it. A rerun stands in for the schedule."""
        reruns = [body for cause in ("trigger", "backfill") for body in self.attempts[*slot[:3], cause]]
        if slot[3] == "schedule" and any(body.succeeded for body in reruns):
            return True
        ours = [body for body in self.attempts[slot] if body.claim.at >= since]
        return any(body.finished for body in ours) or self.losses[slot] >= MOST_LOSSES

    def require(self, condition, text):
        if not condition:
            at = self._timeline.seconds
            self._timeline.failure = self._timeline.failure or Violation(f"{text}, at {at:.3f} s")

"""The promises about messages that wait in lines: none is lost, repeated or overtaken without a fault to excuse it."""

import json
from collections import defaultdict

from .timeline import SECOND

#: A process remembers what it has stored for this long.
REMEMBERED = 30 * SECOND
MOST_LOSSES = 3


class Messages:
    def __init__(self, timeline, excuses, require):
        self._timeline, self._excuses, self._require = timeline, excuses, require
        #: For each message's id: who has added it to a line, when, and under which record.
        self._stored = defaultdict(list)
        self._given_back, self._begun, self._claims = set(), set(), set()
        #: For each message's id: the actor and shop, if it needs only that shop's lease, and its number.
        self._sent = {}
        #: For each record that is taken: when it was asked for, by the first of the workers that have had it in a row.
        self._taken = {}
        #: When each record was first sent. A write that timed out can land after its next try.
        self._first_sent = {}

    def sent(self, message_id, line):
        self._sent[message_id] = line, len(self._sent)

    def given_back(self, host, message_id):
        self._given_back.add((host, message_id))

    def written(self, host, asked_at, write):
        record = json.loads(write.data or "{}")
        if "hold" in record:
            self._taken.setdefault(write.key, asked_at)
        else:
            self._taken.pop(write.key, None)
        if (waiting := record.get("waiting")) and not write.expect:
            self._stored[waiting["message_id"]].append((host, self._timeline.now, waiting["id"]))
            self._first_sent[waiting["id"]] = min(asked_at, self._first_sent.get(waiting["id"], asked_at))
        elif waiting and "hold" in record:
            self._claims.add((waiting["message_id"], record["hold"]["worker"], record["hold"]["ticket"]))

    def start(self, body):
        self._begun.add(body.occurrence)
        line, number = self._sent[body.occurrence]
        if line is None or not self._stored[body.occurrence] or self._excuses.doubts:
            return
        # A dead worker's message is first again, even if an earlier one has joined the line since it was taken.
        taken = min(body.claim.asked, self._taken.get(body.slots[-1], body.claim.asked))
        for other, (its_line, its_number) in self._sent.items():
            waits = other not in self._begun and any(at < taken - SECOND for _, at, _ in self._stored[other])
            overtaken = waits and its_line == line and its_number < number
            self._require(not overtaken, f"order: {body.occurrence} began before {other}")

    def may_repeat(self, earlier):
        """Its outcome or its acknowledgement was lost, or it was stored again by a worker that couldn't know."""
        message_id, excuses = earlier.occurrence, self._excuses
        stored = self._stored[message_id]
        if not stored:
            return False
        keys = [key for _, _, key in stored]
        twice = [(host, self._first_sent[key]) for host, _, key in stored if keys.count(key) > 1]
        return (
            excuses.may_be_lost(earlier.claim)
            or any(rollback.at >= earlier.claim.at for rollback in excuses.rollbacks)
            or any((host, message_id) in self._given_back for host, _, _ in stored)
            or any(trouble.end >= at for host, at in twice for trouble in host.troubles + excuses.outages)
        )

    def may_be_doubled(self, earlier):
        """It raised and its retry was sent, but its process or connection died before it could leave its line."""
        from_line = any(slot.startswith("waiting:") for slot in earlier.slots)
        raised = earlier.ended is not None and not earlier.succeeded
        return from_line and raised and self._excuses.may_be_lost(earlier.claim)

    def may_be_dead_lettered(self, message_id):
        return sum(claim[0] == message_id for claim in self._claims) > MOST_LOSSES

    def may_be_dropped(self, message_id):
        """The backend went back to before it was stored, and the worker that stored it couldn't put it back."""
        return any(
            rollback.to <= at <= rollback.at
            and (at < rollback.at - REMEMBERED or not self._excuses.could_vouch(host, rollback))
            for host, at, _ in self._stored[message_id]
            for rollback in self._excuses.rollbacks
        )

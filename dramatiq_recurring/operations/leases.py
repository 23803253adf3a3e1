"""What holds each shared lease, and what waits for it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from operator import attrgetter
from urllib.parse import unquote

from msgspec import Struct

from ..backends.counting import MOST
from ..backends.findings import Finding, read_manifests
from ..backends.lines import read_lines
from ..backends.processes import processes
from ..backends.store import BATCH, MISSING, Edit, Store
from ..rules import fleet, health, leases, lines
from ..rules.fleet import LIVE_FOR
from ..rules.fleet_records import Process
from ..rules.line_records import Line
from ..rules.records import BLANK, CHAIN_PREFIX, LEASE_PREFIX, Hold, Record, lease_key
from ..rules.units import MINUTE, to_datetime
from ..status import Holder, LeaseStatus
from . import words


class WaitingMessage(Struct, frozen=True, gc=False):
    """A message in a lease's line. Its arguments are left out, since only the app's encoder can read them."""

    actor: str
    message_id: str
    #: When it reached a worker.
    sent_at: datetime
    priority: int
    #: How often a worker has been lost while running it.
    losses: int
    #: In bytes.
    size: int


def in_use(store: Store, only: Iterable[str] | None = None) -> dict[str, LeaseStatus]:
    """The leases that are held or waited for, in order of name. A chain's own is one only if messages wait.

    Given `only`, it looks for the holders of just those leases.
    """
    messages, chains = Counter[str](), defaultdict[str, set[int]](set)
    for line, count in read_lines(store).values():
        messages[store.names.lease(line.lease)] += count
    for process in _live(store):
        for key, fingerprints in process.queued.items():
            chains[store.names.lease(key)].update(fingerprints)
    slots: defaultdict[str, dict[str, Record]] = defaultdict(dict, {key: {} for key in (*messages, *chains)})
    for key, snapshot in store.fetch(key for key in messages if key.startswith(CHAIN_PREFIX)):
        slots[key][key] = snapshot.record
    for prefix in [LEASE_PREFIX] if only is None else [store.names.lease(lease_key(name)) for name in only]:
        # Keys are listed first, since a scan on Redis goes through every chain too.
        keys = store.backend.names(prefix, MOST)
        for key, snapshot in store.fetch(keys) if len(keys) < MOST else store.scan(prefix):
            if snapshot.record.hold or snapshot.record.waiters:
                slots[key.partition("/")[0]][key] = snapshot.record
    absent = _absent(store, [hold for used in slots.values() for slot in used.values() if (hold := slot.hold)])
    now = store.clock.now()
    found = (_describe(key, used.values(), messages[key], chains[key], absent, now) for key, used in slots.items())
    return {lease.name: lease for lease in sorted(filter(None, found), key=attrgetter("name"))}


def stored_as(store: Store, name: str) -> str:
    """What `in_use` calls the lease that code names so. A renamed actor's leases keep its first name."""
    return _name(store.names.lease(lease_key(name)))


def waiting(store: Store, name: str, limit: int = 100) -> list[WaitingMessage]:
    """The first messages in a lease's lines, in the order in which they will run."""
    found = [
        (line, message)
        for key, line in _lines_of(store, name).items()
        for _, snapshot in store.fetch(each for _, each in store.backend.indexed([key], -1, lines.BEYOND, limit))
        if (message := snapshot.record.waiting)
    ]
    found.sort(key=lambda pair: (pair[0].priority, pair[1].place))
    return [
        WaitingMessage(line.actor, each.message_id, to_datetime(each.since), line.priority, each.losses, len(each.data))
        for line, each in found[:limit]
    ]


def drop(store: Store, name: str) -> int:
    """Delete the messages that wait in a lease's lines, and give how many. One that is running goes on."""
    return sum(drop_line(store, key, line) for key, line in _lines_of(store, name).items())


def drop_line(store: Store, key: str, line: Line) -> int:
    dropped = 0
    # It deletes no more messages than the line had at first, or a steady sender could keep it going for ever.
    while dropped < line.size and (page := store.backend.indexed([key], -1, lines.BEYOND, BATCH // 5)):
        store.update([edit := _Drop([key, *(each for _, each in page)])])
        if edit.unreadable is not None:
            store.delete(edit.unreadable[0], store.read(edit.unreadable[:1]).get(edit.unreadable[0], MISSING))
        dropped += 1 if edit.unreadable else edit.count
    return dropped


def findings(store: Store) -> list[Finding]:
    """Why messages wait with the broker rather than in lines, and the lines that nobody is running."""
    found = [
        Finding("lines_off", lines.REFUSED % why, False)
        for why in sorted({process.refusal for process in _live(store)} - {""})
    ]
    now, left = store.clock.now(), Counter[str]()
    for line, count in read_lines(store).values():
        left[line.actor] += count if line.attend_at < now - MINUTE else 0
    manifests = read_manifests(store, fleet.live(store.fleet.record.fleet, now) if +left else [])
    for actor, count in sorted((+left).items()):
        known = any(actor in manifest.actors for manifest in manifests.values())
        cause = "Its workers have no free thread, or have handoff=False." if known else "No live worker has that actor."
        told = f"{count:,} messages of {actor!r} are in lines that no worker has tried for over a minute. {cause}"
        found.append(Finding("unserved_line", told, not known))
    return found


class _Drop(Edit):
    count = 0

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        line = self.keys[0]
        gone = {n: r.waiting for n, r in enumerate(records) if r.waiting and r.waiting.line == line and not r.hold}
        self.count = len(gone)
        kept = [BLANK if position in gone else record for position, record in enumerate(records)]
        return [lines.remove(records[0], list(gone.values()), now), *kept[1:]]


def _lines_of(store: Store, name: str) -> dict[str, Line]:
    """By key. The lease's name may be as `in_use` gives it, or as it is shown."""
    found = {key: (_name(store.names.lease(line.lease)), line) for key, (line, _) in read_lines(store).items()}
    own, waited_for = stored_as(store, name), {lease for lease, _ in found.values()}
    shown = name, store.names.of_chain(name)
    meant = [own] if own in waited_for else sorted(lease for lease in waited_for if words.lease(lease) in shown)
    if len(meant) > 1:
        raise ValueError(f"Several leases are shown as {name!r}. Write {' or '.join(map(repr, meant))}.")
    return {key: line for key, (lease, line) in found.items() if lease in meant}


def _live(store: Store) -> list[Process]:
    return [process for process in processes(store).values() if process.seen > store.clock.now() - LIVE_FOR]


def _absent(store: Store, holds: list[Hold]) -> set[str]:
    """The workers of these holds that have lost their presence. A lease's own record shows that only later."""
    workers = sorted({hold.worker for hold in holds if hold.presence})
    run, present = store.backend.present(workers) if workers else ("", set())
    return {hold.worker for hold in holds if run and hold.presence == run} - present


def _name(key: str) -> str:
    return unquote(key.removeprefix(LEASE_PREFIX))


def _describe(
    key: str, slots: Collection[Record], messages: int, chains: set[int], absent: set[str], now: int
) -> LeaseStatus | None:
    held = [(slot.hold, slot.token) for slot in slots if slot.hold is not None and slot.hold.expires > now]
    # A process's first waiting chain is also a waiter in the lease's record. Fingerprints count it only once.
    asking = {leases.fingerprint(w.name) for slot in slots for w in slot.waiters if w.until > now and not w.rank}
    waiting = messages + len(chains | asking)
    if not (held or waiting):
        return None
    name = _name(key)
    holders = [
        Holder(
            hold.step, hold.worker, to_datetime(hold.started), token, hold.worker in absent or health.silent(hold, now)
        )
        for hold, token in sorted(held, key=lambda pair: pair[1])
    ]
    limit = max([hold.limit for hold, _ in held if name.startswith("limit:")], default=1)
    return LeaseStatus(name, limit, tuple(holders), waiting)


def held_by(lease: LeaseStatus | None) -> str | None:
    """Who is in the way, in words. None if a slot is free."""
    if lease is None or len(lease.holders) < lease.limit:
        return None
    first, others = lease.holders[0], len(lease.holders) - 1
    return f"{first.actor} on {first.worker}" + (f" and {others} more" if others else "")

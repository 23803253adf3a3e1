"""What is sent to a backend to store a record: its data, its place in the index, and any entry for its history."""

from __future__ import annotations

from functools import lru_cache
from urllib.parse import unquote

from msgspec.structs import replace

from ..rules import chains, encoding, health, history, leases
from ..rules.records import BLANK, CHAIN_PREFIX, Record, escape
from .base import Write
from .cache import Snapshot

#: The partition of live processes, by when each was last heard from.
PROCESSES = "processes"
#: The partition of chains that have just been paused. Nothing else would lead a worker to read them.
PAUSES = "pauses"
#: The partitions of holding queues that are in use, and of leases by when they may be deleted.
BACKLOGS, IDLE_LEASES = "backlogs", "idle-leases"
#: Run-time chains that will never need attention are indexed under this and their actor, only so as to be counted.
_RESTING, NEVER = "resting:", 10**17


@lru_cache(maxsize=4096)
def partition(actor: str, run_time: bool) -> str:
    """Chains are indexed by what a worker needs in order to run them."""
    return ("stored:" if run_time else "declared:") + escape(actor)


def actor_of(partition: str) -> str:
    return unquote(partition.partition(":")[2], errors="surrogatepass")


def prepare(key: str, old: Snapshot, record: Record) -> tuple[Write, Record]:
    """The write that puts `record` in the place of `old`, and the record as it will be read back."""
    chain = record.chain
    if chain is None:
        if record.process is not None:
            return Write(key, old.version, encoding.encode(record), PROCESSES, record.process.seen), record
        if record.backlog is not None:
            return Write(key, old.version, encoding.encode(record), BACKLOGS), record
        # A shared lease stays for the sake of its token; a removed chain goes once its last pass has ended.
        token = 0 if key.startswith(CHAIN_PREFIX) else record.token
        if replace(record, token=token, revision=0, paused_at=0) == BLANK:
            return Write(key, old.version, ""), BLANK
        idle_at = leases.disposal_at(key, record)
        return Write(key, old.version, encoding.encode(record), IDLE_LEASES if idle_at else "", idle_at or 0), record
    if attention := chains.attention(record):
        where, at = partition(attention[1], chain.spec.run_time), attention[0]
        mark = 0 if chain.copies or record.hold else health.rest(record, chain, at)
    elif record.paused_at > old.record.paused_at:
        where, at, mark = PAUSES, record.paused_at, 0
    else:
        mark = health.rest(record, chain, NEVER)
        where, at = (_RESTING + escape(chain.spec.steps[0].actor), NEVER) if mark else ("", 0)
    record, slot, entry = history.split(record, chain, old.record.chain)
    entry = entry and encoding.to_ascii(entry)
    return Write(key, old.version, encoding.encode(record), where, at, slot, entry, mark), record

"""What is sent to a backend to store a record: its data, its place in the index, and any entry for its history."""

from functools import lru_cache
from urllib.parse import unquote

from msgspec.structs import replace

from ..rules import chains, encoding, health, history, leases, lines
from ..rules.health import Standing
from ..rules.names import Names
from ..rules.records import BLANK, CHAIN_PREFIX, Record, escape
from ..rules.units import NEVER
from .base import Write
from .cache import Snapshot

#: The partition of live processes, by when each was last heard from.
PROCESSES = "processes"
#: The partition of chains that have just been paused. Nothing else would lead a worker to read them.
PAUSES = "pauses"
#: The partitions of holding queues that are in use, and of leases by when they may be deleted.
BACKLOGS, IDLE_LEASES = "backlogs", "idle-leases"
#: The standings of run-time chains that may come to need attention.
ATTENDED = (Standing.STORED, Standing.CALM, Standing.ENDED)


@lru_cache(maxsize=4096)
def partition(standing: str, identity: str) -> str:
    """Chains are indexed by how they stand, and by the actor that a worker needs in order to run them."""
    return f"{standing}:{escape(identity)}"


def actor_of(partition: str) -> str:
    """The identity of a partition's actor."""
    return unquote(partition.partition(":")[2], errors="surrogatepass")


def prepare(key: str, old: Snapshot, record: Record, names: Names, now: int) -> tuple[Write, Record]:
    """The write that puts `record` in the place of `old`, and the record as it will be read back."""
    chain = record.chain
    if chain is None:
        if record.process is not None:
            return Write(key, old.version, encoding.encode(record), PROCESSES, record.process.seen), record
        if record.backlog is not None:
            return Write(key, old.version, encoding.encode(record), BACKLOGS), record
        if (line := record.line) is not None:
            return Write(key, old.version, encoding.encode(record), lines.partition(line.actor), line.attend_at), record
        if record.waiting is not None:
            return Write(key, old.version, encoding.encode(record), *lines.index(record.waiting, record.hold)), record
        # A shared lease stays for the sake of its token; a removed chain goes once its last pass has ended.
        token = 0 if key.startswith(CHAIN_PREFIX) else record.token
        if replace(record, token=token, revision=0) == BLANK:
            return Write(key, old.version, ""), BLANK
        idle_at = leases.disposal_at(key, record)
        return Write(key, old.version, encoding.encode(record), IDLE_LEASES if idle_at else "", idle_at or 0), record
    before = old.record.chain
    at, actor = chains.attention(record) or (NEVER, chain.spec.steps[0].actor)
    if at == NEVER and before is not None and chain.intent.pause.at > before.intent.pause.at:
        where, at = PAUSES, now
    else:
        # Not before now, so that the index tells how long a record has been waiting for a reviver.
        where, at = partition(health.standing(record, chain, at, now), names.identity(actor)), max(at, now)
    slot, entry = history.news(chain, before, names)
    if (last := chain.last) is not None and last.traceback:
        record = replace(record, chain=(chain := replace(chain, last=replace(last, traceback=""))))
    data = encoding.encode(replace(record, chain=names.stored(chain)) if names.renamed else record)
    return Write(key, old.version, data, where, at, slot, encoding.to_ascii(entry)), record

"""The worker processes that have lately said that they are alive."""

from urllib.parse import unquote

from ..rules.fleet_records import PROCESS_PREFIX, Process
from ..rules.units import MINUTE
from .store import Store
from .writes import PROCESSES

_MOST = 5000


def processes(store: Store) -> dict[str, Process]:
    """By the name that holds and history give them. One that was killed stays for ten minutes, so look at `seen`."""
    # The store's clock is set by its first read, and the index is searched by it.
    store.read(())
    found = store.read((), [PROCESSES], _MOST, -24 * 60 * MINUTE)
    return {
        unquote(key.removeprefix(PROCESS_PREFIX)): snapshot.record.process
        for key, snapshot in sorted(found.items())
        if snapshot.record.process is not None
    }

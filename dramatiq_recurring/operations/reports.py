"""What operators read. It needs only a backend, so it works from any process and with every worker dead."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from itertools import islice
from operator import attrgetter, itemgetter

from ..backends.findings import Finding, findings
from ..backends.processes import processes
from ..backends.store import NONSENSE, Store
from ..declaring.declarations import ActorLike
from ..declaring.options import Duration
from ..rules import history
from ..rules.chain_records import BADLY, ActionEntry, Cause, Entry
from ..rules.records import chain_key
from ..rules.units import from_timedelta, to_datetime
from ..schedules import parse_duration
from ..status import Action, ChainDetail, ChainStatus, LeaseStatus, PastPass, Upcoming, WorkerStatus
from . import describing, leases, names, occurrences, overview
from .describing import Reader
from .leases import WaitingMessage
from .names import Match

UPCOMING_LIMIT = 1_000_000
_WHEN_AND_NAME = itemgetter(0, 1)


class Reports:
    """Each method raises `ChainNotFound` for a wrong name, and `BackendError` if the backend fails.

    Wherever a name is expected, an actor works too.
    """

    def __init__(self, store: Store | None = None) -> None:
        self._store = store

    @property
    def store(self) -> Store:
        assert self._store is not None
        return self._store

    def now(self) -> datetime:
        """The backend's time."""
        self.store.read(())
        return to_datetime(self.store.clock.now())

    def status(self, prefix: ActorLike = "") -> list[ChainStatus]:
        """Every chain whose name starts with `prefix`, by name. Given an actor, the chains that run it."""
        if not isinstance(prefix, str):
            actor = prefix.actor_name
            own = [status for status in self.status(actor) if actor in status.steps]
            return own or [status for status in self.status() if actor in status.steps]
        return overview.by_name(Reader(self.store).scan(prefix))

    def detail(self, name: ActorLike, *, exact: bool = False) -> ChainDetail:
        """Everything about one chain. Unless `exact`, a step's name gives its sequence."""
        found = names.find(self.store, name, exact=exact)
        last_error = max(_passes(self._history(found), failures=True), key=attrgetter("occurrence"), default=None)
        reader = Reader(self.store, describing.shared_leases(found.chain))
        return reader.detail(found.snapshot.record, found.chain, last_error)

    def history(self, name: ActorLike, *, failures: bool = False) -> list[PastPass]:
        """The passes of the last `history_limit` occurrences of a chain or a step, newest first."""
        return _passes(self._history(names.find(self.store, name)), failures=failures)

    def activity(self, name: ActorLike) -> list[PastPass | Action]:
        """`history`, with what operators did beside the passes."""
        return list(describing.activity(self._history(names.find(self.store, name))))

    def matching(self, pattern: ActorLike) -> list[str]:
        """The chain with this name or, failing that, those whose whole names match, where `*` is any text."""
        return sorted(found.chain.name for found in names.select(self.store, pattern))

    def upcoming(
        self,
        within: Duration,
        pattern: ActorLike = "*",
        *,
        start: datetime | None = None,
        limit: int | None = None,
        per_chain: int | None = None,
    ) -> list[Upcoming]:
        """The first `limit` passes due in a stretch of time, in order. It starts now, unless `start` is given.

        With `per_chain`, only that many of each chain's, so that a fast chain doesn't hide the others.
        """
        store, length = self.store, from_timedelta(parse_duration(within))
        begin = None if start is None else occurrences.instant("start", start)
        for most in (limit, per_chain):
            if most is not None and not 0 <= most <= UPCOMING_LIMIT:
                raise ValueError(f"A limit of {most!r} is out of range. Write a number from 0 to {UPCOMING_LIMIT:,}.")
        declarations = describing.declarations(store)
        now = store.clock.now()
        end = (now if begin is None else begin) + length
        most = UPCOMING_LIMIT + 1 if limit is None else limit
        most_of_each = most if per_chain is None else min(most, per_chain)

        def first(among: names.Among, end: int) -> list[tuple[int, str, Cause]]:
            listed: list[tuple[int, str, Cause]] = []
            for snapshot, chain, _ in names.select(store, pattern, steps=True, among=among):
                if not declarations.orphaned(chain):
                    with suppress(*NONSENSE):
                        listed += islice(occurrences.to_come(snapshot.record, chain, begin, end, now), most_of_each)
                if limit is None and len(listed) > UPCOMING_LIMIT:
                    advice = "Ask for less time or fewer chains, or give a limit."
                    raise ValueError(f"That is over {UPCOMING_LIMIT:,} passes. {advice}")
                if len(listed) > 2 * most:
                    # Nothing later than the last of these can be among the first.
                    listed = sorted(listed, key=_WHEN_AND_NAME)[:most]
                    end = listed[-1][0]
            return sorted(listed, key=_WHEN_AND_NAME)[:most]

        # If the chains that are due soonest fill the limit, no chain that is first due after those passes need be read.
        if limit and len(listed := first(lambda: overview.soonest(store, declarations.actors, limit), end)) == limit:
            end = listed[-1][0]
        listed = first(lambda: overview.due_by(store, end), end)
        return [Upcoming(name, to_datetime(at), cause) for at, name, cause in listed]

    def findings(self) -> list[Finding]:
        """What is wrong with the backend or the fleet, rather than with one chain."""
        return [*findings(self.store), *leases.findings(self.store)]

    def leases(self) -> list[LeaseStatus]:
        """The shared leases that are held or waited for, by name."""
        return list(leases.in_use(self.store).values())

    def waiting(self, lease: str, limit: int = 100) -> list[WaitingMessage]:
        """The first messages that wait for a lease, in order. Its name is as `leases` gives it, or as it is shown."""
        return leases.waiting(self.store, lease, limit)

    def workers(self) -> list[WorkerStatus]:
        """The worker processes, by name. One that was killed is listed as silent for ten minutes."""
        found, now = processes(self.store), self.store.clock.now()
        return [describing.worker(name, process, now) for name, process in found.items()]

    def _history(self, found: Match) -> list[Entry | ActionEntry]:
        items = history.read(found.chain, self.store.backend.history(chain_key(found.chain.id)), self.store.names)
        return [item for item in items if isinstance(item, ActionEntry) or found.step in (None, item.step)]


def _passes(items: Iterable[Entry | ActionEntry], *, failures: bool) -> list[PastPass]:
    passes = (each for each in describing.activity(items) if isinstance(each, PastPass))
    return [each for each in passes if not failures or each.outcome in BADLY]

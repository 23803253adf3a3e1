"""What live workers declare, and whose declaration holds when they disagree."""

from collections.abc import Mapping
from itertools import combinations

from msgspec.structs import replace

from .chain_records import Chain
from .fleet_records import Fleet, Liveness, Manifest
from .names import Names
from .records import FORMAT_VERSION, Record
from .units import MINUTE, SECOND

#: A manifest counts as live this long after an announcement. Workers renew it when a third of that has gone.
LIVE_FOR = 15 * SECOND
#: Stands for a fleet record that a later release has written. Nothing is known of it, and it is never written.
UNKNOWN = Fleet(born=-1)
#: The clock stepping back by less than this isn't reported, since that only makes a few passes late.
_SMALL_STEP = 10 * SECOND


def live(fleet: Fleet | None, now: int) -> list[str]:
    """Digests of live manifests, the latest to appear first."""
    present = [(p.since, digest) for digest, p in fleet.manifests.items() if p.until > now] if fleet else []
    return [digest for _, digest in sorted(present, reverse=True)]


def previous_release_runs(record: Record, now: int) -> bool:
    """Whether workers that can't read this release's records are still alive, as the fleet's record shows."""
    return record.v < FORMAT_VERSION and bool(live(record.fleet, now))


def needs_announcing(fleet: Fleet | None, digest: str, now: int) -> bool:
    liveness = fleet.manifests.get(digest) if fleet else None
    return fleet is not UNKNOWN and (liveness is None or liveness.until - now < LIVE_FOR * 2 // 3)


def forgotten(fleet: Fleet | None, now: int) -> list[str]:
    """Manifests to delete. They linger, so that restarting their workers doesn't make them the latest."""
    return [digest for digest, p in fleet.manifests.items() if p.until + MINUTE < now] if fleet else []


def announce(fleet: Fleet, digest: str, since: int, now: int, forget: list[str]) -> Fleet:
    """`since` is when the worker first found its manifest live, so an outage doesn't change which is the latest."""
    manifests = {other: liveness for other, liveness in fleet.manifests.items() if other not in forget}
    since = manifests[digest].since if digest in manifests else since
    return replace(fleet, manifests={**manifests, digest: Liveness(since, now + LIVE_FOR)})


def announced_at(fleet: Fleet | None) -> int:
    """The time of the latest announcement, or 0."""
    return max((p.until - LIVE_FOR for p in fleet.manifests.values()), default=0) if fleet else 0


def clock_behind(fleet: Fleet | None, now: int) -> int:
    """The time of the latest announcement if the clock has since stepped back behind it, or else 0."""
    latest = announced_at(fleet)
    return latest if latest > now + _SMALL_STEP else 0


def clash(fleet: Fleet | None, manifests: Mapping[str, Manifest], now: int) -> tuple[str, str, str] | None:
    """A chain that two apps both declare, each on a queue that the other has never heard of, and those queues."""
    if fleet is None or len(manifests) < 2:
        return None
    alive = [(fleet.manifests[digest], manifests[digest]) for digest in live(fleet, now) if digest in manifests]
    for (newer, one), (older, other) in combinations(alive, 2):
        # A manifest stays live for a while after its last worker, so each must have been announced since they met.
        if min(newer.until, older.until) - LIVE_FOR <= newer.since:
            continue
        if set(one.queues) <= set(other.queues) or set(other.queues) <= set(one.queues):
            continue
        for name in sorted(one.homes.keys() & other.homes.keys()):
            if one.homes[name] not in other.queues and other.homes[name] not in one.queues:
                return name, one.homes[name], other.homes[name]
    return None


class Declarations:
    """What some manifests say together. For each chain and actor, the first of them that has it wins.

    With no live worker's manifest, that of the `app` stands in. With neither, nothing is known to be an orphan.
    """

    def __init__(self, manifests: Mapping[str, Manifest], names: Names, app: Manifest | None = None) -> None:
        self.live = bool(manifests)
        manifests = manifests or ({"": app} if app else {})
        #: The digest of the manifest that wins: for each chain, by its identity, and for each actor.
        self.chains: dict[str, str] = {}
        self.actors: dict[str, str] = {}
        self._known = bool(manifests)
        for digest, manifest in reversed(list(manifests.items())):
            self.chains |= dict.fromkeys(map(names.of_chain, manifest.chains), digest)
            self.actors |= dict.fromkeys(map(names.actor, manifest.actors), digest)

    def orphaned(self, chain: Chain) -> bool:
        if chain.spec.run_time:
            return not self.runs(chain.spec.steps[0].actor)
        return self._known and chain.id not in self.chains

    def runs(self, actor: str) -> bool:
        """Whether a live worker has the actor, or may."""
        return actor in self.actors or not self._known

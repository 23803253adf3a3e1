"""What live workers declare, and whose declaration holds when they disagree."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from .fleet_records import Fleet, Liveness, Manifest
from .records import Chain
from .units import MINUTE, SECOND

#: A manifest counts as live this long after an announcement. Workers renew it when a third of that has gone.
LIVE_FOR = 15 * SECOND


def live(fleet: Fleet | None, now: int) -> list[str]:
    """Digests of live manifests, the latest to appear first."""
    present = [(p.since, digest) for digest, p in fleet.manifests.items() if p.until > now] if fleet else []
    return [digest for _, digest in sorted(present, reverse=True)]


def needs_announcing(fleet: Fleet | None, digest: str, now: int) -> bool:
    liveness = fleet.manifests.get(digest) if fleet else None
    return liveness is None or liveness.until - now < LIVE_FOR * 2 // 3


def forgotten(fleet: Fleet | None, now: int) -> list[str]:
    """Manifests to delete. They linger, so that restarting their workers doesn't make them the latest."""
    return [digest for digest, p in fleet.manifests.items() if p.until + MINUTE < now] if fleet else []


def announce(fleet: Fleet, digest: str, since: int, now: int, forget: list[str]) -> Fleet:
    """`since` is when the worker first found its manifest live, so an outage doesn't change which is the latest."""
    manifests = {other: liveness for other, liveness in fleet.manifests.items() if other not in forget}
    since = manifests[digest].since if digest in manifests else since
    return replace(fleet, manifests={**manifests, digest: Liveness(since, now + LIVE_FOR)})


class Declarations:
    """What the live manifests say together. For each chain, the latest manifest that declares it wins."""

    def __init__(self, fleet: Fleet | None, manifests: Mapping[str, Manifest], now: int) -> None:
        self.specs: dict[str, str] = {}
        self.actors: set[str] = set()
        for digest in reversed(live(fleet, now)):
            if manifest := manifests.get(digest):
                self.specs.update(manifest.chains)
                self.actors.update(manifest.actors)

    def orphaned(self, chain: Chain) -> bool:
        if chain.spec.run_time:
            return chain.spec.steps[0].actor not in self.actors
        return chain.name not in self.specs

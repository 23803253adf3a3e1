"""What is wrong with a backend or a fleet, rather than with one chain."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..rules import fleet
from ..rules.fleet_records import Manifest
from ..rules.records import MANIFEST_PREFIX
from ..rules.units import MINUTE, SECOND, to_datetime
from .processes import processes
from .sockets import NOT_PRIMARY
from .store import Store

_SHOWN_FOR = 60 * MINUTE


@dataclass(frozen=True)
class Finding:
    #: docs/production.md lists the kinds.
    kind: str
    message: str
    #: False for a note.
    needs_person: bool


def findings(store: Store) -> list[Finding]:
    """Ask the backend, and give what it shows."""
    workers, now = processes(store).values(), store.clock.now()
    live = fleet.live(store.fleet.record.fleet, now)
    no_presence = next((each.no_presence for each in workers if each.no_presence and each.seen > now - MINUTE), "")
    found = list(known_findings(store, read_manifests(store, live), no_presence))
    if not live and not store.fleet.unreadable:
        found.append(Finding("no_workers", "No worker is alive, so no pass can start.", True))
    return found


def read_manifests(store: Store, digests: list[str]) -> dict[str, Manifest]:
    found = store.read([MANIFEST_PREFIX + digest for digest in digests]) if digests else {}
    return {key.removeprefix(MANIFEST_PREFIX): s.record.manifest for key, s in found.items() if s.record.manifest}


def known_findings(store: Store, manifests: Mapping[str, Manifest], no_presence: str = "") -> Iterator[Finding]:
    """What the store's latest read shows. `no_presence` is why another process has none."""
    now, current, continuity = store.clock.now(), store.fleet.record.fleet, store.continuity
    if continuity.lost_at and now < continuity.lost_at + _SHOWN_FOR:
        yield Finding(
            "rollback",
            f"The backend lost its data or went back in time, as found at {_time(continuity.lost_at)}. Live workers"
            " put back what they knew, and chains resume after one lease. Check recent pauses and run-time chains.",
            True,
        )
    elif continuity.emptied_at and now < continuity.emptied_at + _SHOWN_FOR:
        yield Finding(
            "server_change",
            f"The backend's server restarted or was replaced, as found at {_time(continuity.emptied_at)}. No worker"
            " knows of anything that it lost, and chains resume after one lease.",
            False,
        )
    if clash := fleet.clash(current, manifests, now):
        name, one, other = clash
        yield Finding(
            "clash",
            f"Two apps declare a chain named {name!r}, on the queues {one!r} and {other!r}, and each pass goes to only"
            " one of them. Give each app its own namespace: Recurring(namespace=...).",
            True,
        )
    if until := fleet.clock_behind(current, now):
        yield Finding(
            "clock_step",
            f"The backend's clock has stepped back by {(until - now) // SECOND} s or more. So that nothing runs twice,"
            f" chains wait until it reads {_time(until)} again.",
            True,
        )
    for kind, message in store.cautions().items():
        yield Finding(kind, message, kind == "eviction")
    if cause := store.no_presence or no_presence:
        yield Finding("no_presence", f"Workers have no presence, so a kill costs 2 minutes. {cause}", False)
    if continuity.server.replica:
        yield Finding("replica", f"This process reads a replica, whose data may be old. {NOT_PRIMARY}", False)
    if fleet.previous_release_runs(store.fleet.record, now):
        yield Finding(
            "previous_release",
            "Workers of the previous release are running. Until 15 s after the last has gone, workers of this one serve"
            " only messages that take no lease.",
            False,
        )
    if store.fleet.unreadable:
        yield Finding(
            "newer_record",
            f"The fleet record is left alone, because {store.fleet.unreadable}. Chains go on, but this release can't"
            " change their declarations.",
            False,
        )


def _time(instant: int) -> str:
    return f"{to_datetime(instant):%Y-%m-%d %H:%M:%S} UTC"

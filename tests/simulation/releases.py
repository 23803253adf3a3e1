"""The app that is simulated, in the releases that deploys move between."""

from dramatiq import actor

from dramatiq_recurring import Recurring

#: Seconds. Every schedule here is short enough to get the shortest default lease.
LEASE = 10
SHARED = {"invoice": "ledger", "refund": "ledger", "load": "ledger"}
#: The longest that each actor's body takes, in seconds. One outlasts its lease.
DURATIONS = {"sweep": 1, "crawl": 14, "invoice": 1, "refund": 1, "extract": 2, "clean": 3, "load": 1, "audit": 1}
SEQUENCE = "pipeline"

_COMMON = {"crawl": ("after 1s", ["crawl"]), "invoice": ("every 4s", ["invoice"])}
#: For each release, each chain's schedule and steps.
RELEASES = [
    _COMMON
    | {
        "sweep": ("every 3s", ["sweep"]),
        "refund": ("after 2s", ["refund"]),
        SEQUENCE: ("every 6s", ["extract", "clean", "load"]),
    },
    _COMMON
    | {
        "sweep": ("*/5 * * * * *", ["sweep"]),
        "refund": ("after 2s", ["refund"]),
        SEQUENCE: ("every 6s", ["extract", "load", "audit"]),
    },
    _COMMON | {"sweep": ("every 2s", ["sweep"]), SEQUENCE: ("every 9s", ["load", "extract", "clean"])},
]
CHAINS = sorted({name for release in RELEASES for name in release})


def chain_of(step):
    return step if step in CHAINS else SEQUENCE


def leases_of(chain, step):
    return [chain, SHARED[step]] if step in SHARED else [chain]


def build(release, broker, work):
    """Declare one release's actors on a broker. Each has `work` as its body."""
    recurring = Recurring()
    broker.add_middleware(recurring)
    for name, (schedule, steps) in RELEASES[release].items():
        for step in steps:
            options = {"singleton": SHARED[step]} if step in SHARED else {}
            actor(work, actor_name=step, broker=broker, **options)
        if name == SEQUENCE:
            recurring.sequence(name, schedule, steps)
        else:
            recurring.declare(name, schedule)
    return recurring

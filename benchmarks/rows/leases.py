"""Sent messages under a singleton, a lease for each key, and a limit."""

import contextlib
import time
from collections.abc import Iterator
from itertools import accumulate

import psycopg
import redis

from benchmarks import recorder
from benchmarks.brokers import send, send_ordinary
from benchmarks.contenders import LIMITER, OURS_POSTGRES, OURS_REDIS, TUNED_LIMITER, Contender
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import LIMIT, Load
from benchmarks.plan import Plan
from benchmarks.probes import Probes
from benchmarks.rows.lateness import lateness_figure
from benchmarks.windows import warm_up, watch
from tests.servers import Postgres

KEYED = {"singleton": "shop:{shop}"}
#: The work that a limit is given, and the seconds after which a peer is measured by what it has finished.
CALLS, CALL_TAKES, PEER_PATIENCE = 400, 0.2, 30


def throughput(plan: Plan) -> Iterator[Figure]:
    """The messages are all queued before the workers boot, so any moving of a backlog is part of the time."""
    shapes = [
        (plan.count or 10_000, "on one lease", {"singleton": "ledger"}, 1500),
        (plan.count or 10_000, "across 1,000 keys", KEYED, 2000),
        (plan.count or 2000, f"under a limit of {LIMIT}", {"concurrency": LIMIT}, None),
    ]
    for contender in _ours(plan):
        for count, shape, options, target in shapes:
            rates = []
            for _ in range(plan.repeats):
                with Fleet(contender, Load(chains=0, actor_options=options)) as fleet:
                    send(fleet.load.broker_url, "limited", ((number % 1000, 0) for number in range(count)))
                    fleet.start_workers()
                    rates.append(count / _span(_finish(fleet, count)))
            bound = target if contender.name == OURS_REDIS.name else None
            measure = Measure(f"{count:,} no-op messages {shape}", "a second", bound, more_is_better=True)
            yield Figure(measure, contender.name, rates)


def limit_kept_busy(plan: Plan) -> Iterator[Figure]:
    title = f"{CALLS} messages of {CALL_TAKES * 1000:.0f} ms under a limit of {LIMIT}"
    beside = {
        LIMITER: (Measure(title, "a second", ratio_target=2, more_is_better=True), {}),
        TUNED_LIMITER: (
            Measure(f"{title}, beside tuned retries", "a second", more_is_better=True),
            {"min_backoff": 100, "max_backoff": 1000, "max_retries": 10**9},
        ),
    }
    for contender in _ours(plan):
        with Fleet(contender, Load(chains=0, actor_options={"concurrency": LIMIT})) as fleet:
            _start_calls(fleet)
            bodies = _finish(fleet, CALLS)
        changes = sorted(change for began, ended in bodies for change in ((began, 1), (ended, -1)))
        note = f"at most {max(accumulate(step for _, step in changes))} at once"
        busy = 100 * sum(ended - began for began, ended in bodies) / LIMIT / _span(bodies)
        yield Figure(Measure(f"{title}: busy", "%", target=95, more_is_better=True), contender.name, [busy], note)
        for measure, _ in beside.values():
            yield Figure(measure, contender.name, [CALLS / _span(bodies)])

    # They mostly wait, so they run at the same time.
    with contextlib.ExitStack() as stack:
        peers = plan.among(*beside)
        fleets = [stack.enter_context(Fleet(peer, Load(chains=0, actor_options=beside[peer][1]))) for peer in peers]
        began = [_start_calls(fleet) for fleet in fleets]
        for fleet, start in zip(fleets, began, strict=True):
            done = fleet.wait_until(lambda f=fleet: _done(f) >= CALLS, timeout=start + PEER_PATIENCE - time.time())
            bodies = recorder.bodies.read(fleet.folder)
            took = _span(bodies) if done else time.time() - start
            caveat = "" if done else f"stopped after {took:.0f} s, with {len(bodies)} finished"
            yield Figure(beside[fleet.contender][0], fleet.contender.name, [len(bodies) / took], caveat=caveat)


def beside_a_backlog(plan: Plan) -> Iterator[Figure]:
    count, seconds = plan.count or 100_000, 6
    beside = f"beside {count:,} messages of 50 ms that wait on one key"
    for contender in _ours(plan):
        with Fleet(contender, Load(chains=1, actor_options=KEYED)) as fleet:
            fleet.start_workers()
            warm_up(fleet)
            memory = []
            for marks, part in enumerate([count // 10, count - count // 10], start=1):
                send(fleet.load.broker_url, "limited", [(0, 0.05)] * part)
                # Once this has run, the workers have seen everything before it.
                send_ordinary(fleet.load.broker_url, 1)
                if not fleet.wait_until(lambda m=marks: recorder.messages.count(fleet.folder) >= m, timeout=180):
                    raise fleet.error("the workers did not get past the backlog")
                memory.append(fleet.worker_memory())
            ordinary = Probes(fleet, seconds, "probe", recorder.probes)
            other_key = Probes(fleet, seconds, "keyed_probe", recorder.keyed_probes, 1)
            [windows] = watch([fleet], seconds=seconds, patience=1)
            yield ordinary.figure(f"worst lateness, ordinary messages {beside}")
            yield other_key.figure("worst lateness, messages for another key beside them")
            measure = Measure("worst lateness, a 1 s chain that shares their lease", "ms", target=1000)
            yield lateness_figure(measure, contender.name, windows)
            note = f"from {memory[0]:.1f} MB; {count - _done(fleet):,} still waited"
            growth = fleet.worker_memory() - memory[0]
        measure = Measure("a worker's growth from a tenth of that backlog to all of it", "MB", target=5)
        yield Figure(measure, contender.name, [growth], note)


def left_behind(plan: Plan) -> Iterator[Figure]:
    count = plan.count or 20_000
    for contender in _ours(plan):
        with Fleet(contender, Load(chains=0, actor_options=KEYED, backend_apart=True)) as fleet:
            fleet.start_workers()
            time.sleep(2)  # The workers announce themselves.
            before = _stored_bytes(fleet)
            send(fleet.load.broker_url, "limited", ((number, 0) for number in range(count)))
            _finish(fleet, count)
            ended = time.monotonic()
            fleet.wait_until(lambda was=before, f=fleet: _stored_bytes(f) - was < 1000, timeout=45)
            left, note = _stored_bytes(fleet) - before, f"{time.monotonic() - ended:.0f} s after the last message"
        measure = Measure(f"what {count:,} distinct keys leave in the backend", "bytes", target=1000)
        yield Figure(measure, contender.name, [left], note)


def _ours(plan: Plan) -> list[Contender]:
    return [contender.running("leases") for contender in plan.among(OURS_REDIS, OURS_POSTGRES, compared=False)]


def _start_calls(fleet: Fleet) -> float:
    send(fleet.load.broker_url, "limited", [(0, CALL_TAKES)] * CALLS)
    fleet.start_workers()
    return time.time()


def _done(fleet: Fleet) -> int:
    return recorder.bodies.count(fleet.folder)


def _finish(fleet: Fleet, count: int) -> list[tuple[float, float]]:
    """Gives when each body began and ended."""
    if not fleet.wait_until(lambda: _done(fleet) >= count, timeout=40 + count / 300):
        raise fleet.error(f"only {_done(fleet):,} of {count:,} messages ran")
    return recorder.bodies.read(fleet.folder)


def _span(bodies: list[tuple[float, float]]) -> float:
    return max(ended for _, ended in bodies) - min(began for began, _ in bodies)


def _stored_bytes(fleet: Fleet) -> int:
    """Serialized, since a Redis hash that has emptied keeps its table for a while, and Postgres its dead rows."""
    if fleet.contender.backend is Postgres:
        records, history = (
            f"SELECT length(t::text) FROM dramatiq_recurring_{name} t" for name in ("records", "history")
        )
        with psycopg.connect(fleet.load.backend_url) as connection:
            return (
                connection.execute(f"SELECT sum(length) FROM ({records} UNION ALL {history}) rows").fetchone()[0] or 0
            )
    with redis.Redis.from_url(fleet.load.backend_url) as client:
        return sum(len(key) + len(client.dump(key) or b"") for key in client.scan_iter(count=1000))

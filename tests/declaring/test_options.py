"""No option is accepted and then ignored: the table in docs/options.md, and what the options of any chain do."""

import re
import time
from datetime import timedelta

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import CurrentMessage

from dramatiq_recurring import DeclarationError, Recurring, current_pass
from dramatiq_recurring.backends.memory import MemoryBackend
from dramatiq_recurring.declaring.options import CHAIN_OPTIONS
from dramatiq_recurring.rules.records import CHAIN_PREFIX
from dramatiq_recurring.rules.terms import terms
from tests.fleet import ROOT
from tests.world import START, World

SAMPLES = {
    **dict.fromkeys(["lease_ttl", "warn_after", "max_lateness", "jitter", "stale_after"], "7s"),
    **dict.fromkeys(["concurrency", "fan_out_limit", "max_retries", "history_limit", "priority"], 3),
    **dict.fromkeys(["time_limit", "min_backoff", "max_backoff"], 7000),
    **dict.fromkeys(["starts_at", "ends_at"], "2028-01-01T00:00Z"),
    **dict.fromkeys(["singleton", "concurrency_key", "queue_name", "renamed_from"], "other"),
    "when_busy": "skip",
    "only_if": bool,
    "catch_up": "all",
    "timezone": "Asia/Tokyo",
    "enabled": False,
    "paused": True,
    "message_options": {"tenant": 1},
}
#: What an option needs beside it to mean anything.
BESIDE = {"concurrency_key": {"concurrency": 2}, "when_busy": {"singleton": True}, "lease_ttl": {"singleton": True}}
PAGE = (ROOT / "docs/options.md").read_text()
TABLE = {
    name: dict(zip(("middleware", "schedule", "step", "ordinary"), cells.split(" | "), strict=True))
    for names, cells in re.findall(r"^\| (`.*`) \| ((?:yes|no) \|.*) \|$", PAGE, re.MULTILINE)
    for name in re.findall(r"\w+", names)
}


def effect(world, kind, options):
    """All that a worker goes by when it runs this kind of actor."""
    given = lambda *kinds: options if kind in kinds else {}  # noqa: E731
    app = world.app(**given("middleware"))
    app.broker.declare_queue("other")
    scheduled = {"recurring": "0 9 * * *"} if kind in ("middleware", "decorator") else {}
    actor = app.actor(print, actor_name="job", **scheduled, **given("decorator", "step", "ordinary", "inherited"))
    if kind == "declare":
        app.recurring.declare("job", "0 9 * * *", **options)
    elif kind in ("sequence", "step"):
        app.recurring.sequence("ops", "0 9 * * *", ["job"], **given("sequence"))
    worker = world.boot(app)
    if kind in ("schedule", "inherited"):
        app.recurring.schedule("job", "0 9 * * *", **given("schedule"))
    context, name = worker.engine.context, "ops" if kind in ("sequence", "step") else "job"
    world.advance("1s")
    if kind == "ordinary":
        policy = context.plan.gated.get("job", [None])[0]
        found = [context.plan.fan_out_limits, context.plan.renamed_actors, actor.queue_name, actor.priority]
        found += [actor.options.get(each) for each in app.broker.actor_options - app.recurring.actor_options]
    else:
        [chain] = [each.record.chain for _, each in context.store.scan(CHAIN_PREFIX)]
        policy = context.plan.policy(name, "job", chain.spec.options if chain.spec.run_time else None)
        found = [chain.spec.schedule, terms(chain), context.plan.renames]
    world.stop(worker)
    return [*found, policy and vars(policy) | {"actor": None, "limits": (policy.limits.names, policy.limits.fixed)}]


def test_the_table_has_every_option():
    assert TABLE.keys() == SAMPLES.keys() == CHAIN_OPTIONS


@pytest.mark.parametrize("name", SAMPLES)
def test_an_option_has_an_effect_or_is_refused(name):
    def fresh(kind, options):
        with World(MemoryBackend(), handoff=True) as world:
            return effect(world, kind, BESIDE.get(name, {}) | options)

    for kind, cell in (dict.fromkeys(["decorator", "declare", "sequence"], "yes") | TABLE[name]).items():
        if cell == "no":
            with pytest.raises(DeclarationError, match=f"{name}.*(Set it on|Move it there)"):
                fresh(kind, {name: SAMPLES[name]})
        elif (kind, name) != ("middleware", "enabled"):  # That one stops every chain, and has tests of its own.
            kind = "inherited" if cell == "chains" else kind
            assert fresh(kind, {name: SAMPLES[name]}) != fresh(kind, {}) == fresh(kind, {}), kind


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"when_busy": "skip"}, "when_busy needs a lease. Add singleton"),
        ({"message_options": {"queue_name": "slow"}}, "Give queue_name= as an option of its own"),
        ({"timezone": "EST"}, "America/New_York"),
        ({"enabled": "false"}, "neither true nor false"),
    ],
)
def test_an_option_that_could_do_nothing_is_refused(quick_world, options, complaint):
    app = quick_world.app()
    with pytest.raises(DeclarationError, match=complaint):
        app.actor(print, **options)
        quick_world.boot(app)


def app_of(world, **options):
    """An app whose actor `job` notes the chain, the queue and the hour of each run."""
    app, ran = world.app(**options), []
    app.broker.add_middleware(CurrentMessage())

    def job():
        ran.append((current_pass().chain, CurrentMessage.get_current_message().queue_name, world.seconds // 3600))

    return app, job, ran


def test_a_chains_zone_comes_from_the_nearest_place(quick_world, tmp_path):
    (tmp_path / "jobs.toml").write_text('[actors.job]\nkey = "file"\ntimezone = "Europe/Athens"')
    app, job, ran = app_of(quick_world, timezone="Europe/Berlin", config=tmp_path / "jobs.toml")
    app.recurring.declare("job", "12:00", key="file", timezone="UTC")
    app.recurring.declare("job", "12:00", key="actor")
    app.actor(job, timezone="Asia/Tokyo")
    quick_world.boot(app)
    entries = {"call": "12:00", "again": "13:00", "text": "14:00 Europe/Berlin"}
    app.recurring.schedule_many("job", {key: {"schedule": entries[key], "timezone": "UTC"} for key in entries})
    quick_world.advance("1d")
    hours = {chain.removeprefix("job:"): hour for chain, _, hour in ran}
    assert hours == {"actor": 3, "file": 10, "call": 12, "again": 13, "text": 13}


def test_enabled_is_apart_from_an_operators_pause(quick_world):
    app, job, ran = app_of(quick_world)
    app.actor(job, enabled=False)
    quick_world.boot(app)
    for enabled, order in [(None, None), (True, None), (False, "pause"), (True, None), (True, "resume")]:
        app.recurring.schedule("job", "*:30", enabled=enabled, catch_up="skip")
        if order:
            getattr(app.recurring, order)("job")
        quick_world.advance("1h")
    assert [hour for _, _, hour in ran] == [1, 4]


@pytest.mark.parametrize("how", ["declare", "schedule"])
def test_a_chain_runs_on_its_own_queue_though_no_worker_has_the_actors(quick_world, how):
    app, job, ran = app_of(quick_world)
    app.actor(job)
    with pytest.raises(DeclarationError, match=r"no worker would consume the queue 'slow'.*declare_queue"):
        app.recurring.schedule("job", "every 1h", queue_name="slow")
    if how == "schedule":
        app.broker.declare_queue("slow")
    else:
        app.recurring.declare("job", "every 1h", queue_name="slow")
    quick_world.boot(app, queues=["slow"])
    if how == "schedule":
        app.recurring.schedule("job", "every 1h", queue_name="slow")
    quick_world.advance("1h")
    assert ran == [("job", "slow", 0), ("job", "slow", 1)]


def test_a_singleton_queue_is_taken_by_whatever_goes_to_it(quick_world):
    app = quick_world.app(singleton_queues=["default", "slow"])
    app.actor(print)
    app.recurring.declare("print", "every 1h", queue_name="slow")
    plan = app.recurring.catalog.plan(app.broker)
    assert plan.policy("print", "print", None).limits.names == ("queue:slow",)
    assert plan.gated["print"][0].limits.names == ("queue:default",)


def test_chains_that_are_due_together_run_in_order_of_priority(quick_world):
    app, job, ran = app_of(quick_world)
    app.actor(job)
    quick_world.boot(app)
    app.recurring.schedule_many("job", {n: {"schedule": "01:00", "priority": n} for n in (5, -1, 9, 2)})
    quick_world.advance("2h")
    assert [chain for chain, _, _ in ran] == ["job:-1", "job:2", "job:5", "job:9"]


def test_a_pass_may_say_when_the_next_is(quick_world):
    app, ran = quick_world.app(), []

    @app.actor(recurring="every 1d")
    def job():
        ran.append(quick_world.seconds // 3600)
        if len(ran) == 1:
            current_pass().next_in("0s")
        elif len(ran) == 2:
            current_pass().next_at(START + timedelta(hours=5))

    quick_world.boot(app)
    quick_world.advance("1d")
    assert ran == [0, 0, 5, 24]


def test_schedule_many_names_every_bad_entry_or_skips_them(quick_world):
    app = quick_world.app()
    app.actor(print)
    app.recurring.schedule_many("print", {1: "every 1h", 2: "every 1h", 9: "every 1h"})
    entries = {1: "every 2h", 2: "sometimes", 3: {"schedule": "@daily", "jiter": "1s"}, "1": "@daily", 1.5: "@daily"}

    def stored():
        return {status.name: status.schedule for status in app.recurring.status()}

    before = stored()
    with pytest.raises(DeclarationError, match=r"(?s)key '2'.*sometimes.*key '3'.*jiter.*both name.*1\.5"):
        app.recurring.schedule_many("print", entries)
    assert stored() == before
    assert list(app.recurring.schedule_many("print", entries, on_error="skip")) == [2, 3, "1", 1.5]
    assert stored() == {"print:1": "every 2h", "print:2": "every 1h"}


def test_a_table_may_keep_a_spent_one_off(quick_world):
    app, job, ran = app_of(quick_world)
    app.actor(job)
    quick_world.boot(app)
    table = {1: START + timedelta(hours=1), 2: "DTSTART:20270104T020000Z RRULE:FREQ=DAILY;COUNT=1", 3: "2028-01-01"}
    for _ in range(10):
        app.recurring.schedule_many("job", table)
        quick_world.advance("1d")
    app.recurring.schedule_many("job", table | {3: "2026-01-01"})
    assert ran == [("job:1", "default", 1), ("job:2", "default", 2)]
    assert [status.name for status in app.recurring.status()] == ["job:2"]


def test_only_if_decides_for_a_message_that_needs_no_lease(quick_world):
    app, ran, answers = quick_world.app(), [], [True, False]
    job = app.actor(lambda number: ran.append(number), actor_name="job", only_if=answers.pop)
    quick_world.boot(app)
    for number in (1, 2):
        job.send(number)
        quick_world.advance("1s")
    assert (ran, quick_world.dead_letters["default"]) == ([2], [])


def test_a_sent_message_is_skipped_past_max_lateness_but_a_delay_is_not_lateness(monkeypatch):
    broker, ran, clock = StubBroker(), [], time.time_ns
    broker.add_middleware(Recurring())
    job = dramatiq.actor(lambda name: ran.append(name), actor_name="job", broker=broker, max_lateness="10m")
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time_ns", lambda: clock() - 3600 * 10**9)
        job.send("late")
        job.send_with_options(args=("delayed",), delay=1)
    job.send("on time")
    worker = dramatiq.Worker(broker, worker_timeout=50)
    worker.start()
    try:
        broker.join("default", timeout=60_000)
        worker.join()
    finally:
        worker.stop()
    assert sorted(ran) == ["delayed", "on time"]

"""The command, in this process, on real backends. Workers step a manual clock that starts at the present."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
import tzdata
from rich.cells import cell_len

from dramatiq_recurring.backends import backend_for_url
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.rules.records import chain_key
from tests.servers import HOST, free_port
from tests.world import World

from .conftest import HOSTILE, HOSTILE_SHOWN, assert_error, without_colour


def test_status_has_a_row_for_each_chain_with_failures_first(site):
    lines = site.run("status").out.splitlines()
    assert lines[0].split() == ["CHAIN", "SCHEDULE", "STATE", "LAST", "RECENT", "NEXT"]
    assert re.fullmatch(r"alerts +every 1h +failing +failed \w+ ago +F +in \w+", lines[1])
    assert lines[2].startswith("  failed: ValueError")
    assert re.fullmatch(r"ops +Mon..Fri .* Australia/Melbourne +scheduled +- +in \d+d", lines[3])
    assert lines[4] == "  steps: first > second"
    assert re.fullmatch(r"sweep +every 1h +scheduled +ok \w+ ago +\. +in \w+", lines[5])
    assert lines[7:9] == ["3 chains, 1 failing, and 1 problem with the fleet.", "2 scheduled, 1 failing."]


def test_status_filters(site):
    site.run("pause", "sweep")
    for filters, expected in [
        ([], ["alerts", "sweep", "ops"]),
        (["sw"], ["sweep"]),
        (["*e*s"], ["alerts"]),
        (["second"], ["ops"]),
        (["--state", "failing"], ["alerts"]),
        (["--state", "paused", "--state", "scheduled"], ["sweep", "ops"]),
        (["--problems"], []),
        (["--limit", "1"], ["alerts"]),
    ]:
        assert [chain["name"] for chain in site.json("status", *filters)] == expected, filters


def test_a_long_status_shows_problems_first_and_states_its_limit(site):
    site.code.recurring.schedule_many("sync", dict.fromkeys(range(120), "every 1h"))
    site.backend.commit("v", [[Write(chain_key("zebra"), "", "not JSON")]])
    out = site.run("status").out
    assert out.splitlines()[1].split()[:2] == ["zebra", "unreadable"]
    assert out.count("sync:") == 46
    assert "124 chains, 1 with problems" in out
    assert "Showing 50, problems first" in out
    assert site.run("status", "--limit", "0").out.count("sync:") == 120
    assert len(site.json("status")) == 124


def test_status_fits_80_columns_and_keeps_names_and_schedules_whole(site):
    name = "sync:" + "東京" * 12
    site.code.recurring.schedule("sync", "every 1h", key="東京" * 12)
    out = site.run("status", terminal=True).out
    assert "\x1b[" in out
    lines = without_colour(out).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert name in lines
    assert f"  schedule: {site.status('ops').schedule}" in lines


@pytest.mark.parametrize("terminal", [False, True])
def test_the_text_of_users_stays_text(site, terminal):
    name = f"sync:{HOSTILE}"
    site.code.recurring.schedule("sync", "every 1h", key=HOSTILE)
    for argv in (["pause", name, "--reason", HOSTILE], ["status"], ["history", name], ["history", "alerts"]):
        out = site.run(*argv, terminal=terminal).out
        out = without_colour(out) if terminal else out
        assert out.replace("\n", "").isprintable()
        assert HOSTILE_SHOWN[:30] in out
    out = site.run("status", "sync", "--json", terminal=terminal).out
    assert out.removesuffix("\n").isprintable()
    assert [(chain["name"], chain["reason"]) for chain in json.loads(out)] == [(name, HOSTILE)]


def test_history_lists_passes_newest_first(site):
    site.run("trigger", "ops")
    site.advance("3s")
    site.advance("1h")
    assert re.findall(r"step (\w+), triggered", site.run("history", "ops").out) == ["second", "first"]
    assert [past["actor"] for past in site.json("history", "first")] == ["first"]
    later, earlier = site.json("history", "sweep")
    assert later["started_at"] > earlier["started_at"]
    assert site.run("history", "alerts").out.count(" failed ") == 2


def test_pause_and_resume(site):
    assert site.run("pause", "sweep", "--reason", "migration").code == 0
    assert "  paused: migration\n" in site.run("status").out
    site.advance("1h")
    assert site.passes == ["sweep"]
    assert site.json("resume", "sweep") == {"name": "sweep", "paused": False}
    site.advance("3s")
    assert site.passes == ["sweep", "sweep"]


def test_trigger_runs_one_step(site):
    assert site.run("trigger", "second").code == 0
    site.advance("3s")
    assert site.passes == ["sweep", "second"]


def test_cancel_says_when_nothing_is_running(site):
    assert site.json("cancel", "sweep") == {"name": "sweep", "cancelled": False}


def test_remove_deletes_only_what_no_worker_declares(site):
    site.code.recurring.schedule("sync", "every 1h", key="acme")
    assert site.run("remove", "sync:acme").code == 0
    assert_error(site.run("remove", "sweep"), "A live worker declares 'sweep'")
    assert [chain.name for chain in site.control.status()] == ["alerts", "ops", "sweep"]
    assert site.run("remove", "sweep", "--force").code == 0 and not site.control.status("sweep")
    assert_error(site.run("release", "sweep"), "is not an old name")


def test_a_wrong_name_suggests_the_nearest(site):
    for command in ("status", "history", "pause", "resume", "trigger", "cancel", "remove"):
        assert_error(site.run(command, "swep"), "Did you mean 'sweep'?")


def test_check_passes_a_healthy_fleet(make_site):
    site = make_site(offset=timedelta(0))
    result, report = site.run("check"), site.json("check")
    verdict, *notes = result.out.splitlines()
    assert (result.code, verdict, result.err) == (0, "3 chains, none with problems, but 1 failing.", "")
    # The tests' Redis has no persistence.
    assert notes == [f"Note: {finding['message']}" for finding in report.pop("findings")]
    assert report == {"healthy": True, "chains": 3, "unhealthy": []}


def test_check_names_each_problem_when_every_worker_is_dead(make_site):
    site = make_site(offset=-timedelta(days=3))
    result = site.run("check")
    assert result.code == 1
    assert "sweep: stale: no success for 3d; overdue: due 3d ago" in result.out
    assert result.out.count("Problem: No worker is alive") == 1
    assert {chain["name"]: chain["problems"] for chain in site.json("check")["unhealthy"]} == {
        "alerts": ["stale", "overdue"],
        "sweep": ["stale", "overdue"],
    }
    assert re.search(r"sweep .* 3d late\n  ! stale", site.run("status", "--problems").out)


def test_check_cannot_tell_from_an_empty_namespace(run, backend_server, namespace):
    assert_error(run("check", "--backend", backend_server.url, "--namespace", namespace), "no chains", namespace)


def test_check_reports_stranded_messages_though_there_is_no_chain(run, backend_server, namespace):
    start = datetime.now(UTC) - timedelta(hours=1)
    with closing(backend_for_url(backend_server.url, namespace)) as backend, World(backend, True, start) as world:
        app, storer = world.app(), world.app()
        storer.actor(lambda: None, actor_name="sync", singleton=True)

        @app.actor(singleton=True)
        def sync():
            sync.send()
            world.advance("1s")
            world.clock.workers.clear()

        world.boot(app)
        sync.send()
        world.boot(storer)
        world.advance("5s")
    result = run("check", "--backend", backend_server.url, "--namespace", namespace)
    assert result.code == 1 and "1 messages of 'sync'" in result.out


def test_check_names_a_declared_chain_that_the_backend_lacks(make_site, importable, run):
    make_site(offset=timedelta(0))
    app = importable()
    app.actor(lambda: None, actor_name="sweep", recurring="every 1h")
    assert run("--app", "shop:broker", "check").code == 0
    app.actor(lambda: None, actor_name="new", recurring="every 1h")
    result = run("check", "--app", "shop:broker")
    assert result.code == 1
    assert result.out.startswith("new: missing")
    assert "  ! missing: the app declares it" in run("--app", "shop:broker", "status", "new").out


def test_reading_writes_nothing(make_site, importable, run):
    site = make_site(offset=-timedelta(days=3))
    importable().actor(lambda: None, actor_name="new", recurring="every 1h")
    before = sorted(site.backend.scan("")), sorted(site.backend.history(chain_key("sweep")))
    for argv in (
        ["status"],
        ["check"],
        ["history", "sweep"],
        ["status", "sweep"],
        ["upcoming"],
        ["next", "@daily"],
        ["schema"],
    ):
        assert site.run(*argv).out
        assert run("--app", "shop:broker", *argv).out
    assert (sorted(site.backend.scan("")), sorted(site.backend.history(chain_key("sweep")))) == before


def test_reading_creates_no_tables_and_schema_does(run, postgres_server, namespace):
    import psycopg

    with psycopg.connect(postgres_server.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {namespace}")
    url = f"{postgres_server.url.rpartition('/')[0]}/{namespace}"
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    assert "no chains" in run("--backend", url, "status").out
    assert_error(run("--backend", url, "check"), "no chains")
    with psycopg.connect(url, autocommit=True) as connection:
        assert connection.execute(tables).fetchall() == []
        connection.execute(run("schema").out)
        assert ("dramatiq_recurring_records",) in connection.execute(tables).fetchall()


def test_the_environment_supplies_what_the_options_leave_out(site, run, backend_server, namespace, monkeypatch):
    monkeypatch.setenv("DRAMATIQ_RECURRING_BACKEND", backend_server.url)
    monkeypatch.setenv("DRAMATIQ_RECURRING_NAMESPACE", namespace)
    assert json.loads(run("--json", "check").out)["chains"] == 3
    assert_error(run("--namespace", "other", "check"), "'other'")


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
def test_an_unreachable_backend_is_one_line_with_no_password(run, scheme):
    result = run("check", "--backend", f"{scheme}://user:hunter2@{HOST}:{free_port()}/0")
    assert_error(result, "refused")
    assert "hunter2" not in result.err


@pytest.mark.parametrize(
    ("argv", "phrase"),
    [
        ([], "COMMAND"),
        (["check"], "--app MODULE"),
        (["check", "redis://:hunter2@cache"], "redis://:***@cache"),
        (["check", "--backend", "mysql://root:hunter2@db"], "starts with mysql://"),
        (["check", "--app", "no_such_module"], "No module named 'no_such_module'"),
        (["check", "--app", "json:broker"], "does not define"),
        (["check", "--app", "json", "--namespace", "x"], "its own backend and namespace"),
        (["check", "--import", "json"], "Give --app too"),
        (["status", "--limit", "-1"], "'-1' is not a whole number"),
        (["status", "--state", "asleep"], "paused"),
        (["next", "60"], "every 60s"),
        (["next", "@daily", "--timezone", "Mars/Olympus"], "Mars/Olympus"),
        (["next", "@daily", "--after", "soon"], "'soon' is not an ISO time"),
        (["next", "@daily", "--count", "0"], "from 1 to"),
    ],
)
def test_a_mistake_is_one_line(run, argv, phrase):
    result = run(*argv)
    assert_error(result, phrase)
    assert "hunter2" not in result.err


def test_next_previews_a_schedule_across_a_clock_change(run):
    argv = ["next", "0 10 * * *", "--timezone", "Australia/Melbourne", "--after", "2027-04-03T09:00", "--count", "2"]
    assert json.loads(run(*argv, "--json").out) == ["2027-04-03T10:00:00+11:00", "2027-04-04T10:00:00+10:00"]
    explanation, *times = run(*argv).out.splitlines()
    assert explanation.endswith("(Australia/Melbourne)")
    assert f"tzdata {tzdata.IANA_VERSION}" in explanation
    assert times == ["  Sat 2027-04-03 10:00:00+11:00", "  Sun 2027-04-04 10:00:00+10:00"]


def test_next_stops_where_a_dated_schedule_does(run):
    out = run("next", "2030-01-01 09:00", "--after", "2029-01-01T00:00Z").out
    assert out.splitlines()[1:] == ["  Tue 2030-01-01 09:00:00+00:00", "It has no later occurrence."]


def test_next_follows_the_zone_of_an_app(run, importable):
    importable(timezone="Asia/Tokyo")
    assert json.loads(run("--app", "shop:broker", "next", "@daily", "--json").out)[0].endswith("T00:00:00+09:00")

"""A small Django project, `django_project`, run by its own `manage.py`."""

import json
import os
import re
import subprocess
import sys

import psycopg
import pytest

from tests.fleet import ROOT, Command, wait_until

PROJECT = ROOT / "tests" / "django_project"
BUSY = """
import django
django.setup()
import time, dramatiq
from tests.appkit import note

dramatiq.actor(lambda: note("slow"), actor_name="slow", recurring="every 2s")
dramatiq.actor(lambda: note("fast"), actor_name="fast", recurring="every 500ms")

@dramatiq.actor(singleton=True)
def charged():
    time.sleep(0.02)
    note("charged")

class Once(dramatiq.Middleware):
    def before_worker_boot(self, broker, worker):
        if broker.client.set(broker.namespace + ":sent", 1, nx=True):
            for _ in range(50):
                charged.send()

class Orderly(dramatiq.Middleware):
    # AdminMiddleware writes "enqueued" over "done" if a message with no delay runs before its sender's hook.
    def before_enqueue(self, broker, message, delay):
        if delay is None:
            broker.client.set(message.message_id, 1, ex=30)

    def after_enqueue(self, broker, message, delay):
        broker.client.delete(message.message_id)

    def before_process_message(self, broker, message):
        while broker.client.exists(message.message_id):
            time.sleep(0.01)

dramatiq.get_broker().add_middleware(Once())
dramatiq.get_broker().middleware.insert(0, Orderly())
"""


@pytest.fixture
def project(make_fleet, redis_server, postgres_server, namespace):
    """A fleet with a database of its own, which is also its backend."""
    with psycopg.connect(postgres_server.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {namespace}")
    url = f"{postgres_server.url.rpartition('/')[0]}/{namespace}"
    fleet = make_fleet(redis_server.url, url)
    # The backend has to come from the settings, and the namespace from the environment.
    fleet.environment |= {"DRAMATIQ_RECURRING_BACKEND": "", "SHOP_DATABASE": url}
    fleet.environment["PYTHONPATH"] += os.pathsep + str(fleet.folder)
    return fleet


def manage(project, *argv, settings=None):
    """`settings` is source to run after the project's own."""
    if settings is not None:
        (project.folder / "changed.py").write_text(f"from settings import *\n{settings}")
        argv = (*argv, "--settings", "changed")
    environment = os.environ | project.environment
    argv = (sys.executable, "-B", "manage.py", *argv)
    return subprocess.run(argv, cwd=PROJECT, env=environment, capture_output=True, text=True)


def test_a_chain_runs_under_rundramatiq_and_leaks_no_connection(project):
    assert manage(project, "migrate").returncode == 0
    argv = [sys.executable, PROJECT / "manage.py", "rundramatiq", "-p", "1", "-t", "2", "--path", PROJECT]
    project.commands["w"] = worker = Command("w", argv, project.folder, os.environ | project.environment)
    assert project.wait_for("restocked", 2)[0].values == list(range(6))

    chains = {chain["name"]: chain for chain in json.loads(manage(project, "recurring", "status", "--json").stdout)}
    assert chains["new_year"]["schedule"] == "0 10 1 1 * Australia/Melbourne"
    assert manage(project, "recurring", "pause", "restock").returncode == 0
    assert manage(project, "recurring", "check").returncode == 0
    project.wait_until(lambda: project.control.status("restock")[0].state == "paused")
    rerun = manage(project, "recurring", "trigger", "restock", "--wait", "--json")
    assert (rerun.returncode, json.loads(rerun.stdout)["outcome"]) == (0, "succeeded")
    assert "(Australia/Melbourne)" in manage(project, "recurring", "status", "new_year").stdout

    threads = {event.thread for event in project.events("connected")}
    assert {"recurring-sender", "dramatiq-recurring-fan-out"} <= threads
    with psycopg.connect(project.backend_url, autocommit=True) as database:
        done = "SELECT FROM django_dramatiq_task WHERE actor_name = 'restock' AND status = 'done'"
        assert database.execute(done).rowcount >= 2
        ours = "SELECT FROM pg_stat_activity WHERE application_name = 'shop' AND datname = current_database()"
        project.wait_until(lambda: database.execute(ours).rowcount == 0, timeout=20)
    assert worker.process.poll() is None
    assert "Traceback" not in worker.log


def test_no_row_of_the_admin_is_left_unfinished(project, handoff):
    (project.folder / "busy.py").write_text(BUSY)
    settings = f"DRAMATIQ_RECURRING['HANDOFF'] = {handoff}\nDRAMATIQ_AUTODISCOVER_MODULES = []"
    assert manage(project, "migrate", settings=settings).returncode == 0
    project.environment |= {"DJANGO_SETTINGS_MODULE": "changed", "dramatiq_worker_timeout": "100"}
    project.environment["PYTHONPATH"] += os.pathsep + str(PROJECT)
    first = project.start(module="busy")
    project.start(module="busy", wait=False)
    project.wait_for("slow", 2)
    # Each of these leaves a successor that will never run.
    project.control.trigger("slow")
    first.terminate()
    assert first.wait() == 0
    project.wait_for("charged", 50)
    project.wait_for("slow", len(project.events("slow")) + 1)
    for name in ("slow", "fast"):
        project.control.pause(name)

    with psycopg.connect(project.backend_url, autocommit=True) as database:
        query = "SELECT actor_name, queue_name, status, count(*) FROM django_dramatiq_task GROUP BY 1, 2, 3"

        def rows():
            found = {row[:3]: row[3] for row in database.execute(query)}
            return {key: n for key, n in found.items() if key[0] == "charged" or key[2] != "skipped"}

        def ran():
            return {(name, "default", "done"): len(project.events(name)) for name in ("slow", "fast", "charged")}

        wait_until(lambda: rows() == ran(), 30, lambda: (rows(), ran()))
    assert not any("Traceback" in command.log for command in project.commands.values())


def test_check_sees_the_tasks_modules(project):
    done = manage(project, "recurring", "check")
    assert done.returncode == 1
    assert re.findall(r"^(\w+): missing", done.stdout, re.MULTILINE) == ["new_year", "restock"]


def test_an_error_is_one_line(project):
    done = manage(project, "recurring", "pause", "nothing")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "no chain named 'nothing'" in done.stderr


def test_the_documented_settings_work(project):
    [source] = re.findall(r"```python\n(# settings.py\n.*?)```", (ROOT / "docs/django.md").read_text(), re.DOTALL)
    source = source.replace("redis://localhost:6379/0", project.environment["FLEET_BROKER"])
    done = manage(project, "recurring", "next", "@daily", "--json", settings=source)
    assert json.loads(done.stdout)[0].endswith("T00:00:00+09:00"), done.stderr


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ("DRAMATIQ_RECURRING = {'NAMESPASE': 'x'}", "Did you mean 'NAMESPACE'?"),
        ("DRAMATIQ_RECURRING = {'ENABLED': 'false'}", "Write True or False"),
        ("DRAMATIQ_RECURRING = {'WARN_AFTER': 60}", "warn_after"),
    ],
)
def test_a_wrong_setting_stops_the_project(project, settings, phrase):
    done = manage(project, "check", settings=settings)
    assert done.returncode != 0
    assert phrase in done.stderr.splitlines()[-1]

"""docs/on-call.md, followed with the real command and a real worker, after three nights on a manual clock."""

import os
import re
import shlex
import subprocess
import sys
from datetime import UTC, datetime, timedelta

from dramatiq_recurring.backends import backend_for_url
from tests.fleet import ROOT
from tests.world import World

PAGE = (ROOT / "docs" / "on-call.md").read_text()
OPTIONS = {"recurring": "03:00 Europe/Berlin", "max_retries": 1}


def nightly_export():
    raise OSError(28, "No space left on device")


def test_three_commands_find_the_cause_rerun_the_night_and_confirm_it(make_fleet, redis_server, namespace):
    fleet = make_fleet(redis_server.url, redis_server.url)
    backend = backend_for_url(redis_server.url, namespace)
    with World(backend, handoff=True, start=datetime.now(UTC) - timedelta(days=3)) as past:
        app = past.app()
        app.actor(nightly_export, **OPTIONS)
        past.boot(app)
        past.advance("3d")
    backend.close()
    fleet.write(f"""
        set_up()

        @dramatiq.actor(**{OPTIONS})
        def nightly_export():
            note("exported")
    """)
    fleet.start()

    def run(command):
        argv = [sys.executable, "-m", "dramatiq_recurring", *shlex.split(command)]
        done = subprocess.run(argv, env=os.environ | fleet.environment, capture_output=True, text=True)
        assert done.returncode == 0, done
        return done.stdout

    find, rerun, confirm = re.findall(r"^\$ dramatiq-recurring (.*)", PAGE, re.MULTILINE)
    found = run(find)
    assert "in nightly_export\n" in found and "| OSError: [Errno 28] No space left on device" in found
    [(offered, night)] = re.findall(r"To run it again: (.* --at (\S+) .*)", found)
    assert offered == re.sub(r"--at \S+", f"--at {night}", rerun)
    assert "nightly_export succeeded" in run(offered)
    assert fleet.events("exported", occurrence=datetime.fromisoformat(night).timestamp())
    assert re.search(rf"succeeded .*\n  triggered, for {re.escape(night)}", run(confirm))

    others = re.findall(r"\| `(.*)` \|", PAGE)
    assert others
    for command in others:
        run(command)

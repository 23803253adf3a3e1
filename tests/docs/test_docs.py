"""The examples in the docs and in examples/ run."""

import re
import subprocess
import sys

import pytest

from tests.fleet import ROOT

STUB = """\
import dramatiq, dramatiq.brokers.stub, dramatiq_recurring
dramatiq.set_broker(dramatiq.brokers.stub.StubBroker())
dramatiq.get_broker().add_middleware(dramatiq_recurring.Recurring())
"""
# Booting a worker is what checks declarations as a whole.
BOOT = "\ndramatiq_recurring.get_recurring().catalog.plan(dramatiq.get_broker())"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(*argv):
    done = subprocess.run([sys.executable, *argv], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


# A block that starts by naming its file is part of an app, and has a test of its own.
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(source, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, source in enumerate(blocks(page), 1)
        if not re.match(r"# \S+\.py", source)
    ],
)
def test_a_python_block_runs(source):
    run("-c", STUB + source + BOOT)


def test_the_readme_app_runs_under_dramatiq(make_fleet, redis_server):
    fleet = make_fleet(redis_server.url)
    (fleet.folder / "tasks.py").write_text(blocks(ROOT / "README.md")[0])
    fleet.start(module="tasks", REDIS_URL=redis_server.url)
    fleet.wait_until(
        lambda: {s.name: s.recent[:1] for s in fleet.control.status()}.get("deliver_webhooks") == ("succeeded",)
    )


def test_the_jobs_file_in_the_docs_loads(quick_world, tmp_path):
    (tmp_path / "jobs.toml").write_text(blocks(ROOT / "docs/sequences.md", "toml")[0])
    app = quick_world.app(config=tmp_path / "jobs.toml")
    for name in ("prs_digest", "sync_strings", "reports.send"):
        app.actor(lambda kind=None: None, actor_name=name)
    quick_world.boot(app)
    quick_world.advance("1d")
    passes = {status.name: status.passes for status in quick_world.control.status()}
    assert passes == {"weekday-ops": 2, "reports.send:daily": 1, "reports.send:weekly": 1}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_weekday_queue_example():
    output = run(ROOT / "examples/weekday_queue.py")
    assert output.count("10:00  posted the summary") == 5
    assert "refresh_rota: 169 passes" in output


def test_the_reaction_poll_example():
    output = run(ROOT / "examples/reaction_poll.py")
    assert "256 requests" in output and "12 deleted and retired" in output

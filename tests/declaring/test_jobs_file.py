import pytest
from dramatiq.middleware import CurrentMessage

from dramatiq_recurring import DeclarationError

JOBS = """\
# Café hours
[actors.reports.daily]
schedule = "every 2h"
kwargs = { team = "ops" }

[actors."reports.weekly"]
warn_after = "1m"

[[actors.sync]]
warn_after = "7m"

[[actors.sync]]
warn_after = "9m"
schedule = "every 1h"
key = "eu"
args = ["eu"]
only_if = "builtins:bool"

[[actors.sync]]
schedule = "every 3h"
key = "us"
args = ["us"]

[sequences.ops]
schedule = "Mon..Fri 10:00"
steps = ["b", "a"]
stop_on_failure = true
"""


@pytest.fixture
def boot(quick_world, tmp_path):
    def boot(content):
        path, ran = tmp_path / "jobs.toml", []
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        app = quick_world.app(config=path)
        app.actor(
            lambda team: ran.append(team),
            actor_name="reports.daily",
            **({"recurring": "every 24h"} if b"team" in path.read_bytes() else {}),
        )
        app.actor(lambda: None, actor_name="reports.weekly", recurring="every 7d", warn_after="1h")
        app.actor(lambda region: ran.append(region), actor_name="sync")
        for name in "ab":
            app.actor(lambda name=name: ran.append(name), actor_name=name)
        quick_world.boot(app)
        return ran

    return boot


@pytest.mark.parametrize("content", [JOBS, JOBS.replace("\n", "\r\n").encode("utf-8-sig")], ids=["clean", "windows"])
def test_the_file_wins_over_the_decorator(quick_world, boot, content):
    ran = boot(content)
    assert {status.name: status.schedule for status in quick_world.control.status()} == {
        "ops": "Mon..Fri 10:00 UTC",
        "reports.daily": "every 2h",
        "reports.weekly": "every 7d",
        "sync:eu": "every 1h",
        "sync:us": "every 3h",
    }
    assert quick_world.status("reports.weekly").stale_at.minute == 1 + 2
    assert [quick_world.status(f"sync:{key}").stale_at.minute for key in ("eu", "us")] == [9 + 2, 7 + 2]
    quick_world.advance("10h 30m")
    assert (ran.count("ops"), ran.count("eu"), ran.count("us")) == (6, 0, 4)
    assert [name for name in ran if name in "ab"] == ["b", "a"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('[actors.a]\nshedule = "every 1h"', r"\[actors.a\] has an unknown key 'shedule'. Did you mean 'schedule'"),
        ('[actors.reports.wekly]\nwarn_after = "1m"', "no actor named 'reports.wekly'. Did you mean 'reports.weekly'"),
        ('[actor.a]\nschedule = "every 1h"', "no section 'actor'. Did you mean 'actors'"),
        ("[actors.a]\nschedule = 60", "60 has no unit"),
        ("[actors.a]\ntime_limit = 30", '30 has no unit. Write "30s"'),
        ('[actors]\na = "every 1h"', "Put settings under a heading"),
        ('[actors.a]\nonly_if = "no_such_module:f"', "can't import 'no_such_module:f'"),
        ('[sequences.ops]\nsteps = ["a"]', "needs a schedule and steps"),
        ('[sequences.ops]\nschedule = "10:00"\nsteps = []', "has no steps"),
        ('[actors.a]\nschedule = "every 1h"\n[sequences.ops]\nschedule = "10:00"\nsteps = ["a"]', "of its own"),
        ("[actors.a\n", "not valid TOML.*line 1"),
        pytest.param("[actors.a]".encode("utf-16"), "Save it as UTF-8", id="utf-16"),
    ],
)
def test_a_mistake_stops_the_boot_and_names_the_file(boot, content, complaint):
    with pytest.raises(DeclarationError, match=f"jobs.toml.*{complaint}"):
        boot(content)


def test_message_options_from_the_file_or_a_call_are_on_each_pass(world, tmp_path):
    (tmp_path / "jobs.toml").write_text('[actors.filed]\nschedule = "every 1h"\nmessage_options = { team = "ops" }')
    app, seen = world.app([CurrentMessage()], config=tmp_path / "jobs.toml"), []

    def note():
        message = CurrentMessage.get_current_message()
        seen.append((message.actor_name, message.options.get("team")))

    for name in ("filed", "stored"):
        app.actor(note, actor_name=name)
    world.boot(app)
    app.recurring.schedule("stored", "every 1h", message_options={"team": "billing"})
    world.advance("90m")
    assert sorted(seen) == [("filed", "ops")] * 2 + [("stored", "billing")] * 2

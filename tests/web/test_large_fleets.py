"""The dashboard when tenants are too many to hold in memory."""

from dramatiq_recurring.operations import overview, selection
from dramatiq_recurring.web import shared
from dramatiq_recurring.web.survey import Survey
from tests.world import World

from .conftest import client_for
from .test_pages import names, words


def shrink(monkeypatch):
    monkeypatch.setattr(overview, "LARGE", 10)
    monkeypatch.setattr(overview, "EXAMPLES", 3)


def test_an_exact_name_or_key_comes_first_and_a_prefix_needs_no_scan(backend, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(selection, "FOUND_LIMIT", 5)
    with World(backend, handoff=True) as world:
        app = world.app()
        app.actor(lambda: None, actor_name="sync")
        world.boot(app)
        app.recurring.schedule_many("sync", dict.fromkeys([*range(1, 800), "big-acme"], "0 0 1 1 *"))
        world.control.reschedule("sync:17", "0 0 2 1 *")
        client = client_for(world.control)
        assert names(client.get("/?q=ACME")) == names(client.get("/?q=*g-a")) == ["sync:big-acme"]
        monkeypatch.setattr(overview.Reader, "scan", None)
        monkeypatch.setattr(shared, "FRESH", 1000)
        assert names(client.get("/?q=7"))[:2] == ["sync:7", "sync:17"]
        for search in ("sync:7", " SYNC:7 "):
            assert names(client.get("/", query_string={"q": search}))[:5] == [f"sync:{n}" for n in (7, 70, 71, 72, 73)]


def test_a_chain_that_is_not_listed_is_counted_and_can_be_found(busy, monkeypatch):
    shrink(monkeypatch)
    client, listed = client_for(busy.control), {chain.name for chain in Survey(busy.control).chains}
    unlisted = [f"sync_shop:{shop}" for shop in range(10, 30) if f"sync_shop:{shop}" not in listed]
    assert len(unlisted) > 10 and names(client.get(f"/?q={unlisted[0]}")) == unlisted[:1]
    assert f"{sum(f'sync_shop:{n}' not in listed for n in range(30))} more like these are counted" in words(
        client.get("/?actor=sync_shop")
    )
    assert "sync_shop 30 chains" in words(client.get("/"))


def test_a_secret_passed_by_position_is_hidden(quick_world):
    app = quick_world.app()
    login = app.actor(lambda user, password: None, actor_name="login")
    quick_world.boot(app)
    app.recurring.schedule(login, "every 1d", args=["sam", "sesame"])
    assert "Arguments 1: sam 2: ***" in words(client_for(quick_world.control).get("/chain?name=login"))


def test_a_crowds_row_shows_the_pass_that_is_due_first(quick_world, monkeypatch):
    shrink(monkeypatch)
    app = quick_world.app()
    app.actor(lambda: None, actor_name="sync")
    quick_world.boot(app)
    app.recurring.schedule_many("sync", {key: f"{(key + 30) % 60} 9 * * *" for key in range(60)})
    assert [row.soonest.name for row in Survey(quick_world.control).rows] == ["sync:30"]
    monkeypatch.setattr(overview, "_count", lambda *args: None)
    assert [row.soonest.name for row in Survey(quick_world.control).rows] == ["sync:30"]

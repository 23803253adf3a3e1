"""The dashboard when tenants are too many to hold in memory."""

import re

import pytest

from dramatiq_recurring.operations import overview
from dramatiq_recurring.web.survey import Survey

from .conftest import client_for
from .test_pages import names, words


def shrink(monkeypatch):
    monkeypatch.setattr(overview, "LARGE", 10)
    monkeypatch.setattr(overview, "EXAMPLES", 3)


@pytest.mark.parametrize("query", ["", "actor=sync_shop", "state=scheduled", "q=SHOP", "q=shop:2", "q=mail", "q=nil"])
def test_counts_and_the_load_are_those_of_a_full_listing(busy, monkeypatch, query):
    def look():
        client = client_for(busy.control)
        page, timeline = client.get(f"/?{query}").text, client.get(f"/timeline?window=24h&{query}").text
        # Only what is to come, since a chain with a lane of its own adds its whole history.
        load = re.findall(r'(?s)<li class="load".*?class="due" d="([^"]*)', timeline)
        busiest = re.findall(r"The busiest time ahead.*", timeline)[:1]
        counts = re.findall(r'(?s)<h1>.*?</h1>|<ul class="chips".*?</ul>', page)
        return counts, [re.findall(r"M\d+", path) for path in load], busiest

    full = look()
    shrink(monkeypatch)
    assert look() == full and len(full[0]) == 2 and len(full[1]) == (query != "q=nil")


def test_a_chain_that_is_not_listed_is_counted_and_can_be_found(busy, monkeypatch):
    shrink(monkeypatch)
    client, listed = client_for(busy.control), {item.chain.name for item in Survey(busy.control).items}
    unlisted = [f"sync_shop:{shop}" for shop in range(10, 30) if f"sync_shop:{shop}" not in listed]
    assert len(unlisted) > 10 and names(client.get(f"/?q={unlisted[0]}")) == unlisted[:1]
    assert f"{38 - len(listed)} more like these are counted" in words(client.get("/?actor=sync_shop"))
    assert "sync_shop 30 chains" in words(client.get("/"))


def test_a_secret_passed_by_position_is_hidden(quick_world):
    app = quick_world.app()
    login = app.actor(lambda user, password: None, actor_name="login")
    quick_world.boot(app)
    app.recurring.schedule(login, "every 1d", args=["sam", "sesame"])
    assert '[["sam", "***"], {}]' in words(client_for(quick_world.control).get("/chain?name=login"))

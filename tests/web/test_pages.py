"""What the pages say."""

import html
import re
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import pytest

from dramatiq_recurring.web import pages, timeline
from dramatiq_recurring.web.survey import Survey

from .conftest import client_for
from .scenes import ODD, PASSWORD


def words(response):
    body = response.text.partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def names(response):
    return [html.unescape(name) for name in re.findall(r'<th scope="row">\s*<[^>]*>([^<]*)', response.text)]


def test_the_overview_puts_problems_first_with_their_causes_and_folds_tenants(busy):
    response = client_for(busy.control).get("/")
    troubled = ["broken", "old_export", "send_alerts", "sync_shop"]
    assert names(response) == [*troubled, "bill_customers", f"echo:{ODD}", "poll_reactions", "report", "send_digest"]
    for phrase in (
        "38 chains, 4 with problems, 2 failing",
        "Unreadable: it is corrupt",
        "Orphaned: no live worker declares it",
        "sync_shop 30 chains 1 failing",
        "sync_shop:7 Stale: no success yet Failed: PermissionError: the shop's token was revoked",
        f"Paused: {ODD}",
        "At 11:30 on Monday through Friday (Australia/Melbourne)",
        "Overridden: by sam, 65m ago; its own schedule is Mon..Fri 10:00 Australia/Melbourne",
    ):
        assert phrase in words(response)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"state": "failing"}, ["send_alerts", "sync_shop:7"]),
        ({"state": "problems", "actor": "sync_shop"}, ["sync_shop:7"]),
        ({"q": "  SEND  "}, ["send_alerts", "send_digest"]),
        ({"q": "shop*:29"}, ["sync_shop:29"]),
        ({"q": "2"}, [f"sync_shop:{shop}" for shop in (2, 12, *range(20, 30))]),
        ({"q": "build"}, ["report"]),
        ({"q": ODD}, [f"echo:{ODD}"]),
        ({"q": "nothing"}, []),
    ],
)
def test_filters_and_search_are_in_the_url(busy, query, expected):
    response = client_for(busy.control).get("/", query_string=query)
    assert names(response) == expected
    assert ("No chain matches" in response.text) == (not expected)


def test_pages_of_a_long_list_leave_no_chain_out(busy, monkeypatch):
    monkeypatch.setattr(pages, "ROWS", 12)
    client, path, seen = client_for(busy.control), "/?actor=sync_shop", []
    while path:
        response = client.get(path)
        seen += names(response)
        path = html.unescape("".join(re.findall(r'href="([^"]*)" rel="next"', response.text)))
    assert seen == [f"sync_shop:{shop}" for shop in (7, *range(7), *range(8, 30))]
    assert names(client.get("/?actor=sync_shop&page=99")) == seen[-6:]


def test_every_link_works_and_no_page_has_users_markup_or_a_password(busy):
    client, queue, seen, odd = client_for(busy.control), ["/"], set(), 0
    while queue:
        response = client.get(path := queue.pop())
        assert response.status_code == 200, path
        assert "<img src=x" not in response.text and PASSWORD not in response.text, path
        odd += ODD in words(response)
        for link in map(html.unescape, re.findall(r'(?:href|src)="(/[^"#]*)', response.text)):
            # Of links that differ only in a number, one will do.
            if (kind := re.sub(r"\d", "", link)) not in seen and "state=" not in path:
                seen.add(kind)
                queue.append(link)
        response.close()
    assert len(seen) > 60 and odd > 10


def test_a_chains_page(busy):
    response = client_for(busy.control).get("/chain?name=poll_reactions")
    for phrase in ("Every 20 minutes", "warn_after 1m", "count: 19", "db_password: ***", "Lease github is"):
        assert phrase in words(response)
    slow = [past for past in busy.control.history("poll_reactions") if past.duration.total_seconds() > 60]
    assert response.text.count('<rect class="slow"') == len(slow) > 0
    assert 'class="deadline"' in response.text and "Lateness" in response.text


def test_a_sequence_shows_its_steps(busy):
    assert re.search(
        "export succeeded .* build succeeded .* mail succeeded .* Now ",
        words(client_for(busy.control).get("/chain?name=report")),
    )


def test_a_failing_chains_page_leads_with_the_error_and_the_overview_links_to_its_traceback(busy):
    client = client_for(busy.control)
    link = re.search(r'class="error" href="([^"]*)', client.get("/?q=sync_shop:7").text)[1]
    page = client.get(html.unescape(link))
    assert re.search("A pass failed .* Traceback .* History .* Next .* Duration", words(page))
    assert page.text.count("<details open>") == 1


def test_a_night_has_one_date_in_the_history(quick_world):
    world, app = quick_world, quick_world.app()
    app.actor(lambda: None, actor_name="nightly", recurring="daily 04:00 Europe/Berlin")
    world.boot(app)
    world.advance("3d")
    world.control.trigger("nightly", world.control.history("nightly")[1].occurrence, by="kim")
    world.advance("5s")
    client = client_for(world.control)
    client.set_cookie("recurring_zone", "America/New_York")
    page, night = words(client.get("/chain?name=nightly")), "Mon 4 Jan 22:00 (Tue 04:00 Berlin)"
    assert f"triggered, for {night}" in page and f"trigger by kim: {night}" in page
    assert "*-*-*" not in page + words(client.get("/")) + client.get("/chain/reschedule?name=nightly").text


def test_history_shows_who_acted_and_can_show_only_failures(busy):
    client = client_for(busy.control)
    assert f"pause by {ODD}: {ODD}" in words(client.get("/chain?name=bill_customers"))
    assert "No failure is in its history" in client.get("/chain?name=report&only=failures").text
    history = words(client.get("/chain?name=send_alerts&only=failures")).partition("History")[2]
    assert f"TimeoutError: {ODD} The above exception was the direct cause" in history and "redis://app:***@" in history


def test_each_pass_links_to_its_trace(quick_world, spans):
    app = quick_world.app()
    app.actor(lambda: None, actor_name="sweep", recurring="every 1m")
    quick_world.boot(app)
    quick_world.advance("1s")
    client = client_for(quick_world.control, trace_url='https://traces.invalid/?q={"id":"{trace_id}"}')
    [span] = spans("pass sweep")
    link = f'https://traces.invalid/?q={{"id":"{span.context.trace_id:032x}"}}'
    assert link in html.unescape(client.get("/chain?name=sweep").text)


@pytest.mark.parametrize(
    ("zone", "expected"),
    [
        ("America/New_York", "19:30 (Tue 11:30 Melbourne)"),
        ("Australia/Sydney", "Tue 5 Jan 11:30 in"),
        ("../no/zone", "Tue 5 Jan 00:30 (11:30 Melbourne)"),
    ],
)
def test_times_are_in_the_readers_zone_with_the_chains_own_beside_them(busy, zone, expected):
    client = client_for(busy.control)
    client.set_cookie("recurring_zone", zone)
    assert expected in words(client.get("/chain?name=send_digest"))


@pytest.mark.parametrize(
    ("path", "status", "phrase"),
    [
        ("/chain?name=nothing", 404, "There is no chain named 'nothing'"),
        ("/chain", 404, "There is no chain named ''"),
        ("/chain?name=%00%ff", 404, "There is no chain named"),
        ("/chain?name=broken", 503, "it is corrupt"),
        ("/chain/explode?name=report", 404, "Not Found"),
        ("/?state=asleep", 400, "There is no state 'asleep'. Choose from problems, failing"),
        ("/timeline?window=1y", 400, "Choose from 2m, 10m"),
        ("/?" + urlencode({"q": "x" * 201}), 400, "over the limit of 200"),
        ("/?page=x", 200, "38 chains"),
        *((f"/chain/backfill?name=report&start={at}", 400, "is out of range") for at in ("0001-01-01", "9999-12-31")),
        ("/chain/backfill?name=report&start=99999999d+ago", 400, "Nothing was done"),
    ],
)
def test_a_wrong_address_names_its_cause(busy, path, status, phrase):
    response = client_for(busy.control).get(path)
    assert response.status_code == status
    assert phrase in words(response)


@pytest.mark.parametrize(
    ("path", "phrase"),
    [("/", "No chains yet"), ("/timeline", "No chains yet"), ("/leases", "No leases"), ("/workers", "No live workers")],
)
def test_an_empty_backend(quick_world, path, phrase):
    assert phrase in client_for(quick_world.control).get(path).text


def test_a_killed_worker_shows_as_silent(quick_world):
    quick_world.boot(quick_world.app())
    quick_world.kill(quick_world.boot(quick_world.app()))
    quick_world.advance("2m")
    assert "1 live worker, 1 silent" in words(client_for(quick_world.control).get("/workers"))


def test_leases_show_their_holders_and_waiters(quick_world):
    world, app, seen = quick_world, quick_world.app(), []

    @app.actor(recurring="0 1 * * *", singleton="bank", queue_name="own")
    def settle():
        world.advance("70s")
        seen.extend(words(client_for(world.control).get(path)) for path in ("/leases", "/"))

    app.actor(lambda: None, actor_name="refund", recurring="1 1 * * *", singleton="bank")
    world.boot(app, ["own"])
    world.boot(app, ["default"])
    world.advance("1h")
    assert "1 lease in use, with 1 waiting" in seen[0] and "bank 1 of 1 1 settle for 70s" in seen[0]
    assert "Waiting: the lease bank is held by settle" in seen[1]


def test_every_page_says_what_is_wrong_with_the_fleet(quick_world):
    for queue in ("shop", "blog"):
        app = quick_world.app()
        app.actor(lambda: None, actor_name="sweep", recurring="every 1h", queue_name=queue)
        quick_world.boot(app)
    quick_world.advance("2h")
    client = client_for(quick_world.control)
    assert "<h1>1 chain, and 1 problem with the fleet</h1>" in client.get("/").text
    for path in ("/", "/timeline", "/leases", "/workers", "/chain?name=sweep"):
        assert "Problem: Two apps declare a chain named 'sweep'" in words(client.get(path))


def slices(path):
    return [int(index) for index in re.findall(r"M(\d+)", path)]


def test_the_timeline_shows_overlaps_gaps_and_how_long_passes_take(quick_world):
    world, app = quick_world, quick_world.app()
    app.actor(lambda: world.advance("5m"), actor_name="slow", recurring="after 10m")
    app.actor(lambda: None, actor_name="fast", recurring="every 1m", history_limit=3)
    world.boot(app)
    world.advance("10m")
    world.control.pause("fast")
    app.recurring.schedule_many(app.broker.get_actor("fast"), dict.fromkeys(range(50), "30 * * * *"))
    found = Survey(world.control)
    drawn = timeline.Timeline(world.control, found, found.rows, [], "1h")
    crowd, fast, slow = sorted(drawn.lanes, key=lambda lane: (-lane.size, lane.name))
    # A slice is 30 s, and the present is the 60th.
    assert slices(slow.paths["succeeded"]) == [*range(40, 51)] and slow.known_from == 0
    assert slices(slow.paths["due"])[:11] == [*range(70, 81)]
    assert slices(crowd.paths["due"]) == [100]
    assert not fast.paths["due"] and fast.known_from == slices(fast.paths["succeeded"])[0] > 50
    assert [text for _, text in drawn.labels(ZoneInfo("Asia/Kathmandu"))][:2] == ["05:30", "05:40"]


def test_each_of_a_sequences_deadlines_names_its_step(busy):
    page = words(client_for(busy.control).get("/chain?name=report"))
    assert re.search(r"warn_after \w+ for export, \w+ for build, \w+ for mail", page)


def test_a_steps_name_leads_to_its_sequence(busy):
    client = client_for(busy.control)
    for name in ("build", "report/build"):
        assert words(client.get(f"/chain?name={name}")) == words(client.get("/chain?name=report"))


def test_search_finds_chains_by_their_old_names(quick_world):
    world, old, new = quick_world, quick_world.app(), quick_world.app()
    old.actor(lambda: None, actor_name="Sweep", recurring="every 1h")
    old.actor(lambda: None, actor_name="sync")
    worker = world.boot(old)
    old.recurring.schedule_many("sync", dict.fromkeys([7, 8], "every 1h"))
    world.advance("1m")
    world.stop(worker)
    new.actor(lambda: None, actor_name="tidy", recurring="every 1h", renamed_from="Sweep")
    new.actor(lambda: None, actor_name="pull", renamed_from="sync")
    world.boot(new)
    world.advance("1m")
    client = client_for(world.control)
    assert [names(client.get(f"/?q={search}")) for search in ("swee", "sync:7")] == [["tidy"], ["pull:7"]]

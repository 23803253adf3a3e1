"""A backend that goes back in time is repaired by the workers. Real workers, default settings."""

from itertools import pairwise

import redis

from tests import servers
from tests.production.waits import first_outcome, wait_for_ticks


def test_a_redis_that_loads_an_old_snapshot_repeats_no_job_lifts_no_pause_and_loses_no_cursor(make_fleet):
    with servers.Redis() as server, redis.Redis.from_url(server.url) as client:
        fleet = make_fleet(server.url)
        fleet.write("""
            set_up()
            dramatiq.actor(lambda: note("daily"), actor_name="daily", recurring="every 24h", queue_name="night")
            dramatiq.actor(lambda: note("mail"), actor_name="mail", recurring="every 1s")

            @dramatiq.actor(recurring="every 1s")
            def tick():
                cursor = (current_pass().state or 0) + 1
                current_pass().save(cursor)
                note("tick", cursor=cursor)
        """)
        first = fleet.start("--queues", "default")
        fleet.wait_for("mail")
        fleet.wait_until(lambda: fleet.control.status("daily"))
        client.save()
        assert not fleet.events("daily")

        second = fleet.start()
        assert first_outcome(fleet, "daily") == "succeeded"
        fleet.control.pause("mail", reason="the provider is down")
        wait_for_ticks(fleet, 3)
        mails = len(fleet.events("mail"))

        server.kill()
        server.start()
        wait_for_ticks(fleet, 4)

        [daily], [mail] = fleet.control.status("daily"), fleet.control.status("mail")
        cursors = [tick.cursor for tick in fleet.events("tick")]
        assert {
            "daily passes": len(fleet.events("daily")),
            "hours to the next": round((daily.next_at.timestamp() - fleet.events("daily")[0].occurrence) / 3600),
            "pause": (str(mail.state), mail.reason, len(fleet.events("mail")) - mails),
            "cursor went back": [(a, b) for a, b in pairwise(cursors) if b <= a],
        } == {
            "daily passes": 1,
            "hours to the next": 24,
            "pause": ("paused", "the provider is down", 0),
            "cursor went back": [],
        }
        assert "back in time" in first.log + second.log
        fleet.close()

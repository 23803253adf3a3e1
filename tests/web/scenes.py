"""Chains in every state, on a manual clock."""

from datetime import timedelta

from dramatiq_recurring import current_pass
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.rules.records import chain_key

#: Markup, a path and a query in one, which every page must keep as text.
ODD = '<img src=x> "a" & ../b?c=%41#d é'
PASSWORD = "hunter2-hunter2"


def busy(world, tenants=30):
    """Six hours of a shop's jobs. Gives the app."""
    retired = world.app()
    retired.actor(lambda: None, actor_name="old_export", recurring="every 1h")
    worker = world.boot(retired)
    world.advance()
    world.stop(worker)
    app = world.app()

    @app.actor(recurring="every 20m", warn_after="1m", singleton="github", queue_name="slow")
    def poll_reactions():
        this = current_pass()
        count = (this.state or {"count": 0})["count"] + 1
        this.save({"count": count, "cursor": ODD, "db_password": PASSWORD})
        world.advance(timedelta(seconds=20 + count * 37 % 55))

    @app.actor(recurring="0 * * * * Australia/Melbourne")
    def send_alerts():
        try:
            raise TimeoutError(ODD)
        except TimeoutError as error:
            raise ConnectionError(f"can't reach redis://app:{PASSWORD}@pager.invalid/0") from error

    @app.actor
    def sync_shop(shop):
        if shop == 7:
            raise PermissionError("the shop's token was revoked")

    app.actor(lambda: None, actor_name="send_digest", recurring="Mon..Fri 10:00 Australia/Melbourne")
    app.actor(lambda: None, actor_name="bill_customers", recurring="*/30 * * * *")
    names = ("export", "build", "mail")
    steps = [app.actor(lambda: world.advance("2m"), actor_name=name, queue_name="slow") for name in names]
    app.recurring.sequence("report", "10 */2 * * *", steps)
    world.boot(app, ["default"])
    world.boot(app, ["slow"])
    chains = {shop: {"schedule": "every 3h", "args": [shop], "jitter": "1h"} for shop in range(tenants)}
    app.recurring.schedule_many(sync_shop, chains)
    app.recurring.schedule(app.actor(lambda text: None, actor_name="echo"), "every 2h", key=ODD, args=[ODD])
    world.advance("5h")
    world.control.pause("bill_customers", ODD, by=ODD)
    world.control.reschedule("send_digest", "Mon..Fri 11:30", by="sam")
    world.advance("65m")
    return app


def corrupt(world, name):
    world.backend.commit("1", [[Write(chain_key(name), "", "{")]])

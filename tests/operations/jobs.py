"""A nightly job to operate on."""

from datetime import timedelta

from dramatiq_recurring import current_pass
from tests.world import START

NIGHTLY = "0 2 * * *"


def night(number):
    """The occurrence of `NIGHTLY` that many days after the start, which may be before it."""
    return START + timedelta(days=number, hours=2)


class Job:
    """An app with one actor, `job`, which notes each pass and fails on the occurrences in `broken`."""

    def __init__(self, world, schedule=NIGHTLY, takes=None, **options):
        self.world, self.takes = world, takes
        self.ran, self.broken = [], set()
        self.app = world.app()
        self.recurring = self.app.recurring
        options = {"actor_name": "job", "max_retries": 0} | options | ({"recurring": schedule} if schedule else {})
        self.actor = self.app.actor(lambda: self.body(), **options)

    def body(self):
        self.ran.append(at := current_pass().scheduled_at)
        if self.takes:
            self.world.advance(self.takes)
        if at in self.broken:
            try:
                {}["missing column"]
            except KeyError as error:
                raise RuntimeError("the export failed") from error

    def boot(self):
        self.worker = self.world.boot(self.app)
        return self

"""A stand-in for `current_pass()`, for a unit test of an actor's body."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from ..schedules.base import in_utc
from ..worker.running.current import Pass, stand_in


class FakePass(Pass):
    """A detached pass whose values a test has chosen, and which remembers what the body did with it."""

    # Plain attributes in the place of the properties, so that a test can also change them as it goes.
    chain = ""
    scheduled_at = datetime.min
    last_success_at: datetime | None = None
    attempt = 1
    token = 0
    stopping = False

    def __init__(self) -> None:
        super().__init__()
        #: What `next_in` or `next_at` was given, whichever was called last.
        self.next_delay: timedelta | None = None
        self.next_time: datetime | None = None
        #: The arguments of each call to `progress`.
        self.reported: list[tuple[int, int | None]] = []

    def progress(self, done: int, total: int | None = None) -> None:
        self.reported.append((int(done), None if total is None else int(total)))

    def _ask_next(self, delay: timedelta, when: datetime | None) -> None:
        self.next_delay, self.next_time = None if when else delay, when


@contextmanager
def fake_pass(
    *,
    scheduled_at: datetime | None = None,
    state: object = None,
    last_success_at: datetime | None = None,
    chain: str = "",
    attempt: int = 1,
    token: int = 0,
    stopping: bool = False,
) -> Iterator[FakePass]:
    """Within the block, `current_pass()` gives these values. Times must be aware; `scheduled_at` defaults to now."""
    fake = FakePass()
    fake.scheduled_at = in_utc(scheduled_at or datetime.now(UTC))
    fake.last_success_at = last_success_at and in_utc(last_success_at)
    fake.chain, fake.attempt, fake.token, fake.stopping = chain, attempt, token, stopping
    fake.save(state)
    previous = stand_in.set(fake)
    try:
        yield fake
    finally:
        stand_in.reset(previous)

"""Testing a body with no worker."""

import asyncio
from datetime import UTC, datetime, timedelta, timezone

import pytest

from dramatiq_recurring import current_pass, fan_out
from dramatiq_recurring.testing import fake_pass

NOON = datetime(2027, 3, 9, 12, tzinfo=timezone(timedelta(hours=2)))


def test_a_body_sees_the_chosen_values_and_the_test_sees_what_it_did():
    with fake_pass(scheduled_at=NOON, last_success_at=NOON, state=[1], attempt=2, stopping=True) as fake:
        this = current_pass()
        assert (this.scheduled_at, this.last_success_at, this.attempt, this.stopping) == (NOON, NOON, 2, True)
        assert this.scheduled_at.tzinfo is UTC
        this.save([*this.state, 2])
        this.progress(1, 2)
        this.next_in("5s")
        with pytest.raises(ValueError, match="is not JSON"):
            this.save(NOON)
    assert (fake.state, fake.reported, fake.next_delay) == ([1, 2], [(1, 2)], timedelta(seconds=5))
    assert current_pass().state is None


def test_it_reaches_coroutines_and_fan_outs():
    async def body():
        return current_pass().chain

    seen = []
    with fake_pass(chain="sync:acme"):
        fan_out(lambda item: seen.append(current_pass().chain), [1, 2])
        assert [asyncio.run(body()), *seen] == ["sync:acme"] * 3


def test_a_naive_time_is_refused():
    with pytest.raises(ValueError, match="has no time zone"), fake_pass(scheduled_at=datetime(2027, 1, 1)):
        pass

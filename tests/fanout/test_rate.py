"""With a rate, items start no faster than it, in every form."""

import asyncio
import itertools
import random
import time

import pytest

from dramatiq_recurring.errors import LeaseLost
from dramatiq_recurring.fanout import aiter_fan_out, async_fan_out, fan_out, iter_fan_out
from dramatiq_recurring.fanout.pace import SLACK, Pacer
from tests.fanout.kit import forms

pytestmark = pytest.mark.timeout(60, method="thread")
every_form = forms(fan_out, iter_fan_out, async_fan_out, aiter_fan_out)


@pytest.mark.parametrize(
    ("rate", "gap"),
    [
        ("10/s", 0.1),
        (" 10 / Sec\n", 0.1),
        ("600/m", 0.1),
        ("60 per minute", 1),
        ("100/15m", 9),
        ("0.5/s", 2),
        ("10/.5s", 0.05),
    ],
)
def test_a_rate_is_read_as_meant(rate, gap):
    pace = Pacer(rate)
    assert pace.delay(50) <= 0
    pace.start(50)
    assert pace.delay(50) == pytest.approx(gap)


@pytest.mark.parametrize("rate", [10, "10", "0/s", "-1/s", "10/month", "10/0s", "fast", "", "9" * 5000 + "/s"])
@every_form
def test_a_bad_rate_is_refused_before_any_item_starts(form, rate):
    started = []
    with pytest.raises((TypeError, ValueError), match='such as "10/s"'):
        form(started.append, [1], rate=rate)
    assert not started


def test_late_timers_cost_little_of_the_rate_and_a_stall_earns_no_burst():
    pace, now, starts, chance = Pacer("1000/s"), 0.0, [], random.Random(1)
    for index in range(6000):
        if (delay := pace.delay(now)) > 0:
            now += delay + chance.uniform(0, 0.001)
        now += 30 if index == 3000 else 0
        pace.start(now)
        starts.append(now)
    assert all(later - first >= 1 - 1e-9 for first, later in zip(starts, starts[1000:], strict=False))
    assert starts[3010] - starts[3000] >= 0.010 - SLACK - 1e-9
    assert starts[2999] < 3.03


@every_form
def test_items_start_no_faster_than_the_rate(form):
    began = time.monotonic()
    outcomes = form(lambda item: time.monotonic(), range(12), rate="50/s")
    assert [outcome.item for outcome in outcomes] == list(range(12))
    assert all(outcome.value >= began + outcome.item * 0.02 for outcome in outcomes)


@every_form
def test_slots_that_come_free_together_start_no_burst(form):
    freed = time.monotonic() + 0.2

    def item(index):
        starts[index] = time.monotonic()
        yield lambda: time.monotonic() >= freed

    starts = {}
    form(item, range(8), limit=4, rate="50/s")
    assert starts[7] >= freed + 3 * 0.02 - SLACK


@every_form
def test_slow_items_overlap_under_a_rate(form):
    started = []

    def item(index):
        started.append(index)
        yield lambda: len(started) == 4

    assert len(form(item, range(4), rate="200/s")) == 4


@every_form
def test_waiting_for_the_rate_does_not_delay_a_stop(form):
    started = []

    def item(index):
        started.append(index)
        until = time.monotonic() + 0.02
        yield lambda: time.monotonic() > until
        raise LeaseLost

    with pytest.raises(LeaseLost):
        form(item, itertools.count(), rate="1/h")
    assert started == [0]


def test_items_that_wait_for_the_rate_leave_their_slots_to_others():
    async def nothing(item):
        pass

    def on_threads(_):
        slow = iter_fan_out(str, range(50), rate="1/h")
        next(slow)
        # All eight slots are needed at once.
        arrived = []

        async def meet(item):
            arrived.append(item)
            while len(arrived) < 8:
                await asyncio.sleep(0.001)

        async def on_the_loop():
            stream = aiter_fan_out(nothing, range(50), rate="1/h")
            await anext(stream)
            await asyncio.wait_for(async_fan_out(meet, range(8)), 10)
            await stream.aclose()

        asyncio.run(on_the_loop())
        slow.close()
        return len(arrived)

    assert fan_out(on_threads, [0])[0].value == 8

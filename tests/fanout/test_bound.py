"""How many items are in flight, in one call and across those of a message."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

import pytest

from benchmarks.fan_out import Deleted, async_fetch, fetch
from dramatiq_recurring.fanout import (
    aiter_fan_out,
    async_fan_out,
    fan_out,
    iter_fan_out,
)
from examples.fake_github import FakeGitHub
from tests.fanout.kit import (
    TIMEOUT,
    Form,
    Gauge,
    every_form,
    lists,
    wait_for,
)

pytestmark = TIMEOUT


@every_form
@pytest.mark.parametrize(("limit", "peak"), [(None, 8), (1, 1), (20, 20)])
def test_the_limit_outside_a_worker(form, limit, peak):
    gauge = Gauge()
    form(gauge.reaching(peak), range(3 * peak), limit=limit)
    assert gauge.peak == peak


@lists
@pytest.mark.parametrize(
    ("actor", "limit", "peak"), [(None, None, 8), (None, 12, 12), (12, None, 12), (8, 12, 8), (8, 2, 2)]
)
def test_a_call_may_raise_the_default_but_not_the_actors_own_limit(form, scope, actor, limit, peak):
    scope.fan_out_limit = actor
    gauge = Gauge()
    form(gauge.reaching(peak), range(3 * peak), limit=limit)
    assert gauge.peak == peak


def test_fan_outs_side_by_side_share_the_bound_across_threads_and_loops(scope):
    scope.fan_out_limit = 3
    gauge = Gauge()
    with ThreadPoolExecutor(4) as pool:
        calls = [
            pool.submit(copy_context().run, Form(function), gauge.reaching(3), range(20))
            for function in (fan_out, iter_fan_out, async_fan_out, aiter_fan_out)
        ]
    assert [len(call.result()) for call in calls] == [20] * 4
    assert gauge.peak == 3


def test_a_long_fan_out_does_not_starve_the_one_beside_it(scope):
    scope.fan_out_limit = 1
    served = []

    async def serve(item):
        served.append(item)

    async def main():
        await asyncio.gather(async_fan_out(serve, "a" * 100), async_fan_out(serve, "b"))

    asyncio.run(main())
    assert served.index("b") < 3


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize("leaves", [fan_out, async_fan_out])
def test_nested_fan_outs_neither_deadlock_nor_exceed_the_bound(scope, limit, leaves):
    scope.fan_out_limit = limit
    gauge = Gauge()
    fan_out(lambda _: fan_out(lambda _: Form(leaves)(gauge.reaching(limit), range(3)), range(3)), range(4))
    assert (gauge.started, gauge.peak) == (36, limit)


# Eager tasks came with Python 3.12.
@pytest.mark.parametrize("factory", dict.fromkeys([None, getattr(asyncio, "eager_task_factory", None)]))
def test_items_with_a_rate_start_in_order_and_within_the_limit_however_tasks_are_made(factory):
    events = []

    async def item(number):
        events.append(number)
        await asyncio.sleep(0.001)
        events.append(number)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        await async_fan_out(item, range(10), limit=1, rate="1000000/s")

    asyncio.run(main())
    assert events == sorted([*range(10)] * 2)


def test_nested_items_that_wait_for_a_slot_have_no_tasks():
    tasks = []

    async def leaf(_):
        tasks.append(len(asyncio.all_tasks()))
        await asyncio.sleep(0)

    asyncio.run(async_fan_out(lambda _: async_fan_out(leaf, range(20), limit=20), range(20), limit=20))
    assert len(tasks) == 400 and max(tasks) <= 4 * 20


def test_an_item_lends_its_slot_to_one_nested_item_at_a_time():
    gauge = Gauge()
    leaf = partial(Form(async_fan_out).acall, gauge.reaching(8))

    async def branch(_):
        await asyncio.gather(async_fan_out(leaf, range(4)), async_fan_out(leaf, range(4)))

    asyncio.run(async_fan_out(branch, range(10)))
    assert (gauge.started, gauge.peak) == (80, 8)


def test_a_streams_loop_body_may_fan_out(scope):
    scope.fan_out_limit = 1
    assert [fan_out(abs, [outcome.value])[0].value for outcome in iter_fan_out(abs, range(50))] == list(range(50))


def test_blocking_the_loop_that_holds_the_slots_is_an_error_not_a_deadlock(scope):
    async def main():
        async for _ in aiter_fan_out(asyncio.sleep, [0] * 50):
            fan_out(abs, [1])

    with pytest.raises(RuntimeError, match="would block the event loop"):
        asyncio.run(main())


@pytest.mark.parametrize("is_async", [False, True])
def test_a_server_sees_the_limit_and_every_request_has_its_outcome(is_async):
    class Patient(FakeGitHub):
        def reactions(self, comment_id):
            with gauge:
                wait_for(lambda: gauge.peak >= 8)
                return super().reactions(comment_id)

    gauge = Gauge()
    with Patient(latency=0.05, deleted=[20, 40]) as github:
        if is_async:
            outcomes = asyncio.run(async_fan_out(partial(async_fetch, github.server_port), range(1, 41), 8, Deleted))
        else:
            outcomes = fan_out(partial(fetch, github.server_port), range(1, 41), 8, Deleted)
    assert (gauge.peak, len(github.requests)) == (8, 40)
    assert [outcome.item for outcome in outcomes if outcome.error] == [20, 40]
    assert [outcome.value for outcome in outcomes[1:3]] == [[{"content": "+1"}], [{"content": "-1"}]]

"""What a fan-out gives back or raises, and how it reads its input."""

import asyncio
import pickle
import threading
import types
import weakref

import pytest

from dramatiq_recurring.errors import LeaseLost
from dramatiq_recurring.fanout import (
    FanOutError,
    ItemOutcome,
    aiter_fan_out,
    async_fan_out,
    fan_out,
    iter_fan_out,
)
from tests.fanout.kit import (
    TIMEOUT,
    Gauge,
    every_form,
    forms,
    lists,
    picky,
    streams,
    turns,
)

pytestmark = TIMEOUT


# Outcomes and errors


@every_form
def test_outcomes_are_in_input_order_though_items_end_in_reverse(form):
    ended = [4]

    def item(number):
        yield lambda: number + 1 in ended
        ended.append(number)

    assert [outcome.item for outcome in form(item, range(4))] == [0, 1, 2, 3]
    assert ended == [4, 3, 2, 1, 0]


@every_form
def test_no_items_give_no_outcomes(form):
    assert form(picky, []) == []


@every_form
def test_tolerated_errors_are_only_outcomes(form):
    outcomes = form(picky, range(10), tolerate=(LookupError, ValueError))
    assert outcomes[2] == ItemOutcome(2, -2, None)
    assert (outcomes[3].value, type(outcomes[3].error)) == (None, KeyError)


@every_form
def test_other_errors_fail_the_call_once_every_item_is_tried(form):
    yielded = []
    with pytest.raises(FanOutError, match=r"30 of 300 items failed, the first with ValueError\(7\)") as caught:
        form(picky, range(300), tolerate=KeyError, into=yielded)
    assert [error.args[0] for error in caught.value.exceptions] == list(range(7, 300, 10))
    assert [outcome.item for outcome in (yielded if form.streams else caught.value.outcomes)] == list(range(300))


@every_form
def test_only_a_stream_caps_the_errors_it_keeps(form):
    with pytest.raises(FanOutError, match="150 of 150") as caught:
        form(picky, [3] * 150)
    assert len(caught.value.exceptions) == (100 if form.streams else 150)


def test_outcomes_survive_splitting_and_pickling_the_error():
    with pytest.raises(FanOutError) as caught:
        fan_out(picky, range(10))
    for part in (*caught.value.split(KeyError), pickle.loads(pickle.dumps(caught.value))):
        assert len(part.outcomes) == 10


@every_form
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"limit": 0}, ValueError, "limit=0 must be at least 1"),
        ({"limit": 2.5}, TypeError, "limit=2.5 must be a whole number"),
        ({"limit": True}, TypeError, "limit=True"),
        ({"tolerate": [KeyError]}, TypeError, "tolerate=.* or a tuple"),
        ({"tolerate": LeaseLost}, TypeError, "subclass of Exception"),
    ],
)
def test_bad_options_are_refused(form, options, error, message):
    with pytest.raises(error, match=message):
        form(picky, [], **options)


def test_the_wrong_kind_of_function_is_refused_whatever_is_tolerated():
    with pytest.raises(TypeError, match="Use async_fan_out"):
        iter_fan_out(asyncio.sleep, [0])
    with pytest.raises(TypeError, match="Use async_fan_out"):
        fan_out(lambda seconds: asyncio.sleep(seconds), [0], tolerate=Exception)
    with pytest.raises(TypeError, match="Use fan_out"):
        asyncio.run(async_fan_out(picky, [0], tolerate=Exception))
    with pytest.raises(TypeError, match="function comes first"):
        fan_out([0], picky)


# The window and the input


@lists
def test_a_slow_item_holds_one_slot_of_a_list_however_long_it_takes(form):
    seen = []

    def item(number):
        seen.append(number)
        yield lambda: number > 0 or len(seen) == 500

    assert len(form(item, range(500), limit=2)) == 500


@streams
def test_a_stream_runs_ahead_of_a_slow_item_as_far_as_the_look_ahead(form):
    seen = []

    def item(number):
        seen.append(number)
        if number == 0:
            yield lambda: len(seen) >= 32
            yield turns(20)
            assert len(seen) == 32

    assert len(form(item, range(100), limit=2)) == 100


@every_form
def test_input_is_read_lazily_on_the_calling_thread(form):
    ended, readers = [], set()

    def cursor():
        for number in range(1000):
            readers.add(threading.get_ident())
            assert number - len(ended) <= 32
            yield number

    form(ended.append, cursor(), limit=2)
    assert readers == {threading.get_ident()}


@forms(async_fan_out, aiter_fan_out)
def test_async_forms_read_async_input(form):
    async def cursor():
        for number in range(3):
            await asyncio.sleep(0)
            yield number

    assert [outcome.value for outcome in form(picky, cursor())] == [0, -1, -2]


@streams
def test_a_stream_lets_go_of_items_that_it_has_yielded(form):
    class Row:
        pass

    alive, counts = weakref.WeakSet(), []

    def rows():
        for _ in range(20_000):
            alive.add(row := Row())
            yield row

    form(id, rows(), limit=4, into=types.SimpleNamespace(append=lambda _: counts.append(len(alive))))
    assert len(counts) == 20_000
    assert max(counts) <= 4 * 16 + 10


@every_form
def test_an_error_from_the_input_is_raised_with_no_item_running(form):
    gauge = Gauge()

    def cursor():
        yield from range(4)
        raise OSError("The cursor broke.")

    with pytest.raises(OSError, match="cursor broke"):
        form(gauge.reaching(1), cursor())
    assert gauge.now == 0

"""A fan-out that is cut short starts nothing more, and leaves nothing running."""

import _thread
import asyncio
import ctypes
import itertools
import operator
import random
import sys
import threading
import time
import types
from functools import partial
from operator import length_hint

import pytest
from dramatiq.middleware import Interrupt, Shutdown, TimeLimitExceeded
from dramatiq.threading import raise_thread_exception

from dramatiq_recurring.errors import LeaseLost
from dramatiq_recurring.fanout import (
    aiter_fan_out,
    async_fan_out,
    fan_out,
    iter_fan_out,
    threads,
)
from dramatiq_recurring.fanout.scope import current_scope
from tests.fanout.kit import (
    TIMEOUT,
    Caller,
    Form,
    Gauge,
    await_for,
    every_form,
    forms,
    halted,
    run_script,
    turns,
    wait_for,
)

pytestmark = TIMEOUT


@forms(fan_out, iter_fan_out)
@pytest.mark.parametrize("interrupt", [TimeLimitExceeded, Shutdown, LeaseLost, KeyboardInterrupt])
def test_an_interrupt_starts_nothing_new_and_waits_for_items_in_flight(form, scope, no_collector, interrupt):
    gauge, release = Gauge(), threading.Event()
    caller = Caller(lambda: form(gauge.until(release.is_set), range(100)), gauge)
    wait_for(lambda: gauge.now == 8)
    raise_thread_exception(caller.ident, interrupt)
    wait_for(lambda: halted(scope))
    release.set()
    caller.join()
    assert (type(caller.raised), caller.in_flight, gauge.started, scope.shared["fan_out"].runs) == (
        interrupt,
        0,
        8,
        set(),
    )


def test_further_interrupts_do_not_cut_the_wait_short(scope, no_collector):
    gauge, release, landed = Gauge(), threading.Event(), []

    class Counted(Interrupt):
        def __init__(self):
            landed.append(self)

    caller = Caller(lambda: fan_out(gauge.until(release.is_set), range(100)), gauge)
    wait_for(lambda: gauge.now == 8)
    for count in range(1, 6):
        raise_thread_exception(caller.ident, Counted)
        wait_for(lambda count=count: len(landed) >= count and halted(scope))
    release.set()
    caller.join()
    assert (type(caller.raised), caller.in_flight, gauge.started) == (Counted, 0, 8)


def test_an_interrupt_at_any_line_leaves_no_item_running_and_no_slot_taken(scope):
    scope.fan_out_limit = 2
    gauge = Gauge()

    def item(_):
        with gauge:
            time.sleep(0.0005)

    def interrupt_at(lines):
        def tracer(frame, event, arg):
            if event == "line" and next(lines) == 0:
                raise TimeLimitExceeded
            return tracer if "fanout" in frame.f_code.co_filename else None

        return tracer

    previous = sys.gettrace()
    for line in range(1, 2000):
        lines = itertools.count(-line)
        sys.settrace(interrupt_at(lines))
        try:
            fan_out(item, range(3))
        except TimeLimitExceeded:
            assert gauge.now == 0, line
        else:
            assert next(lines) <= 0, f"The interrupt at line {line} was swallowed."
            break
        finally:
            sys.settrace(previous)
    assert line > 100
    Form(fan_out)(Gauge().reaching(2), range(2))


def test_real_interrupts_at_random_moments_leave_no_item_running(scope, no_collector):
    for _ in range(30):
        gauge = Gauge()
        caller = Caller(partial(fan_out, gauge.until(turns(random.randrange(9))), itertools.count()), gauge)
        wait_for(lambda gauge=gauge: gauge.started)
        raise_thread_exception(caller.ident, TimeLimitExceeded)
        caller.join()
        assert (type(caller.raised), caller.in_flight) == (TimeLimitExceeded, 0)
    wait_for(lambda: not any("fan-out" in thread.name for thread in threading.enumerate()))


def test_an_interrupt_delivered_to_a_thread_that_is_just_starting_reaches_the_caller(monkeypatch, no_collector):
    def start_interrupted(function, args):
        # Chained in C, so that the interrupt is pending at the thread's first bytecode of ours.
        send = ctypes.pythonapi.PyThreadState_SetAsyncExc
        me = map(ctypes.c_ulong, map(operator.call, [threading.get_ident]))
        steps = itertools.chain(map(send, me, [ctypes.py_object(Shutdown)]), itertools.starmap(function, [args]))
        _thread.start_new_thread(list, (steps,))

    monkeypatch.setattr(threads, "_thread", types.SimpleNamespace(start_new_thread=start_interrupted))
    with pytest.raises(Shutdown):
        fan_out(abs, range(3))


@every_form
@pytest.mark.parametrize("how", ["the scope is interrupted", "an item raises"])
def test_a_lost_lease_stops_the_call_whatever_is_tolerated(form, scope, how):
    gauge = Gauge()

    def item(number):
        with gauge:
            if number == 0:
                yield lambda: gauge.now == 8
                if how == "an item raises":
                    raise LeaseLost
                scope.interrupt = LeaseLost
            # An async item ends only by being cancelled.
            yield lambda: not form.is_async and halted(scope)

    with pytest.raises(LeaseLost):
        form(item, range(100), tolerate=Exception)
    assert (gauge.now, gauge.started) == (0, 8)


@every_form
def test_nothing_starts_in_a_scope_that_is_already_interrupted(form, scope):
    scope.interrupt = LeaseLost
    seen = []
    with pytest.raises(LeaseLost):
        form(seen.append, range(3))
    assert seen == []


def test_an_interrupt_stops_nested_fan_outs_too(scope, no_collector):
    gauge, release = Gauge(), threading.Event()
    caller = Caller(lambda: fan_out(lambda _: fan_out(gauge.until(release.is_set), range(50)), range(3)), gauge)
    wait_for(lambda: gauge.now == 8)
    raise_thread_exception(caller.ident, Shutdown)
    wait_for(lambda: halted(scope))
    release.set()
    caller.join()
    assert (type(caller.raised), caller.in_flight, gauge.started) == (Shutdown, 0, 8)


@pytest.mark.parametrize("nested", [False, True])
def test_cancelling_twice_still_lets_items_clean_up(nested):
    gauge, cleaning, cleaned = Gauge(), [], []

    async def main():
        release = asyncio.Event()

        async def item(number):
            with gauge:
                try:
                    await asyncio.Event().wait()
                finally:
                    cleaning.append(number)
                    await release.wait()
                    cleaned.append(number)

        call = asyncio.create_task(
            async_fan_out(partial(async_fan_out, item), [range(100)]) if nested else async_fan_out(item, range(100))
        )
        await await_for(lambda: gauge.now == 8)
        call.cancel()
        await await_for(lambda: len(cleaning) == 8)
        call.cancel()
        await await_for(turns(3))
        assert not call.done()
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert (gauge.now, gauge.started, len(cleaned)) == (0, 8, 8)

    asyncio.run(main())


def busy_stream(gauge):
    """A stream that has given its first outcome, and has 8 items that run until it is halted."""
    items = iter(range(100))

    def item(number):
        if not number:
            # A stream reads no more input once it has an outcome to give.
            return wait_for(lambda: length_hint(items) < 90)
        return gauge.until(lambda: halted(current_scope.get()))(number)

    stream = iter_fan_out(item, items)
    next(stream)
    wait_for(lambda: gauge.now == 8)
    return stream


def test_closing_the_scope_stops_an_abandoned_stream(scope):
    gauge = Gauge()
    stream = busy_stream(gauge)
    scope.close()
    assert (gauge.now, gauge.started, scope.shared["fan_out"].runs) == (0, 8, set())
    with pytest.raises(Interrupt, match="cut short"):
        next(stream)


def test_closing_the_scope_from_the_worker_thread_stops_an_abandoned_async_stream(scope):
    gauge = Gauge()

    async def item(number):
        if number:
            with gauge:
                try:
                    await asyncio.Event().wait()
                finally:
                    await await_for(turns(10))

    def close():
        scope.close()
        return gauge.now

    async def main():
        stream = aiter_fan_out(item, range(100))
        await anext(stream)
        await await_for(lambda: gauge.now == 8)
        assert await asyncio.to_thread(close) == 0
        assert (gauge.started, scope.shared["fan_out"].runs) == (8, set())

    asyncio.run(main())


def test_leaving_a_stream_in_a_worker_halts_it_and_leaves_the_wait_to_the_scope(scope):
    gauge, release = Gauge(), threading.Event()
    for _ in iter_fan_out(lambda number: number and gauge.until(release.is_set)(number), range(100)):
        wait_for(lambda: gauge.now == 8)
        break
    assert gauge.now == 8
    release.set()
    wait_for(lambda: not scope.shared["fan_out"].runs)
    assert (gauge.now, gauge.started) == (0, 8)


@pytest.mark.parametrize("how", ["closed in a worker", "dropped outside one"])
def test_ending_a_stream_early_waits_for_its_items(request, how):
    if how == "closed in a worker":
        request.getfixturevalue("scope")
    gauge = Gauge()
    stream = busy_stream(gauge)
    if how == "closed in a worker":
        stream.close()
    else:
        del stream
    assert (gauge.now, gauge.started) == (0, 8)


def test_an_unfinished_stream_does_not_keep_the_process_from_exiting():
    run_script("""
        import time
        from dramatiq_recurring.fanout import iter_fan_out

        stream = iter_fan_out(time.sleep, [0, 600, 600])
        next(stream)
    """)


def test_a_thread_that_cannot_start_fails_the_call(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(RuntimeError, match="can't start new thread"):
        fan_out(abs, range(3))


def test_under_gevent_items_overlap_nest_and_end_before_a_time_limit_is_raised():
    pytest.importorskip("gevent")
    run_script("""
        from gevent import monkey
        monkey.patch_all()
        import time, gevent
        from dramatiq.middleware import TimeLimitExceeded
        from dramatiq_recurring.fanout import fan_out

        caller, running, peaks = gevent.getcurrent(), set(), []

        def item(key):
            running.add(key)
            peaks.append(len(running))
            if key == (3, 0):
                gevent.get_hub().loop.run_callback(caller.throw, TimeLimitExceeded)
            while max(peaks) < 8:
                time.sleep(0.001)
            time.sleep(0.005)
            running.remove(key)

        assert len(fan_out(item, range(30))) == 30
        try:
            fan_out(lambda outer: fan_out(item, [(outer, inner) for inner in range(1000)]), range(4))
        except TimeLimitExceeded:
            assert not running and max(peaks) == 8 and len(peaks) < 1000
        else:
            raise AssertionError("not interrupted")
    """)

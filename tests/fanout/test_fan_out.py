import _thread
import asyncio
import contextlib
import ctypes
import gc
import itertools
import operator
import pickle
import random
import subprocess
import sys
import textwrap
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial

import pytest
from dramatiq.middleware import Interrupt, Shutdown, TimeLimitExceeded
from dramatiq.threading import raise_thread_exception
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from benchmarks.fan_out import Deleted, async_fetch, fetch
from dramatiq_recurring.errors import LeaseLost
from dramatiq_recurring.fanout import (
    FanOutError,
    ItemOutcome,
    aiter_fan_out,
    async_fan_out,
    fan_out,
    iter_fan_out,
    spans,
    threads,
)
from dramatiq_recurring.fanout.scope import Scope, current_scope
from examples.fake_github import FakeGitHub

# A fan-out defers the exception that the default method raises until its items end.
pytestmark = pytest.mark.timeout(60, method="thread")


def wait_for(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.001)


async def await_for(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline, "The condition never held."
        await asyncio.sleep(0.001)


def turns(count):
    """A condition that holds once the other items have had this many chances to run."""
    looks = itertools.count()
    return lambda: next(looks) >= count


class Form:
    """Calls any of the four forms. An item may be a generator, which yields the conditions that it waits for."""

    def __init__(self, function):
        self.function = function
        self.is_async = function in (async_fan_out, aiter_fan_out)
        self.streams = function in (iter_fan_out, aiter_fan_out)

    def __call__(self, fn, items, *, into=None, **options):
        outcomes = [] if into is None else into
        if self.is_async:
            asyncio.run(self.collect(fn, items, outcomes, options))
        else:
            for outcome in self.function(partial(self.call, fn), items, **options):
                outcomes.append(outcome)
        return outcomes

    async def collect(self, fn, items, outcomes, options):
        result = self.function(partial(self.acall, fn), items, **options)
        if self.streams:
            async for outcome in result:
                outcomes.append(outcome)
        else:
            outcomes.extend(await result)

    def call(self, fn, item):
        if not isinstance(result := fn(item), types.GeneratorType):
            return result
        with contextlib.closing(result):
            for condition in result:
                wait_for(condition)

    async def acall(self, fn, item):
        if not isinstance(result := fn(item), types.GeneratorType):
            return result
        with contextlib.closing(result):
            for condition in result:
                await await_for(condition)


def forms(*functions):
    return pytest.mark.parametrize("form", list(map(Form, functions)), ids=lambda form: form.function.__name__)


every_form = forms(fan_out, iter_fan_out, async_fan_out, aiter_fan_out)
lists = forms(fan_out, async_fan_out)
streams = forms(iter_fan_out, aiter_fan_out)


class Gauge:
    def __init__(self):
        self.lock = threading.Lock()
        self.now = self.peak = self.started = 0

    def __enter__(self):
        with self.lock:
            self.started += 1
            self.now += 1
            self.peak = max(self.peak, self.now)

    def __exit__(self, *exc_info):
        with self.lock:
            self.now -= 1

    def reaching(self, peak):
        """An item that waits for this many to be in flight, and then stays long enough for any excess to show."""

        def item(_):
            with self:
                yield lambda: self.peak >= peak
                yield turns(3)

        return item

    def until(self, condition):
        def item(_):
            with self:
                wait_for(condition)

        return item


@pytest.fixture
def scope():
    """The scope of an actor that sets no `fan_out_limit`."""
    scope = Scope(None)
    token = current_scope.set(scope)
    yield scope
    current_scope.reset(token)
    scope.close()


@pytest.fixture
def no_collector():
    """Python discards an interrupt that lands in a finaliser, and the collector runs those on any thread."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def finished_spans(monkeypatch):
    exporter = InMemorySpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(spans, "tracer", provider.get_tracer("test"))
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


class Caller(threading.Thread):
    """Plays the worker thread, and notes what its call raised and how many items were running at that moment."""

    def __init__(self, call, gauge):
        super().__init__(daemon=True)
        self.call, self.gauge = partial(copy_context().run, call), gauge
        self.raised = self.in_flight = None
        self.start()

    def run(self):
        try:
            self.call()
        except BaseException as error:
            self.in_flight, self.raised = self.gauge.now, error


def halted(scope):
    return all(run.reason is not None for run in scope.shared["fan_out"].runs.copy())


def run_script(source):
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=40)
    assert (result.returncode, result.stderr) == (0, "")


def picky(item):
    if item % 10 == 3:
        raise KeyError(item)
    if item % 10 == 7:
        raise ValueError(item)
    return -item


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


# The bound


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
    with FakeGitHub(latency=0.1, deleted=[20, 40]) as github:
        if is_async:
            outcomes = asyncio.run(async_fan_out(partial(async_fetch, github.server_port), range(1, 41), 8, Deleted))
        else:
            outcomes = fan_out(partial(fetch, github.server_port), range(1, 41), 8, Deleted)
    assert (github.peak, len(github.requests)) == (8, 40)
    assert [outcome.item for outcome in outcomes if outcome.error] == [20, 40]
    assert [outcome.value for outcome in outcomes[1:3]] == [[{"content": "+1"}], [{"content": "-1"}]]


# Stopping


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
    assert (type(caller.raised), caller.in_flight, gauge.started, scope.closers) == (interrupt, 0, 8, [])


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


def test_closing_the_scope_stops_an_abandoned_stream(scope):
    gauge = Gauge()
    stream = iter_fan_out(lambda number: number and gauge.until(lambda: halted(scope))(number), range(100))
    next(stream)
    wait_for(lambda: gauge.now == 8)
    scope.close()
    assert (gauge.now, gauge.started, scope.closers) == (0, 8, [])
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
        assert (gauge.started, scope.closers) == (8, [])

    asyncio.run(main())


def test_leaving_a_stream_in_a_worker_halts_it_and_leaves_the_wait_to_the_scope(scope):
    gauge, release = Gauge(), threading.Event()
    for _ in iter_fan_out(lambda number: number and gauge.until(release.is_set)(number), range(100)):
        wait_for(lambda: gauge.now == 8)
        break
    assert gauge.now == 8
    release.set()
    wait_for(lambda: not scope.closers)
    assert (gauge.now, gauge.started) == (0, 8)


@pytest.mark.parametrize("how", ["closed in a worker", "dropped outside one"])
def test_ending_a_stream_early_waits_for_its_items(request, how):
    if how == "closed in a worker":
        request.getfixturevalue("scope")
    gauge = Gauge()
    stream = iter_fan_out(
        lambda number: number and gauge.until(lambda: halted(current_scope.get()))(number), range(100)
    )
    next(stream)
    wait_for(lambda: gauge.now == 8)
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


# Context, progress and spans


@every_form
def test_each_item_has_its_own_copy_of_the_callers_context(form):
    variable = ContextVar("variable")
    variable.set("caller")

    def item(number):
        seen = variable.get()
        variable.set(number)
        return seen, current_scope.get() is not None

    assert {outcome.value for outcome in form(item, range(20), limit=2)} == {("caller", True)}
    assert (variable.get(), current_scope.get()) == ("caller", None)


@every_form
@pytest.mark.parametrize(("kind", "total"), [(list, 3), (iter, None)])
def test_progress_counts_finished_items(form, scope, kind, total):
    outcomes = form(lambda _: scope.progress, kind(range(3)), limit=1)
    assert [*(outcome.value for outcome in outcomes), scope.progress] == [(done, total) for done in range(4)]


def test_only_the_outermost_fan_out_feeds_progress(scope):
    def item(_):
        fan_out(abs, range(50))
        return scope.progress

    assert [outcome.value for outcome in fan_out(item, range(2), limit=1)] == [(0, 2), (1, 2)]
    fan_out(abs, range(5))
    assert scope.progress == (5, 5)


def test_every_thread_has_closed_its_django_connections_when_the_call_returns(monkeypatch):
    closed = set()
    connections = types.SimpleNamespace(close_all=lambda: closed.add(threading.get_ident()))
    monkeypatch.setitem(sys.modules, "django.db", types.SimpleNamespace(connections=connections))
    settings = types.SimpleNamespace(configured=True)
    monkeypatch.setitem(sys.modules, "django.conf", types.SimpleNamespace(settings=settings))
    barrier = threading.Barrier(4, timeout=10)
    outcomes = fan_out(lambda _: (barrier.wait(), threading.get_ident())[1], range(4), limit=4)
    assert closed == {outcome.value for outcome in outcomes}


@every_form
def test_the_span_has_counts_and_a_capped_number_of_item_spans(form, finished_spans):
    current = {}

    def item(number):
        current[number] = trace.get_current_span().name
        return picky(number)

    with spans.tracer.start_as_current_span("pass") as root, pytest.raises(FanOutError):
        form(item, range(200), limit=1, tolerate=KeyError)
    [span] = finished_spans("fan_out")
    assert (span.parent.span_id, span.status.is_ok) == (root.context.span_id, False)
    assert {name.removeprefix("dramatiq_recurring.fan_out."): value for name, value in span.attributes.items()} == {
        "limit": 1,
        "items": 200,
        "succeeded": 160,
        "tolerated": 20,
        "failed": 20,
        "cut_short": False,
        "error.type": "FanOutError",
    }
    items = finished_spans("fan_out.item")
    assert [item.parent.span_id for item in items] == [span.context.span_id] * 100
    assert [index for index, item in enumerate(items) if not item.status.is_ok] == list(range(7, 100, 10))
    assert (current[99], current[100]) == ("fan_out.item", "fan_out")


def test_nested_fan_outs_share_the_cap_on_spans(finished_spans):
    fan_out(lambda _: fan_out(abs, range(3)), range(150))
    assert len(finished_spans("fan_out")) + len(finished_spans("fan_out.item")) == 101


@streams
def test_a_streams_span_is_not_current_in_its_caller(form, finished_spans):
    current = []
    with spans.tracer.start_as_current_span("pass") as root:
        form(abs, range(3), into=types.SimpleNamespace(append=lambda _: current.append(trace.get_current_span())))
    assert current == [root] * 3
    assert finished_spans("fan_out")[0].status.is_ok


def test_an_abandoned_streams_span_ends_with_the_scope(scope, finished_spans):
    stream = iter_fan_out(abs, range(1000))
    next(stream)
    scope.close()
    [span] = finished_spans("fan_out")
    assert span.attributes["dramatiq_recurring.fan_out.cut_short"] is True

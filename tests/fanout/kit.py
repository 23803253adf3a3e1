"""Ways to call and watch a fan-out in any of its four forms."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import textwrap
import threading
import time
import types
from contextvars import copy_context
from functools import partial

import pytest

from dramatiq_recurring.fanout import (
    aiter_fan_out,
    async_fan_out,
    fan_out,
    iter_fan_out,
)

# A fan-out defers the exception that the default method raises until its items end.
TIMEOUT = pytest.mark.timeout(60, method="thread")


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

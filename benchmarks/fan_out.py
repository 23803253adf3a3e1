"""A fan-out's cost for each item, its memory on a long stream, its pace under a rate, and the reaction poll over HTTP.

Run `python -m benchmarks.fan_out`, with `--quick` for small sizes.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import statistics
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from typing import Any

from dramatiq_recurring.fanout import ItemOutcome, aiter_fan_out, async_fan_out, fan_out, iter_fan_out
from examples.fake_github import FakeGitHub

LIMIT = 8
LATENCY = 0.24
PATH = "/repos/acme/app/issues/comments/{}/reactions"


class Deleted(Exception):
    pass


def nothing(item: int) -> int:
    return item


async def async_nothing(item: int) -> int:
    return item


def executor_map(count: int) -> int:
    with ThreadPoolExecutor(LIMIT) as executor:
        return sum(1 for _ in executor.map(nothing, range(count)))


async def async_stream(count: int) -> int:
    seen = 0
    async for _ in aiter_fan_out(async_nothing, range(count), LIMIT):
        seen += 1
    return seen


async def async_list(count: int) -> int:
    return len(await async_fan_out(async_nothing, range(count), LIMIT))


#: Each runs that many no-op items and returns how many results it saw.
FORMS: dict[str, Callable[[int], int]] = {
    "ThreadPoolExecutor.map": executor_map,
    "fan_out": lambda count: len(fan_out(nothing, range(count), LIMIT)),
    "iter_fan_out": lambda count: sum(1 for _ in iter_fan_out(nothing, range(count), LIMIT)),
    "async_fan_out": lambda count: asyncio.run(async_list(count)),
    "aiter_fan_out": lambda count: asyncio.run(async_stream(count)),
}


def cost(count: int, rounds: int = 5) -> None:
    print(f"Cost for each of {count:,} no-op items at a limit of {LIMIT}, median of {rounds} rounds")
    seconds: dict[str, list[float]] = {name: [] for name in FORMS}
    # By turns, so that a busy spell on the machine falls on all of them.
    for _ in range(rounds):
        for name, form in FORMS.items():
            started = time.perf_counter()
            assert form(count) == count
            seconds[name].append(time.perf_counter() - started)
    baseline = statistics.median(seconds["ThreadPoolExecutor.map"])
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"  {name:24}{median / count * 1e6:7.1f} us{median / baseline:7.2f}x")


def memory(count: int) -> None:
    print(f"Peak memory allocated by a stream at a limit of {LIMIT}")
    for name in ("iter_fan_out", "aiter_fan_out"):
        for size in (count // 100, count):
            tracemalloc.start()
            assert FORMS[name](size) == size
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            print(f"  {name:16}{size:>10,} items{peak / 1024:7.0f} KiB")


def paced(per_second: int) -> None:
    print(f"Two seconds' worth of no-op items at rate='{per_second}/s'")
    items, rate = range(2 * per_second + 1), f"{per_second}/s"
    forms: dict[str, Callable[[], object]] = {
        "fan_out": lambda: fan_out(nothing, items, LIMIT, rate=rate),
        "async_fan_out": lambda: asyncio.run(async_fan_out(async_nothing, items, LIMIT, rate=rate)),
    }
    for name, form in forms.items():
        started, cpu = time.perf_counter(), time.process_time()
        form()
        elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
        print(f"  {name:16}{elapsed:6.2f} s{cpu / len(items) * 1e6:7.0f} us of CPU an item")


def fetch(port: int, comment_id: int) -> Any:
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", PATH.format(comment_id))
        response = connection.getresponse()
        body = response.read()
    finally:
        connection.close()
    if response.status == 404:
        raise Deleted(comment_id)
    return json.loads(body)


async def async_fetch(port: int, comment_id: int) -> Any:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"GET {PATH.format(comment_id)} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    if head.split()[1] == b"404":
        raise Deleted(comment_id)
    return json.loads(body)


def reaction_poll(count: int) -> None:
    comments = range(1, count + 1)
    floor = math.ceil(count / LIMIT) * LATENCY
    print(f"{count} HTTP requests of {LATENCY * 1000:.0f} ms at a limit of {LIMIT}; the floor is {floor:.2f} s")
    polls: dict[str, Callable[[int], list[ItemOutcome[int, Any]]]] = {
        "fan_out": lambda port: fan_out(partial(fetch, port), comments, LIMIT, Deleted),
        "async_fan_out": lambda port: asyncio.run(async_fan_out(partial(async_fetch, port), comments, LIMIT, Deleted)),
    }
    for name, poll in polls.items():
        with FakeGitHub(latency=LATENCY, deleted=comments[19::20]) as github:
            started = time.perf_counter()
            outcomes = poll(github.server_port)
            elapsed = time.perf_counter() - started
        assert [outcome.item for outcome in outcomes] == list(comments)
        deleted = sum(outcome.error is not None for outcome in outcomes)
        print(f"  {name:16}{elapsed:6.2f} s{elapsed / floor - 1:+7.1%}   peak {github.peak}, {deleted} not found")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    quick = parser.parse_args().quick
    cost(10_000 if quick else 100_000)
    memory(20_000 if quick else 1_000_000)
    for per_second in [100] if quick else [100, 1000]:
        paced(per_second)
    reaction_poll(32 if quick else 256)


if __name__ == "__main__":
    main()

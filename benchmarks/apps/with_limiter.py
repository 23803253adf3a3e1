"""Dramatiq's own limit on concurrency. A message that finds no slot raises, and is retried."""

import time

import dramatiq
from dramatiq.rate_limits import ConcurrentRateLimiter
from dramatiq.rate_limits.backends import RedisBackend

from benchmarks import recorder
from benchmarks.apps.plain import load
from benchmarks.load import LIMIT

limiter = ConcurrentRateLimiter(RedisBackend(url=load.broker_url), "api", limit=LIMIT)


@dramatiq.actor(**load.actor_options)
def limited(shop, seconds):
    with limiter.acquire():
        began = time.time()
        time.sleep(seconds)
        recorder.bodies.add(began)

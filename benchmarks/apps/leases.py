"""An ordinary actor under the leases that the load names, and chains that share those of shop 0."""

import time

import dramatiq

from benchmarks import recorder
from benchmarks.apps.ours import load, recurring, tick


@dramatiq.actor(**load.actor_options)
def limited(shop, seconds):
    began = time.time()
    if seconds:
        time.sleep(seconds)
    recorder.bodies.add(began)


@dramatiq.actor(**load.actor_options)
def keyed_probe(shop, sent_at):
    recorder.keyed_probes.add(sent_at)


@dramatiq.actor(**load.actor_options)
def sharing(shop):
    tick()


for number in range(load.chains):
    recurring.declare(sharing, f"every {load.period}s", key=number, args=[0])

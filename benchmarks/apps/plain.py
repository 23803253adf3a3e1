"""Dramatiq with its stock middleware and two ordinary actors. Every app that runs on Dramatiq starts from this."""

import time

import dramatiq

from benchmarks import recorder
from benchmarks.brokers import connect
from benchmarks.load import Load


class StartRecorder(dramatiq.Middleware):
    def after_worker_boot(self, broker, worker):
        recorder.start(load.folder)


load = Load.from_environment()
broker = connect(load.broker_url)
broker.add_middleware(StartRecorder())
dramatiq.set_broker(broker)


@dramatiq.actor
def ordinary(seconds):
    recorder.messages.add()
    if seconds:
        time.sleep(seconds)


@dramatiq.actor
def probe(sent_at):
    recorder.probes.add(sent_at)

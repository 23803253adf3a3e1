"""dramatiq-recurring on its default settings. Run as a script, it registers the chains."""

import ctypes
import time

import dramatiq
from dramatiq.middleware import AsyncIO

from benchmarks import recorder
from benchmarks.apps.plain import broker, load
from benchmarks.load import HEAVY_TAKES, SEQUENCE_STEPS, TENANT_TAKES
from dramatiq_recurring import Recurring, current_pass


class CountEnqueues(dramatiq.Middleware):
    def after_enqueue(self, broker, message, delay):
        recorder.enqueues.add(delay or 0)


def export_spans():
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=load.collector_url)))
    trace.set_tracer_provider(provider)


def tick(index=0):
    recorder.passes.add(current_pass().scheduled_at.timestamp())


async def async_tick(index):
    tick()


def endless_tick(index):
    tick()
    time.sleep(600)


def heavy_tick(index):
    """Holds the GIL as pure Python would, 5 ms at a time, but with no CPU: three such processes need no third core."""
    tick()
    for _ in range(round(HEAVY_TAKES / 0.005)):
        ctypes.PyDLL(None).usleep(5000)


def tenant():
    began = time.time()
    time.sleep(TENANT_TAKES)
    recorder.bodies.add(began)


def declare_sequence(name):
    # Only the last step records, so lateness includes every step before it.
    bodies = [lambda: None] * (SEQUENCE_STEPS - 1) + [tick]
    steps = [dramatiq.actor(body, actor_name=f"{name}_{position}") for position, body in enumerate(bodies)]
    recurring.sequence(name, schedule, steps, **options)


if load.spans:
    export_spans()
if load.count_enqueues:
    broker.add_middleware(CountEnqueues())
if load.body == "async":
    broker.add_middleware(AsyncIO())

recurring = Recurring(backend=load.backend_url, singleton_queues=["default"] if load.singleton_queue else [])
broker.add_middleware(recurring)

schedule = load.cron or f"every {load.period}s"
options = {} if load.cron else {"jitter": f"{load.period}s"}
if load.message_options:
    options["message_options"] = load.message_options

if load.body == "sequence":
    for number in range(load.chains):
        declare_sequence(f"sequence_{number}")
else:
    bodies = {"sync": tick, "async": async_tick, "endless": endless_tick, "heavy": heavy_tick}
    actor = dramatiq.actor(bodies[load.body], actor_name="tick", **{"singleton": load.shared_lease} | load.tick_options)
if load.tenants:
    slow_actor = dramatiq.actor(tenant)

if __name__ == "__main__" and load.tenants:
    recurring.schedule_many(slow_actor, {number: {"schedule": load.tenants_cron} for number in range(load.tenants)})
if __name__ == "__main__" and load.body != "sequence":
    chains = {str(index): {"schedule": schedule, "args": [index], **options} for index in range(load.chains)}
    began = time.time()
    recurring.schedule_many(actor, chains)
    recorder.registrations.add(began)
    recorder.registrations.flush(load.folder)

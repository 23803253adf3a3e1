import gc

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from dramatiq_recurring.fanout import (
    spans,
)
from dramatiq_recurring.fanout.scope import Scope, current_scope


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

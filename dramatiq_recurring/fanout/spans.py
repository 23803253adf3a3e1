"""A fan-out's span, and the item spans below it."""

from __future__ import annotations

from collections.abc import Iterator

from opentelemetry import context, trace
from opentelemetry.trace import Span, StatusCode

from ..rules.history import error_type

#: Spans below an outermost fan-out. Nested calls draw on the same allowance, or they would multiply it.
MAX_SPANS = 100
PREFIX = "dramatiq_recurring.fan_out."

tracer = trace.get_tracer("dramatiq_recurring")


class Spans:
    """Spans are made current and never detached, so `begin` and `begin_item` must run in a copy of the context."""

    def __init__(self) -> None:
        self._span: Span = trace.INVALID_SPAN
        self._allowance: Iterator[int] = iter(range(MAX_SPANS))

    def begin(self, outer: Spans | None) -> None:
        if outer is not None:
            self._allowance = outer._allowance
            if next(self._allowance, None) is None:
                return
        self._span = _enter("fan_out", {})

    def begin_item(self, index: int) -> Span | None:
        if not self._span.is_recording() or next(self._allowance, None) is None:
            return None
        # Only the position: an item may be large, or private.
        return _enter("fan_out.item", {PREFIX + "index": index})

    def end_item(self, span: Span, error: BaseException | None, tolerated: bool) -> None:
        if error is not None:
            span.set_attributes({"error.type": error_type(error), PREFIX + "item_tolerated": tolerated})
            if not tolerated:
                span.record_exception(error)
                span.set_status(StatusCode.ERROR)
        span.end()

    def end(self, error: BaseException | None, **attributes: int) -> None:
        span, self._span = self._span, trace.INVALID_SPAN
        if span.is_recording():
            span.set_attributes({PREFIX + name: value for name, value in attributes.items()})
            if error is not None:
                span.set_attribute("error.type", error_type(error))
                span.set_status(StatusCode.ERROR)
            span.end()


def _enter(name: str, attributes: dict[str, int]) -> Span:
    span = tracer.start_span(name, attributes=attributes)
    context.attach(trace.set_span_in_context(span))
    return span

"""Wraps an actor's function, the only place that knows when its body really starts and really ends."""

import asyncio
import functools
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from dramatiq import Actor
from dramatiq.asyncio import async_to_sync
from dramatiq.middleware import Interrupt, SkipMessage
from opentelemetry import context as otel_context
from opentelemetry import trace

from ...errors import LeaseLost
from ...fanout.scope import current_scope
from ...rules.chain_records import Outcome
from ..running.current import running_pass
from ..running.passes import RunningPass
from ..waiting import sent
from .interrupts import Interrupter

_wrapping = threading.Lock()
_ASYNC_TO_SYNC = async_to_sync(asyncio.sleep).__code__
_GUARDED = "_dramatiq_recurring_guarded"


class Declined(SkipMessage):
    """`only_if` was false, or a sent message was past its `max_lateness`."""


def guard(actor: Actor[Any, Any]) -> None:
    """Wrap the actor's function, unless that has been done."""
    if not hasattr(actor.fn, _GUARDED):
        with _wrapping:
            if not hasattr(actor.fn, _GUARDED):
                actor.fn = _guarded(actor, actor.fn)


def _guarded(actor: Actor[Any, Any], fn: Any) -> Callable[..., Any]:
    body = _to_the_end(fn.__wrapped__) if getattr(fn, "__code__", None) is _ASYNC_TO_SYNC else fn

    @functools.wraps(fn)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        local = current_scope.get()
        if isinstance(local, RunningPass) and local.body is None and local.claim.policy.actor is actor:
            return _run(local, body, args, kwargs)
        # A direct call. From inside another actor's pass, it must not be able to overwrite that pass's state.
        outer = running_pass.get()
        if outer is None or outer.claim.policy.actor is actor:
            return fn(*args, **kwargs)
        token = running_pass.set(None)
        try:
            return fn(*args, **kwargs)
        finally:
            running_pass.reset(token)

    setattr(guarded, _GUARDED, True)
    return guarded


def _run(local: RunningPass, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    local.body = interrupter = Interrupter()
    if local.open_span is not None:
        local.open_span(local)
    token = running_pass.set(local)
    attached = otel_context.attach(trace.set_span_in_context(local.span)) if local.trace else None
    try:
        try:
            interrupter.arm()
            if (interrupt := local.claim.interrupt) is not None:
                interrupter.sent = local.interrupt = interrupt
                raise interrupt()
            if local.claim.policy.limits.keyed and len(local.claim.needs) == len(local.claim.policy.limits.fixed):
                # Its arguments named no lease, and this says why.
                local.claim.policy.limits.needs(args, kwargs)
                raise LeaseLost(f"The arguments of {local.claim.title!r} changed as it was claimed.")
            if local.message is not None and sent.too_late(local.claim.policy, local.message):
                raise Declined("it is past its max_lateness")
            for condition in local.claim.policy.conditions:
                if not condition():
                    raise Declined("only_if is false")
            result = body(*args, **kwargs)
        finally:
            interrupter.disarm()
        local.outcome = Outcome.SUCCEEDED
        return result
    except SkipMessage:
        local.outcome = Outcome.SKIPPED
        raise
    except BaseException as error:
        local.outcome, local.error = Outcome.FAILED, error
        raise
    finally:
        # Again, in case one of Dramatiq's interrupts cut the first call short.
        interrupter.disarm()
        if attached is not None:
            otel_context.detach(attached)
        running_pass.reset(token)
        if local.shared:
            local.close()
        if local.trace:
            local.span_ends = time.time_ns()


def _to_the_end(fn: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    """Dramatiq waits a second for a coroutine that it has cancelled. This waits until the coroutine has ended."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # Whichever side takes `start` first decides whether the coroutine runs at all.
        start, ended = threading.Lock(), threading.Event()

        async def run() -> Any:
            if not start.acquire(blocking=False):
                return None
            try:
                return await fn(*args, **kwargs)
            except Interrupt as interrupt:
                raise _Carried from interrupt
            finally:
                ended.set()

        try:
            return async_to_sync(run)()
        except (_Carried, RuntimeError) as error:
            # The RuntimeError is Dramatiq's, when it gives up waiting.
            if isinstance(error.__cause__, Interrupt):
                raise error.__cause__ from None
            raise
        finally:
            if not start.acquire(blocking=False):
                _wait_through_interrupts(ended)

    return call


class _Carried(Exception):
    """Takes an interrupt that the coroutine itself raised, as `save` may, across to the worker thread."""


def _wait_through_interrupts(event: threading.Event) -> None:
    while not event.is_set():
        try:
            event.wait()
        except Interrupt:
            continue

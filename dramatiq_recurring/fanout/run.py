"""One call of a fan-out: its window, order, errors and stopping, whatever runs the items.

The caller reads input and takes outcomes. An interrupt can land on it between any two bytecodes, so it takes no lock,
and whatever it leaves half done is made harmless by `halt`, which may be repeated.
"""

from __future__ import annotations

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

from dramatiq.middleware import Interrupt
from opentelemetry.trace import Span

from .outcomes import FanOutError, ItemOutcome
from .pace import Pacer
from .scope import DEFAULT_FAN_OUT_LIMIT, Scope, app_contexts, current_scope
from .slots import SlotRequest, Slots
from .spans import Spans

Tolerate = type[Exception] | tuple[type[Exception], ...]

#: Errors that a stream keeps for its `FanOutError`, so that a million failures don't fill memory.
MAX_STREAM_ERRORS = 100
#: Items read ahead, for each slot of the window.
LOOK_AHEAD = 16
#: Seconds. An interrupt can't reach a thread while it waits, and setting `Scope.interrupt` wakes nobody.
POLL = 0.05
#: Seconds between looks at items that are ending.
DRAIN_POLL = 0.002
#: Submitted in place of an item when the input runs out.
END = object()


class Stopped(Interrupt):
    """This fan-out was cut short, because the one around it or its message has ended."""


@dataclass(slots=True, eq=False, kw_only=True)
class Job(SlotRequest):
    """One item. Entered in its own copy of the context, it makes its outcome from `value` or the block's error."""

    run: FanOut
    index: int
    item: Any
    value: Any = None
    span: Span | None = None
    outcome: ItemOutcome[Any, Any] | None = None

    def __enter__(self) -> None:
        current_job.set(self)
        self.span = self.run.spans.begin_item(self.index)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.run.record(self, error)
        return True


current_job: ContextVar[Job | None] = ContextVar("dramatiq_recurring.fan_out.job", default=None)


class FanOutGroup:
    """What the fan-outs of one scope have in common."""

    def __init__(self, cap: int | None) -> None:
        #: The actor's own `fan_out_limit`, if it has one.
        self.cap = cap
        self.slots = Slots()
        self.runs: set[FanOut] = set()
        #: The run that feeds `Scope.progress`.
        self.reporter: FanOut | None = None

    def close(self) -> None:
        while True:
            # The actor's body is over, so an interrupt has nothing left to stop.
            with suppress(Interrupt):
                # Every fan-out is halted before any is waited for.
                for run in (runs := self.runs.copy()):
                    run.halt()
                for run in runs:
                    run.close()
                return


class FanOut(ABC):
    #: The event loop that runs the items, if one does.
    loop: asyncio.AbstractEventLoop | None = None

    def __init__(
        self, fn: Callable[[Any], Any], items: Any, limit: int | None, tolerate: Tolerate, rate: object, streaming: bool
    ) -> None:
        """With `streaming`, outcomes are handed over one by one, rather than kept for a list."""
        _check(fn, limit, tolerate)
        self.fn, self.items, self.tolerate, self.streaming = fn, items, tolerate, streaming
        self.pace = None if rate is None else Pacer(rate)
        self.context = copy_context()
        self.app_context = app_contexts()

        scope = current_scope.get()
        self.owns_scope = scope is None
        self.scope = Scope() if scope is None else scope
        cap = None if scope is None else scope.fan_out_limit
        self.shared: FanOutGroup = self.scope.shared.setdefault("fan_out", FanOutGroup(cap))
        self.parent = current_job.get()
        if self.parent is not None and self.parent.run.scope is not scope:
            self.parent = None

        usual = self.shared.cap or DEFAULT_FAN_OUT_LIMIT
        asked = limit or usual
        #: An item starts only while the scope has fewer than `bound` in flight, and this call fewer than `window`.
        self.bound: int = self.shared.cap or max(asked, usual if self.parent is None else self.parent.bound)
        self.window = min(asked, self.bound)

        self.spans = Spans()
        self.children: set[FanOut] = set()
        #: Why no more items may start. The first reason stands.
        self.reason: BaseException | None = None
        self.total: int | None = None
        self.read = 0
        self.exhausted = False
        self.untaken: deque[Job] = deque()
        #: What a `FanOutError` would carry, kept as the caller takes each outcome.
        self.kept: list[ItemOutcome[Any, Any]] = []
        self.errors: list[Exception] = []
        self.counts = {"items": 0, "succeeded": 0, "tolerated": 0, "failed": 0}
        # Guards `counts`, which only the items' side writes.
        self.lock = threading.Lock()

    @abstractmethod
    def enqueue(self, job: Job) -> None:
        """Run this job once it has a slot."""

    @abstractmethod
    def wind_down(self) -> None:
        """Act on a halt, without waiting. May be called many times, from any thread."""

    @abstractmethod
    def active(self) -> bool:
        """Whether any of this call's own items may still be running."""

    # The caller's side

    def begin(self) -> None:
        if self.parent is not None and not self.parent.held:
            self.parent = None  # A stream that an item returned unread.
        outer = None if self.parent is None else self.parent.run
        self.shared.runs.add(self)
        if outer is not None:
            # Joined before the check, so that a halt between the two isn't missed.
            outer.children.add(self)
            if outer.reason is not None:
                self.halt()
        self.context.run(current_scope.set, self.scope)
        self.context.run(self.spans.begin, None if outer is None else outer.spans)
        self.raise_if_halted()
        if outer is None and (self.shared.reporter is None or self.shared.reporter.halted()):
            self.total = len(self.items) if isinstance(self.items, Sized) else None
            self.shared.reporter = self
            self.scope.progress = (0, self.total)

    def wants_input(self) -> bool:
        # A list keeps every outcome anyway, so finished items behind a slow one needn't count.
        ahead = len(self.untaken) if self.streaming else self.read - self.counts["items"]
        return not self.exhausted and ahead < self.window * LOOK_AHEAD

    def submit(self, item: Any) -> None:
        if item is END:
            self.exhausted = True
            return
        job = Job(self.bound, self.parent, run=self, index=self.read, item=item)
        self.read += 1
        self.untaken.append(job)
        self.enqueue(job)

    def take(self) -> ItemOutcome[Any, Any] | None:
        """The next outcome in input order, if it is ready."""
        self.raise_if_halted()
        if not self.untaken or (outcome := self.untaken[0].outcome) is None:
            return None
        self.untaken.popleft()
        if not self.streaming:
            self.kept.append(outcome)
        room = not self.streaming or len(self.errors) < MAX_STREAM_ERRORS
        if room and outcome.error is not None and not isinstance(outcome.error, self.tolerate):
            self.errors.append(outcome.error)
        return outcome

    def raise_if_failed(self) -> None:
        if self.errors:
            message = f"{self.counts['failed']} of {self.read} items failed, the first with {self.errors[0]!r}"
            error = FanOutError(message, self.errors)
            error.outcomes = self.kept
            raise error

    def unfinished(self) -> bool:
        return not self.exhausted or bool(self.untaken)

    def raise_if_halted(self) -> None:
        if self.reason is not None:
            raise self.reason
        if self.scope.interrupt is not None:
            raise self.scope.interrupt

    # The items' side

    def waits(self, job: Job, wake: Callable[[], None]) -> Iterator[float]:
        """Yield seconds to wait, or until `wake` is called. When this ends, the job may start unless it is halted.

        With a rate, one job at a time comes here, waits for its time and only then asks for a slot. So items start in
        order, and those that are waiting keep no slot from other fan-outs.
        """
        while self.pace is not None and (delay := self.pace.delay(time.monotonic())) > 0 and not self.halted():
            yield min(delay, POLL)
        self.shared.slots.request(job, wake)
        while not job.held and not self.halted():
            yield POLL

    def record(self, job: Job, error: BaseException | None) -> None:
        tolerated = isinstance(error, self.tolerate)
        if error is None or isinstance(error, Exception):
            with self.lock:
                self.counts["items"] += 1
                self.counts["succeeded" if error is None else "tolerated" if tolerated else "failed"] += 1
                if self.shared.reporter is self:
                    self.scope.progress = (self.counts["items"], self.total)
            job.outcome = ItemOutcome(job.item, job.value if error is None else None, error)
        else:
            # LeaseLost, SystemExit and their kin are about the whole pass.
            self.halt(error)
        if job.span is not None:
            self.spans.end_item(job.span, error, tolerated)

    # Stopping, from any thread

    def halted(self) -> bool:
        return self.reason is not None or self.scope.interrupt is not None

    def halt(self, reason: BaseException | None = None) -> None:
        """Start no more items, here or in nested calls."""
        if self.reason is None:
            self.reason = Stopped(Stopped.__doc__) if reason is None else reason
        self.wind_down()
        for child in self.children.copy():
            child.halt()

    def busy(self) -> bool:
        return self.active() or any(child.busy() for child in self.children.copy())

    def pause(self) -> None:
        time.sleep(DRAIN_POLL)

    def close(self, reason: BaseException | None = None) -> None:
        """Halt, and block until no item is running. An interrupt that lands meanwhile is raised afterwards."""
        interrupt = None
        while True:
            try:
                self.halt(reason)
                while self.busy():
                    self.pause()
                break
            except Exception:
                raise  # Not an interrupt, so it could recur for ever.
            except BaseException as error:
                interrupt = error
        self.finish()
        if interrupt is not None:
            raise interrupt

    def finish(self) -> None:
        """Call once no item is running."""
        for child in self.children.copy():
            child.finish()
        error = None if isinstance(self.reason, Stopped | GeneratorExit) else self.reason
        self.spans.end(error, limit=self.window, cut_short=self.unfinished(), **self.counts)
        self.shared.runs.discard(self)
        if self.parent is not None:
            self.parent.run.children.discard(self)


def _check(fn: object, limit: object, tolerate: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn={fn!r} is not callable. The function comes first, then the items.")
    if isinstance(limit, bool) or not isinstance(limit, int | None):
        raise TypeError(f"limit={limit!r} must be a whole number, or None for the actor's fan_out_limit.")
    if limit is not None and limit < 1:
        raise ValueError(f"limit={limit!r} must be at least 1.")
    for kind in tolerate if isinstance(tolerate, tuple) else (tolerate,):
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(f"tolerate={tolerate!r} must be a subclass of Exception, or a tuple of them.")


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None

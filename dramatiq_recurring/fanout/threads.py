"""Items on threads, which are greenlets under gevent."""

import _thread
import inspect
import queue
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from types import CoroutineType
from typing import Any, TypeVar

from .outcomes import ItemOutcome
from .run import DRAIN_POLL, END, POLL, FanOut, Job, running_loop
from .scope import close_thread_connections

T = TypeVar("T")


class Bell:
    """A wake-up on a bare lock. `Event` and `Condition` are Python code, which an interrupt can leave locked."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def ring(self) -> None:
        if self._lock.locked():
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass  # Another thread rang first.

    def wait(self, seconds: float) -> None:
        self._lock.acquire(timeout=seconds)


class ThreadFanOut(FanOut):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if inspect.iscoroutinefunction(self.fn):
            raise self._is_async()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._bell = Bell()
        self._live: set[int] = set()
        self._threads = 1
        self._running = 0
        self._dropped = False
        self._turn = threading.Lock() if self.pace else nullcontext()

    def outcomes(self) -> Generator[ItemOutcome[Any, Any], None, None]:
        caller = threading.get_ident()
        reason = None
        try:
            self._refuse_to_block_the_loop()
            self.begin()
            items = iter(self.items)
            while self.unfinished():
                # One in and one out by turns, so that slow input doesn't hold back outcomes that are ready.
                if self.wants_input():
                    self.submit(next(items, END))
                if (outcome := self.take()) is not None:
                    yield outcome
                elif self.untaken and not self.wants_input():
                    self._bell.wait(POLL)
            self.raise_if_failed()
        except GeneratorExit:
            # Python discards whatever is raised while it finalises a generator, so waiting here could swallow a time
            # limit. Where the middleware will wait instead, leave it to that. The collector, too, must not wait: it
            # may be on one of our own threads, or running after they were frozen at exit.
            supervised = not self.owns_scope and self.parent is None
            self._dropped = supervised or threading.get_ident() != caller or sys.is_finalizing()
            raise
        except BaseException as error:
            reason = error
            raise
        finally:
            if self._dropped:
                self.halt()
            else:
                try:
                    self.close(reason)
                except BaseException:
                    # A further interrupt may have landed on the way in, before `close` could defer it.
                    self.close(reason)
                    raise

    def enqueue(self, job: Job) -> None:
        self._jobs.put(job)
        if job.index == 0:
            # `Thread.start` waits on an Event, so it isn't safe on a thread that may be interrupted. This call is.
            launch = self._launch()
            next(launch, None)
            _thread.start_new_thread(next, (launch, None))

    def wind_down(self) -> None:
        self._jobs.put(None)
        self._bell.ring()

    def active(self) -> bool:
        return bool(self._live)

    def pause(self) -> None:
        self._bell.wait(DRAIN_POLL)

    def _launch(self) -> Iterator[None]:
        # In CPython 3.11 a new thread has its creator's id until it runs, so it can receive the caller's interrupt,
        # at its first bytecode. Only a generator can already be inside a `try` by then, and pass the interrupt on.
        try:
            yield
            self._add_thread()
        except BaseException as error:
            self.halt(error)

    def _add_thread(self) -> None:
        try:
            # A daemon, or a stream that is never finished would keep the process from exiting.
            threading.Thread(target=self._work, name="dramatiq-recurring-fan-out", daemon=True).start()
        except Exception as error:
            self.halt(error)

    def _work(self) -> None:
        # Counted before the first look at `halted`: either `close` sees this thread, or this thread sees the halt.
        self._live.add(threading.get_ident())
        granted = Bell()
        try:
            while self._run_next(granted):
                self._bell.ring()
        except BaseException as error:
            self.halt(error)
        finally:
            self._jobs.put(None)  # For the next idle thread.
            try:
                close_thread_connections()
            finally:
                self._live.discard(threading.get_ident())
                self._bell.ring()
                if self._dropped and not self.busy():
                    self.finish()

    def _run_next(self, granted: Bell) -> bool:
        """Wait for a job and run it. Gives False once the fan-out is halted."""
        job = None
        try:
            with self._turn:
                if (job := self._jobs.get()) is None:
                    return False
                for seconds in self.waits(job, granted.ring):
                    granted.wait(seconds)
                if self.halted():
                    return False
                self._count_running(+1)
                if self.pace is not None:
                    self.pace.start(time.monotonic())
            self.context.copy().run(self._call, job)
            self._count_running(-1)
            return True
        finally:
            if job is not None:
                self.shared.slots.release(job)

    def _count_running(self, change: int) -> None:
        # One spare thread at most, so that a call which gets few slots starts few threads.
        with self.lock:
            self._running += change
            grow = self._running == self._threads < self.window
            self._threads += grow
        if grow:
            self._add_thread()

    def _call(self, job: Job) -> None:
        if not self.halted():
            with job, self.app_context():
                job.value = self.fn(job.item)
                if isinstance(job.value, CoroutineType):
                    job.value.close()
                    self.halt(self._is_async())

    def _is_async(self) -> TypeError:
        return TypeError(f"fn={self.fn!r} is async. Use async_fan_out or aiter_fan_out.")

    def _refuse_to_block_the_loop(self) -> None:
        loop = running_loop()
        if loop is not None and any(run.loop is loop for run in self.shared.runs.copy()):
            raise RuntimeError(
                "This fan-out would block the event loop while an async one holds the slots that it needs. "
                "Use async_fan_out, or call it through asyncio.to_thread."
            )


class Stream(Iterator[T]):
    """The outcomes of `iter_fan_out`."""

    def __init__(self, run: ThreadFanOut) -> None:
        self._run = run
        self._outcomes: Generator[Any, None, None] = run.outcomes()

    def __iter__(self) -> Iterator[T]:
        # Not `self`: an interrupt that landed in `__next__` would miss the generator, and its traceback keep it alive.
        return self._outcomes

    def __next__(self) -> T:
        outcome: T = next(self._outcomes)
        return outcome

    def close(self) -> None:
        """Start no more items, and wait for those in flight."""
        try:
            self._run.close()
        finally:
            self._outcomes.close()

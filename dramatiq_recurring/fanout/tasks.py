"""Items as tasks on an event loop."""

import asyncio
import inspect
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import suppress
from typing import Any

from .outcomes import ItemOutcome
from .run import DRAIN_POLL, END, POLL, FanOut, Job, running_loop


class TaskFanOut(FanOut):
    loop: asyncio.AbstractEventLoop

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._jobs: deque[Job] = deque()
        self._tasks: dict[asyncio.Task[None], Job] = {}
        self._cancelled = False
        #: Whether a task is waiting for its time or for a slot. The jobs behind it get no task until it has both.
        self._asking = False
        #: The caller waits for `_changed`, and the task that is asking for `_granted`.
        self._changed, self._granted = asyncio.Event(), asyncio.Event()

    async def outcomes(self) -> AsyncGenerator[ItemOutcome[Any, Any], None]:
        self.loop = asyncio.get_running_loop()
        reason = None
        try:
            self.begin()
            is_async = isinstance(self.items, AsyncIterable)
            items: Any = aiter(self.items) if is_async else iter(self.items)
            while self.unfinished():
                if self.wants_input():
                    self.submit(await anext(items, END) if is_async else next(items, END))
                if (outcome := self.take()) is not None:
                    yield outcome
                elif self.untaken and not self.wants_input():
                    await self._wait(self._changed, POLL)
            self.raise_if_failed()
        except BaseException as error:
            reason = error
            raise
        finally:
            await self._aclose(reason)

    def enqueue(self, job: Job) -> None:
        self._jobs.append(job)
        self._start_tasks()

    def wind_down(self) -> None:
        if running_loop() is self.loop:
            self._cancel_tasks()
        else:
            self._call_on_loop(self._cancel_tasks)

    def active(self) -> bool:
        # Tasks on a loop that has stopped will never end.
        return bool(self._tasks) and self.loop.is_running()

    def close(self, reason: BaseException | None = None) -> None:
        if running_loop() is self.loop:
            self.halt(reason)  # Blocking here would keep the tasks from ever ending.
        else:
            super().close(reason)

    async def _aclose(self, reason: BaseException | None) -> None:
        self.halt(reason)
        cancelled = None
        while self.busy():
            try:
                await self._wait(self._changed, POLL if self._tasks else DRAIN_POLL)
            except asyncio.CancelledError as error:
                cancelled = error
        self.finish()
        if cancelled is not None:
            raise cancelled

    def _start_tasks(self) -> None:
        while self._jobs and not self._asking and len(self._tasks) < self.window and not self.halted():
            job = self._jobs.popleft()
            self._asking = self.pace is not None or not self.shared.slots.take(job)
            task = self.loop.create_task(self._call(job), context=self.context.copy())
            self._tasks[task] = job
            # Not a `finally` in the coroutine, which a task cancelled before its first step never enters.
            task.add_done_callback(self._ended)

    async def _call(self, job: Job) -> None:
        if not job.held:
            for seconds in self.waits(job, lambda: self._call_on_loop(self._granted.set)):
                await self._wait(self._granted, seconds)
            if self.pace is not None:
                self.pace.start(time.monotonic())
            self._asking = False
            # Not at once: an eager task gets here from inside `_start_tasks`, which has yet to count it.
            self.loop.call_soon(self._start_tasks)
        if not self.halted():
            with job, self.app_context():
                if inspect.isawaitable(awaitable := self.fn(job.item)):
                    job.value = await awaitable
                else:
                    self.halt(TypeError(f"fn={self.fn!r} is not async. Use fan_out or iter_fan_out."))

    def _ended(self, task: asyncio.Task[None]) -> None:
        job = self._tasks.pop(task)
        if job.outcome is None and not self.halted():
            self.halt(asyncio.CancelledError() if task.cancelled() else task.exception())
        self.shared.slots.release(job)
        self._start_tasks()
        self._changed.set()

    def _cancel_tasks(self) -> None:
        # Only once: a second cancellation would cut short the items' own clean-up.
        if not self._cancelled:
            self._cancelled = True
            for task in self._tasks:
                task.cancel()
            self._changed.set()

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self.loop.call_soon_threadsafe(callback)

    async def _wait(self, event: asyncio.Event, seconds: float) -> None:
        timer = self.loop.call_later(seconds, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()
            event.clear()

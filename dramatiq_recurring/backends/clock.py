"""The backend's time, as this process can know it. The host's wall clock is never read."""

import time


class Clock:
    """Bounds the backend's clock by its replies and the monotonic clock. All values are microseconds.

    The backend read its time after we sent a request and before we got the reply, which gives a bound on each side.
    Each decision uses the side that errs safely: `now` for what is due or expired, `latest` for what is still held.
    """

    def __init__(self) -> None:
        self._low = self._high = 0

    def monotonic(self) -> int:
        return time.monotonic_ns() // 1000

    def now(self) -> int:
        """The backend's time is at least this."""
        return time.monotonic_ns() // 1000 + self._low

    def latest(self) -> int:
        """The backend's time is at most this."""
        return time.monotonic_ns() // 1000 + self._high

    def sleep_until(self, instant: int) -> None:
        if (wait := instant - self.now()) > 0:
            time.sleep(wait / 1e6)

    def observe(self, backend_time: int, sent_at: int) -> None:
        """Learn from a reply. Earlier bounds stay while they agree with it, so a slow reply loosens nothing."""
        low, high = backend_time - self.monotonic(), backend_time - sent_at
        if not low <= self._low <= high:
            self._low = low
        if not low <= self._high <= high:
            self._high = high

"""A stand-in for GitHub's comment reactions, on a free loopback port, that records how it was called."""

from __future__ import annotations

import json
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

ROUTE = re.compile(r"/repos/[^/]+/[^/]+/issues/comments/(\d+)/reactions")


@dataclass
class Request:
    """Times are `time.monotonic()`. `ended` is `None` until the reply is ready."""

    comment_id: int
    started: float
    ended: float | None = None


class FakeGitHub(ThreadingHTTPServer):
    """Serves inside a `with` block. Every reply takes `latency` seconds.

    A comment in `deleted` gives 404. Of the rest, every third has a -1 and the others a +1.
    """

    # With the default of 5, a burst of connections overflows and some wait a second to be retried.
    request_queue_size = 256

    def __init__(self, *, latency: float = 0.0, deleted: Iterable[int] = ()) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency = latency
        self.deleted = set(deleted)
        self.requests: list[Request] = []
        self.in_flight = 0
        self.peak = 0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()

    def reactions(self, comment_id: int) -> tuple[int, object]:
        request = Request(comment_id, time.monotonic())
        with self._lock:
            self.requests.append(request)
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
        time.sleep(self.latency)
        # Before the reply is sent, or the client's next request could be counted beside this one.
        with self._lock:
            self.in_flight -= 1
            request.ended = time.monotonic()
        if comment_id in self.deleted:
            return 404, {"message": "Not Found"}
        return 200, [{"content": "-1" if comment_id % 3 == 0 else "+1"}]


class Handler(BaseHTTPRequestHandler):
    server: FakeGitHub
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # A cancelled client hangs up.
            super().handle()

    def do_GET(self) -> None:
        match = ROUTE.fullmatch(self.path)
        status, reply = self.server.reactions(int(match[1])) if match else (400, {"message": "Unknown route"})
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass

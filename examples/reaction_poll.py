"""Poll GitHub for the reactions to a few hundred comments, eight requests at a time, and resume if cut short.

`python examples/reaction_poll.py` runs one pass against a local stand-in for GitHub.
"""

from __future__ import annotations

import json
import threading
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import dramatiq
from dramatiq.brokers.stub import StubBroker

from dramatiq_recurring import Recurring, current_pass, iter_fan_out

http = build_opener(ProxyHandler({}))  # The stand-in is local, so a proxy from the environment couldn't reach it.


class CommentDeleted(Exception):
    pass


class Comments:
    """Stands in for the app's table of comments."""

    def __init__(self, ids: Iterable[int]) -> None:
        self.watched = set(ids)
        self.retired: set[int] = set()
        self.scores: dict[int, int] = {}

    def after(self, comment_id: int) -> list[int]:
        return sorted(watched for watched in self.watched if watched > comment_id)

    def retire(self, comment_id: int) -> None:
        self.watched.discard(comment_id)
        self.retired.add(comment_id)


def fetch_score(api_url: str, comment_id: int) -> int:
    """A comment's +1s less its -1s."""
    try:
        with http.open(f"{api_url}/repos/acme/app/issues/comments/{comment_id}/reactions", timeout=10) as response:
            reactions = Counter(reaction["content"] for reaction in json.load(response))
    except HTTPError as error:
        error.close()
        if error.code == 404:
            raise CommentDeleted(comment_id) from None
        raise
    return reactions["+1"] - reactions["-1"]


def poll(api_url: str, comments: Comments) -> None:
    """Check every comment after the cursor. An error other than a 404 fails the pass, once all have been tried."""
    this_pass = current_pass()
    pending = comments.after(0 if this_pass.state is None else this_pass.state["after"]) or comments.after(0)
    for outcome in iter_fan_out(partial(fetch_score, api_url), pending, tolerate=CommentDeleted):
        if isinstance(outcome.error, CommentDeleted):
            comments.retire(outcome.item)
        elif outcome.value is not None:
            comments.scores[outcome.item] = outcome.value
        # Outcomes come in input order, so every comment up to this one has been tried. After the last, start over.
        this_pass.save({"after": 0 if outcome.item == pending[-1] else outcome.item})


def main() -> None:
    from fake_github import FakeGitHub

    broker = StubBroker()
    broker.add_middleware(Recurring())
    comments = Comments(range(1, 257))
    ended = threading.Event()

    with FakeGitHub(latency=0.04, deleted=range(20, 257, 20)) as github:

        @dramatiq.actor(broker=broker, recurring="every 5m", warn_after="30s", fan_out_limit=8)
        def poll_reactions() -> None:
            try:
                poll(github.url, comments)
            finally:
                ended.set()

        started = time.monotonic()
        worker = dramatiq.Worker(broker, worker_timeout=100)
        worker.start()
        try:
            if not ended.wait(60):
                raise SystemExit("No pass ended within a minute.")
            elapsed = time.monotonic() - started
        finally:
            worker.stop()

    scores = Counter(comments.scores.values())
    print(f"{len(github.requests)} requests in {elapsed:.1f} s, at most {github.peak} at once")
    print(f"{scores[1]} liked, {scores[-1]} disliked, {len(comments.retired)} deleted and retired")


if __name__ == "__main__":
    main()

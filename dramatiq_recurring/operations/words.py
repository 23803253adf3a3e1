"""Durations and problems, in words."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from ..declaring.payloads import SECRET_NAME
from ..rules.health import Problem
from ..status import ChainStatus, State
from .overview import Crowd

_PASSWORD = re.compile(r"(?<=://)([^\s:/@]*:)\S*(?=@)|(password=)[^\s&]+", re.IGNORECASE)


def masked(text: str) -> str:
    """The text without the password of any URL or connection string in it."""
    # The test is far quicker than the pattern, and a listing has a million cells.
    return _PASSWORD.sub(r"\1\2***", text) if "@" in text or "=" in text else text


def without_secrets(stored: str, secret_args: Collection[int] = ()) -> str:
    """JSON of state or arguments, without the values of keys that name a secret, nor those positions in `args`."""

    def hide(found: dict[str, Any]) -> dict[str, Any]:
        return {key: "***" if SECRET_NAME.search(key) else value for key, value in found.items()}

    try:
        value = json.loads(stored, object_hook=hide)
        if secret_args:
            value[0] = ["***" if position in secret_args else each for position, each in enumerate(value[0])]
    except (ValueError, LookupError, TypeError):
        return stored
    return json.dumps(value, separators=(",", ":"))


def roughly(duration: timedelta) -> str:
    """One unit, the largest of which there are two."""
    seconds = max(duration.total_seconds(), 0)
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.0f}s"


def finely(duration: timedelta) -> str:
    seconds = max(duration.total_seconds(), 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 120 else roughly(duration)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def verdict(chains: int, unhealthy: int) -> str:
    return f"{count(chains, 'chain')}, {f'{unhealthy:,}' if unhealthy else 'none'} with problems."


def crowd(chains: Crowd) -> str:
    cause = ": no live worker has their actor" if chains.problems else ""
    return f"{count(chains.size, 'chain')} {chains.state}{cause}"


def problems(chain: ChainStatus) -> list[str]:
    """Each of a chain's problems, with what is known of its cause."""
    return [f"{problem}: {_why(chain, problem)}" for problem in chain.problems]


def _why(chain: ChainStatus, problem: Problem) -> str:
    if problem is Problem.ORPHANED:
        return f"no live worker {'has its actor' if chain.run_time else 'declares it'}"
    if problem is Problem.STALE:
        step = f" of {chain.stale_step}" if chain.sequence else ""
        if chain.state is State.ENDED:
            return f"its last occurrence passed with no success{step}; trigger it or remove it"
        success = chain.last_success_at
        return f"no success{step} {f'for {roughly(chain.at - success)}' if success else 'yet'}"
    if problem is Problem.OVERDUE:
        due = f"due {roughly(chain.at - chain.next_at)} ago" if chain.next_at else "its last pass never ended"
        if chain.state is State.WAITING:
            return f"{due}, but {chain.reason}"
        if Problem.ORPHANED in chain.problems:
            return due
        return f"{due}; workers are busy, or none consumes its queue"
    if problem is Problem.PAST_WARN_DEADLINE and (running := chain.running):
        allowed = roughly(running.warn_at - running.started_at)
        return f"{roughly(chain.at - running.started_at)} of {allowed}, on {running.worker}"
    if problem is Problem.SILENT_HOLDER and (running := chain.running):
        left = roughly(running.lease_expires_at - chain.at)
        return f"{running.worker} is not known to be dead, but has stopped renewing its lease; it is replaced in {left}"
    return chain.reason or ""

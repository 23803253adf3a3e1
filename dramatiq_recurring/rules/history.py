"""Where a chain's history is kept, and how it is read back.

A write can put one entry in one numbered slot beside the record, and slots are reused in rings, so history never
grows. First attempts, last attempts and the retries between them each have their own ring: one night's retries can't
push out the nights before. So have triggers, backfills and sent messages, which can't push out the schedule's passes.
"""

import json
import traceback
from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from ..errors import masked
from . import format_1
from .chain_records import ActionEntry, Cause, Chain, Entry
from .names import Names
from .terms import terms

#: Bytes as it is stored, in JSON with only ASCII.
TRACEBACK_LIMIT = 4000
RETRIES_KEPT = ACTIONS_KEPT = 20

#: The first slot of each ring. That of the schedule's first attempts is 0.
_LAST_ATTEMPTS, _RETRIES, _ACTIONS = 10_000_000, 20_000_000, 30_000_000
_REQUESTED = {Cause.TRIGGER: 50_000_000, Cause.BACKFILL: 60_000_000, Cause.MESSAGE: 70_000_000}
_OUR_MODULES = ("dramatiq.", "dramatiq_recurring.")
_CUT = "\n[...]\n"
#: Bytes of one exception's message, so that a huge one leaves room for the frames.
_MESSAGE_LIMIT = 1000


def describe(error: BaseException) -> str:
    """The error in one bounded line."""
    try:
        # Masked before it is cut to length, or the cut could take the @ that shows a password.
        text = masked(str(error)[:5000])[:300].encode(errors="replace").decode()
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def error_type(error: BaseException) -> str:
    """As OpenTelemetry's `error.type` has it: with its module, unless it is built in."""
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def format_traceback(error: BaseException | None) -> str:
    """With its causes, and without local variables. A long one loses its middle."""
    if error is None:
        return ""
    frames = error.__traceback__
    # The frames that lead to the actor are the same every time.
    while frames and frames.tb_next and str(frames.tb_frame.f_globals.get("__name__")).startswith(_OUR_MODULES):
        frames = frames.tb_next
    parts = traceback.TracebackException(type(error), error, frames, compact=True).format()
    return _both_ends("".join([_both_ends(masked(part), _MESSAGE_LIMIT) for part in parts]), TRACEBACK_LIMIT).rstrip()


def _both_ends(text: str, limit: int) -> str:
    half = limit // 2
    while True:
        kept = text if len(text) <= 2 * half else text[:half] + _CUT + text[-half:]
        if (size := len(json.dumps(kept))) <= limit:
            return kept.encode(errors="replace").decode()
        half = min(half, len(text) // 2) * limit // size - 1


def slot(chain: Chain, entry: Entry) -> int:
    """Where the chain's latest entry goes."""
    size = terms(chain).history_limit * len(chain.spec.steps)
    if entry.cause is not Cause.SCHEDULE:
        return _REQUESTED[entry.cause] + chain.requested.get(entry.cause, 0) % size
    if entry.attempt == 1:
        return (chain.passes - chain.retries - sum(chain.requested.values())) % size
    return _RETRIES + chain.retries % RETRIES_KEPT if entry.again else _LAST_ATTEMPTS + chain.retried % size


def news(chain: Chain, before: Chain | None, names: Names) -> tuple[int, str]:
    """The slot and text of the entry that a write adds to history. The text is empty if it adds none."""
    last, old, action = chain.last, before.last if before else None, chain.action
    if last is not None and (old is None or old.number != last.number or old.ended != last.ended):
        return slot(chain, last), _encode(replace(last, step=names.identity(last.step)) if names.renamed else last)
    if action is not None and (before is None or before.action != action):
        return _ACTIONS + action.number % ACTIONS_KEPT, _encode(action)
    return 0, ""


def _encode(item: Entry | ActionEntry) -> str:
    return msgspec.json.encode(item).decode()


def read(chain: Chain, slots: Iterable[bytes], names: Names) -> list[Entry | ActionEntry]:
    """What is within the chain's limits, newest first. Anything unreadable is left out."""
    found = sorted(set(_decode(slots)), key=_order, reverse=True)
    limit = terms(chain).history_limit
    kept: list[Entry | ActionEntry] = []
    occurrences: defaultdict[tuple[str, Cause], set[int]] = defaultdict(set)
    actions = 0
    for item in found:
        if isinstance(item, ActionEntry):
            actions += 1
            if actions <= ACTIONS_KEPT:
                kept.append(item)
            continue
        item = replace(item, step=names.spelled(item.step))
        seen, occurrence = occurrences[item.step, item.cause], item.occurrence
        if occurrence in seen or len(seen) < limit:
            seen.add(occurrence)
            kept.append(item)
    return kept


def _decode(slots: Iterable[bytes]) -> Iterable[Entry | ActionEntry]:
    for data in slots:
        try:
            yield from format_1.history(msgspec.json.decode(data))
        except (msgspec.MsgspecError, TypeError, AttributeError, UnicodeError):
            continue


def _order(item: Entry | ActionEntry) -> tuple[int, int, int]:
    if isinstance(item, ActionEntry):
        return item.at, item.after, item.number
    return item.started, item.number, 0

"""What `status NAME` says of one chain, below its row."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from zoneinfo import ZoneInfo

from ..errors import masked
from ..operations import times, words
from ..status import ChainDetail, PastPass
from . import history_table

#: Characters of a chain's arguments or state that are shown. JSON has them whole.
_MOST_SHOWN = 300


def lines(detail: ChainDetail, passes: Sequence[PastPass], zone: ZoneInfo) -> list[str]:
    chain = detail.status
    found = [f"{label:<14}{text}" for label, text in _facts(detail, passes, zone)]
    if (error := detail.last_error) is not None:
        name = f"{chain.name}/{error.actor}" if chain.sequence else chain.name
        found += ["", f"Last error, {words.roughly(chain.at - error.started_at - error.duration)} ago:"]
        found += history_table.in_full(name, error, zone)
    return found


def _facts(detail: ChainDetail, passes: Sequence[PastPass], zone: ZoneInfo) -> Iterator[tuple[str, str]]:
    chain = detail.status
    yield "schedule", detail.words
    if chain.sequence:
        yield from _listed("latest run", [f"{step}: {state}" for step, state, _ in words.steps(detail, passes)])
    if running := chain.running:
        yield "running", f"for {times.exact(running.occurrence, zone)}, with token {running.token}"
    yield from _listed("next", [times.exact(moment, zone) for moment in detail.next_times[:3]])
    yield from _listed("triggered", [f"for {times.exact(moment, zone)}" for moment in detail.triggers])
    yield "last success", times.exact(chain.last_success_at, zone) if chain.last_success_at else "none yet"
    if chain.stale_at:
        yield "stale at", times.exact(chain.stale_at, zone)
    yield "passes", f"{chain.passes:,}, and {words.count(chain.missed, 'occurrence')} missed"
    if backfill := chain.backfill:
        span = f"{times.exact(backfill.start, zone)} up to {times.exact(backfill.end, zone)}"
        yield "backfill", f"{backfill.state}, {backfill.done:,} of {backfill.total:,}, from {span}"
        yield from _listed("", [f"failed for {times.exact(moment, zone)}" for moment in backfill.failures])
    yield from _listed("old names", list(detail.old_names))
    yield from _listed("options", [f"{name}={value}" for name, value in detail.options.items()])
    if detail.arguments:
        yield "arguments", _cut(detail.arguments, detail.secret_args)
    states = detail.state.items()
    yield from _listed("state", [f"{step}: {_cut(text)}" if chain.sequence else _cut(text) for step, text in states])
    leases = [
        f"{words.lease(lease.name)}: {f'held by {lease.holder}' if lease.holder else 'free'}"
        + (f", {lease.waiters:,} waiting" if lease.waiters else "")
        for lease in detail.leases
    ]
    yield from _listed("leases", leases)
    if action := detail.last_action:
        yield "last action", f"{times.exact(action.at, zone)}, {words.action(action, partial(times.exact, zone=zone))}"


def _listed(label: str, texts: list[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, text) for index, text in enumerate(texts))


def _cut(stored: str, secret_args: Collection[int] = ()) -> str:
    text = masked(words.without_secrets(stored, secret_args))
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}… ({len(text):,} characters: see --json)"

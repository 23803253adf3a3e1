"""The successor of a chain, as a pass that waits in this process."""

from contextlib import suppress

from msgspec.structs import replace

from ...backends.store import Apply, Edit
from ...declaring import payloads
from ...declaring.policies import Policy
from ...rules import chains
from ...rules.chain_records import Attempt, Chain, Outcome
from ...rules.leases import Need
from ...rules.records import FORMAT_VERSION, Record, chain_key
from ...rules.units import MILLISECOND
from ..context import Context
from ..queue.passes import QueuedPass, Wakeup


def of_wakeup(context: Context, wakeup: Wakeup, actor: str, arguments: str, key: str = "") -> QueuedPass | None:
    """None if this worker is in no position to run or send it."""
    if context.stopping or not context.enabled:
        return None
    names = context.store.names
    policy = context.plan.policy(names.declared.get(wakeup.chain, wakeup.chain), names.actor(actor), wakeup.options)
    if policy is None:
        return None
    name, leases = key or chain_key(wakeup.chain), needs(policy, arguments)
    return QueuedPass(policy=policy, name=name, needs=leases, due=wakeup.due, wakeup=wakeup, arguments=arguments)


def needs(policy: Policy, arguments: str) -> tuple[Need, ...]:
    """A pass whose arguments can't name its lease takes only the others, and fails as it begins."""
    if policy.limits.keyed:
        with suppress(Exception):
            return policy.limits.needs(*payloads.load_arguments(arguments, policy.actor))
    return policy.limits.fixed


def stored_options(chain: Chain) -> str | None:
    return chain.spec.options if chain.spec.run_time else None


def dispatch(
    context: Context, key: str, record: Record, chain: Chain, now: int, pace: chains.Pace | None = None
) -> tuple[Record, QueuedPass | None]:
    """The record with this chain in it, marked as having its successor sent, and that successor if there is one."""
    sent, run = chains.dispatch(chain, now, pace or context.pace)
    if run is None:
        return replace(record, chain=sent), None
    if (local := of_run(context, chain, run, key)) is None:
        return replace(record, chain=replace(chain, reminder=None)), None
    local.copy = sent.reminder.copies if sent.reminder else 1
    return replace(record, chain=sent), local


def of_run(context: Context, chain: Chain, run: Attempt, key: str) -> QueuedPass | None:
    wakeup = Wakeup(FORMAT_VERSION, chain.id, run.due, stored_options(chain))
    if (local := of_wakeup(context, wakeup, run.step, chain.spec.arguments, key)) is not None:
        local.run_trace = run.trace
        if run.failures and (last := chain.last) is not None:
            local.retried = {
                "retries": run.failures,
                "traceback": last.traceback or last.error,
                "requeue_timestamp": last.ended // MILLISECOND,
            }
    return local


def is_cached(context: Context, local: QueuedPass) -> bool:
    """Whether this process has seen the record that the successor was sent for, or has only an older copy."""
    chain = context.store.cached(local.name).chain
    return chain is not None and (run := chains.upcoming(chain)) is not None and run.due == local.due


def look_up(local: QueuedPass) -> Edit:
    """Reads its record ahead of time, so that its claim is a single call."""
    return Apply(local.name, lambda record, _: record, reread=True)


def overtaken(context: Context, key: str, before: Chain | None, after: Chain | None) -> QueuedPass | None:
    """The retry that a claim has passed over, if the next occurrence came before any worker got to it."""
    if before is None or after is None or (run := chains.scheduled(before)) is None or run.after is not Outcome.FAILED:
        return None
    moved_on = before.passes == after.passes and chains.scheduled(after) != run
    return of_run(context, before, run, key) if moved_on else None


def give_up(wakeup: Wakeup, until: int = 0) -> Edit:
    """Leave a successor for any reviver to send again, at once or at the time given."""

    def rule(record: Record, now: int) -> Record:
        run = chains.upcoming(record.chain) if record.chain else None
        if record.chain is None or run is None or run.due != wakeup.due or chains.running(record):
            return record
        # Workers of the previous release may still be running it, and any write would convert it.
        return record if record.v != FORMAT_VERSION else replace(record, chain=chains.remind(record.chain, until))

    return Apply(chain_key(wakeup.chain), rule)

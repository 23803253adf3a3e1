"""Layers the fleet's, the actor's and the chain's options into how a pass runs, and into what is stored of a chain."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from dramatiq import Broker
from dramatiq.middleware import Retries, TimeLimit

from ..errors import DeclarationError
from ..rules.chain_records import Spec, Step
from ..rules.fleet_records import Listing
from ..rules.records import LEASE_PREFIX, digest
from ..rules.terms import Terms
from ..rules.units import MILLISECOND, MINUTE
from . import limits, payloads
from . import options as opts
from .declarations import Declaration

DEFAULT_WARN_AFTER = 5 * MINUTE
_STOCK_TIME_LIMIT = 10 * MINUTE
_TERMS = frozenset(Terms.__struct_fields__)


class Policy:
    """How the passes of one actor run in one chain or, if `ordinary`, how its messages run when it is in none."""

    def __init__(
        self, app: Policies, name: str, options: opts.Parsed, sequence: Declaration | None, *, ordinary: bool = False
    ) -> None:
        self.actor = actor = app.broker.get_actor(name)
        #: The chain's name without its key, which is safe on metrics.
        self.label = sequence.name if sequence else name
        self.queue_name: str = options.get("queue_name", actor.queue_name)
        self.priority: int = options.get("priority", actor.priority)
        self.when_busy: str = options.get("when_busy", "wait")
        #: None when the lease's length is worked out from the schedule.
        self.lease_ttl: int | None = options.get("lease_ttl")
        self.warn_after: int = options.get("warn_after", DEFAULT_WARN_AFTER)
        self.fan_out_limit: int | None = options.get("fan_out_limit")
        self.renamed_from: str = options.get("renamed_from", "")
        #: A chain's `max_lateness` is stored in its terms instead.
        self.max_lateness: int | None = options.get("max_lateness") if ordinary else None

        layers = [sequence.options if sequence else {}, options]
        self.limits = limits.of_options(actor, [{"singleton": name in app.singletons}, *layers], app.singleton_queues)
        self.conditions = tuple(dict.fromkeys(layer["only_if"] for layer in layers if "only_if" in layer))
        #: The `message_options` option as JSON, or empty: what each of the chain's own messages is sent with.
        self.send_options = _merge(layer["message_options"] for layer in layers if "message_options" in layer)

        if app.retries is None:
            opts.refuse(f"Actor {name!r}", options, ["min_backoff", "max_backoff"], "needs the Retries middleware.")
        #: False for a step whose actor asks for no retries.
        self.retried = sequence is None or "max_retries" in options or "retry_when" in actor.options
        #: Whether a pass that is lost with its worker runs again.
        self.make_up = options.get("max_retries", app.retries and app.retries.max_retries) != 0

        lifted = {}
        if app.time_limits is None:
            opts.refuse(f"Actor {name!r}", options, ["time_limit"], "needs the TimeLimit middleware.")
        elif "time_limit" not in options and not ordinary:
            usual = opts.parse_options("TimeLimit", {"time_limit": app.time_limits.time_limit})
            if usual["time_limit"] == _STOCK_TIME_LIMIT and sequence is None:
                lifted = {"time_limit": opts.NO_TIME_LIMIT // MILLISECOND}
            else:
                options = options | usual
        limit = options.get("time_limit", opts.NO_TIME_LIMIT)
        #: How long a pass may take before it counts against its chain's health.
        self.allowance: int = self.warn_after if limit == opts.NO_TIME_LIMIT else max(limit, self.warn_after)
        #: Dramatiq's own options, in its units, to set on a message that someone sent.
        self.sent_options = {key: options[key] // MILLISECOND for key in opts.DRAMATIQ_DURATIONS if key in options}
        if "max_retries" in options:
            self.sent_options["max_retries"] = options["max_retries"]
        #: The same for a chain's own messages, from which Dramatiq's stock time limit is lifted.
        self.message_options = self.sent_options | lifted


@dataclass(eq=False)
class Policies:
    broker: Broker
    timezone: str
    defaults: opts.Parsed
    singleton_queues: Collection[str]
    #: The jobs file's options, by actor.
    overrides: Mapping[str, opts.Parsed]
    #: The actors to which any of their declared chains gives `singleton=True`.
    singletons: Collection[str]

    def __post_init__(self) -> None:
        self.time_limits = next((m for m in self.broker.middleware if isinstance(m, TimeLimit)), None)
        self.retries = next((m for m in self.broker.middleware if isinstance(m, Retries)), None)
        self._cache: dict[object, Policy] = {}

    def of_chain(self, actor: str, options: opts.Parsed) -> Policy:
        """Chains whose options differ only in their terms share a policy, since there may be very many of them."""
        key = actor, tuple([item for item in options.items() if item[0] not in _TERMS])
        if (policy := self._cache.get(key)) is None:
            if len(self._cache) > 10_000:
                self._cache.clear()
            policy = self._cache[key] = Policy(self, actor, self._layers(actor, options), None)
        return policy

    def overridden(self, actor: str, options: opts.Parsed) -> opts.Parsed:
        return options | self.overrides.get(actor, {})

    def of_declared(self, actor: str, chain: Declaration, *, sent: bool = False) -> Policy:
        """For the chain's passes or, with `sent`, for messages that are sent to the actor.

        A sequence's options are defaults for its steps, but its `singleton` and `only_if` add to theirs.
        """
        if not chain.sequence:
            return self.of_chain(actor, _as_sent(chain.options) if sent else chain.options)
        # A step is retried only if it asks, so the fleet's `max_retries` reaches it only to forbid make-ups.
        fleet = {name: value for name, value in self.defaults.items() if name != "max_retries" or value == 0}
        shared = {name: value for name, value in chain.options.items() if name != "renamed_from"}
        own = self.overridden(actor, self._own(actor))
        for name in sorted(own.keys() & _TERMS):
            raise DeclarationError(
                f"{chain.owner}: the step {actor!r} has {name}, which only a whole sequence can have. Move it there."
            )
        options = fleet | shared | own
        return Policy(self, actor, _as_sent(options) if sent else options, chain)

    def of_ordinary(self, actor: str) -> Policy:
        names = self.defaults.keys() & {"warn_after", "lease_ttl", "fan_out_limit", "when_busy"}
        fleet = {name: self.defaults[name] for name in names}
        return Policy(self, actor, fleet | _as_sent(self.asked_of(actor)), None, ordinary=True)

    def asked_of(self, actor: str) -> opts.Parsed:
        """This package's options as the actor's decorator and the jobs file give them."""
        return self.overridden(actor, self._own(actor, opts.OWN_OPTIONS))

    def spec(self, declaration: Declaration, steps: list[Policy], *, run_time: bool = False) -> Spec:
        given = declaration.options
        actor = declaration.steps[0]
        chosen = self.overridden(actor, given) if run_time else given
        options = self.defaults | given if declaration.sequence else self._layers(actor, chosen)
        if options.get("starts_at", 0) >= options.get("ends_at", math.inf):
            raise DeclarationError(f"{declaration.owner}: ends_at is not later than starts_at, so it would never run.")
        arguments = declaration.arguments or ""
        try:
            shown = tuple(shown_step(policy, arguments) for policy in steps)
        except ValueError as error:
            raise DeclarationError(f"{declaration.owner}: {error}") from None
        stored = given if run_time else {name: value for name, value in options.items() if name != "message_options"}
        zone = options.get("timezone", self.timezone)
        schedule = opts.parse_schedule_option(declaration.owner, "schedule", declaration.schedule, zone)
        return Spec(schedule, shown, arguments, declaration.sequence, run_time, _dump(stored))

    def zone(self, actor: str, options: opts.Parsed) -> str:
        zone: str = self._layers(actor, options).get("timezone", self.timezone)
        return zone

    def listing(self, name: str) -> Listing:
        """What the actor's run-time chains inherit. The jobs file's `enabled` is only for declared chains."""
        actor, over = self.broker.get_actor(name), self.overrides.get(name, {})
        under = self.defaults | self._own(name, opts.OWN_OPTIONS)
        layers = (under, _TERMS), (over, _TERMS - {"enabled"})
        terms = [{each: layer[each] for each in layer.keys() & names} for layer, names in layers]
        limit = actor.options.get("time_limit", self.time_limits and self.time_limits.time_limit)
        code = _dump(under | over), str(limit), list(inspect.signature(actor.fn).parameters)
        return Listing(name, json.dumps(terms, sort_keys=True) if any(terms) else "", digest(code))

    def _layers(self, actor: str, options: opts.Parsed) -> opts.Parsed:
        return self.defaults | self._own(actor) | options

    def _own(self, actor: str, names: Collection[str] = opts.CHAIN_OPTIONS) -> opts.Parsed:
        given = {name: value for name, value in self.broker.get_actor(actor).options.items() if name in names}
        return opts.parse_options(f"Actor {actor!r}", given)


def shown_step(policy: Policy, arguments: str) -> Step:
    """What is stored of a step, for `status` to show. Raises `ValueError` if the arguments can't name its leases."""
    warn_after = 0 if policy.warn_after == policy.allowance else policy.warn_after
    leases = policy.limits.names
    if policy.limits.keyed:
        needs = policy.limits.needs(*payloads.load_arguments(arguments, policy.actor))
        leases = tuple(unquote(need.key.removeprefix(LEASE_PREFIX)) for need in needs)
    secrets = payloads.secret_positions(policy.actor.fn)
    return Step(policy.actor.actor_name, policy.allowance, leases, warn_after, secrets)


def _as_sent(options: opts.Parsed) -> opts.Parsed:
    return {name: value for name, value in options.items() if name not in opts.PLACEMENT}


def _merge(texts: Iterable[str]) -> str:
    merged = {name: value for text in texts for name, value in json.loads(text).items()}
    return json.dumps(merged) if merged else ""


def _dump(options: opts.Parsed) -> str:
    stored = {name: value for name, value in options.items() if name not in ("only_if", "renamed_from")}
    return json.dumps(stored, sort_keys=True) if stored else ""

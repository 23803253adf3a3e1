"""Everything that the app has declared, and the plan that it adds up to once all its actors are known."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

from dramatiq import Actor, Broker

from ..errors import DeclarationError
from ..rules import leases
from ..rules.chain_records import Spec, Step
from ..rules.leases import Need
from ..rules.records import chain_key
from . import declarations, jobs_file, limits
from . import options as opts
from .declarations import Declaration
from .policies import Policies, Policy, shown_step

#: Options that make a sent message run as a pass, even if it needs no lease.
_FOR_ANY_MESSAGE = frozenset({"only_if", "warn_after", "max_lateness"})


class Catalog:
    """`from_file` are the jobs file's entries, and `defaults` the fleet's options."""

    def __init__(
        self, timezone: str, defaults: opts.Parsed, singleton_queues: frozenset[str], from_file: list[Declaration]
    ) -> None:
        reason = "can't be a default. Set it on the actor or the chain."
        opts.refuse("Recurring", defaults, ["renamed_from", *opts.PLACEMENT], reason)
        self.timezone = timezone
        self.singleton_queues = singleton_queues
        self._defaults = defaults
        self._declared: dict[str, Declaration] = {}
        self._from_file: dict[str, Declaration] = {}
        self._overrides = {entry.name: entry.options for entry in from_file if not entry.sequence and not entry.keyed}
        self._steps = {step for entry in from_file if entry.sequence for step in entry.steps}
        for entry in from_file:
            _add(self._from_file, entry)

    def add(self, declaration: Declaration) -> None:
        _add(self._declared, declaration)
        if declaration.sequence:
            self._steps.update(declaration.steps)

    def of_decorator(self, actor: Actor[Any, Any]) -> Declaration | None:
        """Check an actor's options, and give the chain that they declare, if any."""
        name, owner = actor.actor_name, f"Actor {actor.actor_name!r}"
        schedule = actor.options.get("recurring")
        names = opts.OWN_OPTIONS if schedule is None else opts.CHAIN_OPTIONS
        own = opts.parse_options(owner, {option: value for option, value in actor.options.items() if option in names})
        limits.of_options(actor, [self._defaults | own | self._overrides.get(name, {})], ())
        if schedule is None:
            return None
        opts.parse_schedule_option(owner, "recurring", schedule, own.get("timezone", self.timezone))
        declaration = Declaration(owner, name, (name,), schedule)
        self.check_call(actor, declaration)
        return declaration

    def check_call(self, actor: Actor[Any, Any], declaration: Declaration) -> None:
        declarations.check_call(actor, self._with_file(declaration))

    def _with_file(self, declared: Declaration) -> Declaration:
        """The file's options for the actor win over the code's, and those for the key over both."""
        if declared.keyed and declared.steps[0] in self._overrides:
            declared = replace(declared, options=declared.options | self._overrides[declared.steps[0]])
        if (entry := self._from_file.get(declared.name)) is None:
            return declared
        if entry.sequence != declared.sequence:
            kind = "a sequence" if declared.sequence else "an actor"
            raise DeclarationError(f"{entry.owner}: in the code, {entry.name!r} is {kind}.")
        return replace(
            entry,
            steps=entry.steps or declared.steps,
            schedule=entry.schedule or declared.schedule,
            arguments=declared.arguments if entry.arguments is None else entry.arguments,
            options=declared.options | entry.options,
        )

    def policies(self, broker: Broker, chains: Iterable[Declaration] = ()) -> Policies:
        singletons = {c.steps[0] for c in chains if not c.sequence and c.options.get("singleton") is True}
        return Policies(broker, self.timezone, self._defaults, self.singleton_queues, self._overrides, singletons)

    def queues(self) -> set[str]:
        """The queues that declarations name with `queue_name`."""
        declared = (*self._declared.values(), *self._from_file.values())
        return {each.options["queue_name"] for each in declared if "queue_name" in each.options}

    def declares(self, name: str) -> bool:
        """Whether it is a declared chain, or a step of one."""
        if name in self._declared or (name in self._from_file and self._from_file[name].schedule is not None):
            return True
        return name in self._steps

    def renamed_actors(self, broker: Broker) -> dict[str, str]:
        """The old name of each actor that gives one."""
        actors = {actor.actor_name: actor for actor in broker.actors.values()}
        heirs: dict[str, str] = {}
        for name, actor in actors.items():
            if not (former := self._overrides.get(name, {}).get("renamed_from", actor.options.get("renamed_from"))):
                continue
            if (other := heirs.setdefault(former, name)) != name:
                raise DeclarationError(f"{other!r} and {name!r} are both renamed from {former!r}. Keep that on one.")
            sequences = [each.name for each in (self._declared | self._from_file).values() if each.sequence]
            for other in (*actors, *sequences):
                if other.startswith(f"{name}:") and other != former:
                    raise DeclarationError(f"{other!r} would be taken for a key of {name!r}. Choose another new name.")
        return {name: former for former, name in heirs.items()}

    def plan(self, broker: Broker) -> Plan:
        """Resolve names to actors, and refuse what can't be right."""
        chains = {name: self._with_file(declared) for name, declared in self._declared.items()}
        for name, entry in self._from_file.items():
            _check_actors(broker, entry)
            jobs_file.check_imports(entry)
            if name in chains:
                continue
            if entry.schedule is not None and entry.steps:
                chains[name] = self._with_file(entry)
            elif entry.sequence or entry.keyed or entry.arguments is not None:
                needs = "a schedule and steps" if entry.sequence else "a schedule"
                raise DeclarationError(
                    f"{entry.owner} needs {needs}: the code declares no {name!r}.{opts.suggest(name, chains)}"
                )
        for name, entry in self._from_file.items():
            keyed = (chain.steps[0] for chain in chains.values() if chain.keyed)
            if entry.options.get("enabled") is False and name not in chains and name not in keyed:
                raise DeclarationError(
                    f"{entry.owner}: enabled = false switches off a declared chain, and {name!r} has none. "
                    "Take a step out of its sequence's steps, and give run-time chains enabled=False."
                )
        scheduled = {chain.steps[0] for chain in chains.values() if not chain.sequence}
        for chain in chains.values():
            _check_actors(broker, chain)
            if chain.sequence and chain.name in broker.actors:
                raise DeclarationError(f"{chain.owner} has the name of an actor. Give the sequence another.")
            for step in chain.steps:
                if chain.sequence and step in scheduled:
                    raise DeclarationError(
                        f"{chain.owner}: the step {step!r} has a schedule of its own. Remove it, or the step."
                    )
                declarations.check_call(broker.get_actor(step), chain)
        for queue in self.queues():
            broker.declare_queue(queue)
        return Plan(broker, self.policies(broker, chains.values()), chains.values(), self.renamed_actors(broker))


class Plan:
    """What a worker runs, and how."""

    def __init__(
        self, broker: Broker, policies: Policies, chains: Iterable[Declaration], renamed_actors: dict[str, str]
    ) -> None:
        # A worker adds old names to the broker's actors, for the messages that still have them.
        self.actors = {name: actor for name, actor in broker.actors.items() if name == actor.actor_name}
        self.queues = set(broker.get_declared_queues()).difference(broker.get_declared_delay_queues())
        self.specs: dict[str, Spec] = {}
        self._policies = policies
        self._stored_policy = lru_cache(maxsize=4096)(self._build_stored_policy)
        self._steps: dict[tuple[str, str], Policy] = {}
        #: For each actor whose sent messages run as passes: how they run, and the chains whose leases they take.
        self.gated: dict[str, tuple[Policy, tuple[Need, ...]]] = {}
        #: The names that a declared chain may have had, the likeliest first.
        self.renames: dict[str, tuple[str, ...]] = {}
        self.renamed_actors = renamed_actors
        chains = list(chains)
        for chain in chains:
            steps = [policies.of_declared(step, chain) for step in chain.steps]
            self.specs[chain.name] = policies.spec(chain, steps)
            if former := chain.options.get("renamed_from") if chain.sequence else steps[0].renamed_from:
                self.renames[chain.name] = _former_names(chain, former)
            for step, policy in zip(chain.steps, steps, strict=True):
                self._steps[chain.name, step] = policy
                if not chain.keyed:
                    first, keys = self.gated.get(step, (policies.of_declared(step, chain, sent=True), ()))
                    self.gated[step] = first, tuple(sorted([*keys, Need(chain_key(chain.name), 1, "chain")]))
        for chain in chains:
            for former in self.specs.keys() & self.renames.get(chain.name, ())[:1]:
                raise DeclarationError(
                    f"{chain.owner} is renamed from {former!r}, which is still declared. Remove that."
                )
        self.fan_out_limits = {}
        for name in self.actors:
            policy = policies.of_ordinary(name)
            self.fan_out_limits[name] = policy.fan_out_limit
            asked = policies.asked_of(name)
            if not policy.limits.names and name not in self.gated:
                opts.refuse(f"Actor {name!r}", asked, ["when_busy"], "needs a lease. Add singleton or concurrency.")
            if policy.limits.names or asked.keys() & _FOR_ANY_MESSAGE:
                self.gated.setdefault(name, (policy, ()))
        for name, former in self.renamed_actors.items():
            if name in self.gated and former not in self.actors:
                self.gated[former] = self.gated[name]
        self.listings = {name: policies.listing(name) for name in self.actors}

    @cached_property
    def longest_ttls(self) -> dict[str, int]:
        """For each shared lease as declared, the longest that anything declared here holds it."""
        users: list[tuple[Policy, str | None]] = [
            (policy, self.specs[chain].schedule) for (chain, _), policy in self._steps.items()
        ]
        longest: dict[str, int] = {}
        for policy, schedule in users + [(policy, None) for policy, chains in self.gated.values() if not chains]:
            for key in policy.limits.names:
                longest[key] = max(longest.get(key, 0), leases.term(policy.lease_ttl, schedule).length)
        return longest

    @cached_property
    def sharers(self) -> dict[str, dict[str, Policy]]:
        """For each shared lease as declared, the actors whose messages may need it, whatever they call its fields."""
        by_text: dict[str, dict[str, Policy]] = {}
        sharers = {}
        for actor, (policy, _) in self.gated.items():
            for label in policy.limits.names:
                sharers[label] = by_text.setdefault(re.sub(r"\{.*?\}", "", label), {})
                sharers[label][actor] = policy
        return sharers

    def policy(self, chain: str, actor: str, stored_options: str | None) -> Policy | None:
        """None if this app can't run that pass. `stored_options` is None unless the chain was made at run time."""
        if stored_options is None:
            return self._steps.get((chain, actor))
        return self._stored_policy(actor, stored_options) if actor in self.actors else None

    def _build_stored_policy(self, actor: str, stored_options: str) -> Policy:
        options = json.loads(stored_options) if stored_options else {}
        try:
            return self._policies.of_chain(actor, self._policies.overridden(actor, options))
        except DeclarationError as error:
            # The code has changed since the chain was made. Its passes fail as they begin, which shows why.
            failing = self._policies.of_ordinary(actor)
            failing.conditions = (partial(_refuse, str(error)),)
            return failing

    def step_of(self, spec: Spec) -> Step:
        """A run-time chain's step as this code has it, or as it was if its arguments no longer fit."""
        with suppress(ValueError):
            return shown_step(self._stored_policy(spec.steps[0].actor, spec.options), spec.arguments)
        return spec.steps[0]

    def served(self, consumes: Callable[[str], bool]) -> list[str]:
        """The actors whose passes may come to a worker that consumes those queues."""
        # A queue that is no actor's own is there for chains, and a run-time chain of any actor may name it.
        homes = {(name, actor.queue_name) for name, actor in self.actors.items()}
        homes |= {(actor, policy.queue_name) for (_, actor), policy in self._steps.items()}
        if any(map(consumes, self.queues - {actor.queue_name for actor in self.actors.values()})):
            return sorted(self.actors)
        return sorted({name for name, queue in homes if consumes(queue)})

    def declared_steps(self) -> set[str]:
        return {actor for _, actor in self._steps}


def _refuse(reason: str) -> None:
    raise DeclarationError(f"The options that this chain was scheduled with no longer fit the code. {reason}")


def _former_names(chain: Declaration, former: str) -> tuple[str, ...]:
    """A keyed chain's `renamed_from` is its actor's old name or, if given to that chain alone, maybe its own."""
    if not chain.keyed:
        return (former,)
    same_key = former + chain.name.removeprefix(chain.steps[0])
    if "renamed_from" not in chain.options:
        return (same_key,)
    return (former, same_key) if ":" in former else (same_key, former)


def _add(chains: dict[str, Declaration], declaration: Declaration) -> None:
    if declaration.name in chains:
        fix = "Give each its own name" if declaration.sequence else "Give each schedule its own key"
        raise DeclarationError(f"{declaration.owner}: the chain {declaration.name!r} is declared twice. {fix}.")
    chains[declaration.name] = declaration


def _check_actors(broker: Broker, declaration: Declaration) -> None:
    for step in declaration.steps:
        if step not in broker.actors:
            hint = opts.suggest(step, broker.actors) or " Import the module that declares it."
            raise DeclarationError(f"{declaration.owner}: the broker has no actor named {step!r}.{hint}")

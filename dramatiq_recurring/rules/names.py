"""How names lead to identities.

A chain, and an actor's leases, are stored under the name that they first had, which is their identity. A rename adds
an alias to the directory and moves no record, so old and new code find the same chain in either order. Stored records
have identities in them. A process reads them in its own code's names, or else in those of the latest deploy.
"""

from collections.abc import Collection, Iterable, Mapping
from urllib.parse import unquote

from msgspec.structs import replace

from .chain_records import Attempt, Chain
from .fleet_records import Directory
from .records import chain_key, lease_key

#: The kinds of lease that are named after an actor.
ACTOR_LEASES = ("actor:", "limit:actor:")


class Names:
    """The directory as one process reads it. `actors` and `chains` are the names in its own code."""

    def __init__(self, directory: Directory, actors: Collection[str] = (), chains: Collection[str] = ()) -> None:
        self.directory = directory
        #: Whether anything has ever been renamed. If not, there is nothing to translate.
        self.renamed = bool(directory.actors or directory.chains)
        # A released name leads to a fresh identity, the name with tildes after it, which is shown without them.
        latest = {identity: name for name, identity in directory.actors.items() if identity.rstrip("~") == name}
        latest |= {identity: listing.name for identity, listing in directory.listings.items()}
        # Should the code have two names for one identity, the latest deploy's comes last and wins.
        ours = {self.identity(name): name for name in sorted(actors, key=set(latest.values()).__contains__)}
        self._spelling = {identity: name for identity, name in (latest | ours).items() if identity != name}
        #: The process's declared chains, by identity.
        self.declared = {self.of_chain(name): name for name in sorted(chains, key=self._lateness)}
        self._alone = set(map(chain_key, (*directory.chains.values(), *directory.actors.values())))
        self._leases = {
            lease_key(kind + name): lease_key(kind + identity)
            for name, identity in directory.actors.items()
            for kind in ACTOR_LEASES
        }

    def identity(self, actor: str) -> str:
        return self.directory.actors.get(actor, actor)

    def actor(self, name: str) -> str:
        """What this process calls the actor that has, or had, this name."""
        return self.spelled(self.identity(name))

    def spelled(self, identity: str) -> str:
        return self._spelling.get(identity, identity)

    def under_identity(self, chain: str) -> str:
        """A chain's name, with its actor's identity in the place of the actor."""
        return _with_actor(chain, self.directory.actors)

    def of_chain(self, name: str) -> str:
        """The identity of the chain that has, or had, this name."""
        if not self.renamed:
            return name
        name = self.under_identity(name)
        return self.directory.chains.get(name, name)

    def key(self, name: str) -> str:
        return chain_key(self.of_chain(name))

    def chain(self, name: str) -> str:
        """What this process calls the chain that has, or had, this name."""
        return self._called(self.of_chain(name)) if self.renamed else name

    def name_in(self, key: str) -> str:
        """The name of the chain under a key. Where `alone` is true of the key, only its record has the sure name."""
        return self._called(unquote(key.partition(":")[2]))

    def alone(self, key: str) -> bool:
        """Whether the chain under a key may be named apart from its actor, as a sequence under an old name is."""
        return key in self._alone

    def lease(self, key: str) -> str:
        """Where the lease that code names by this key is stored. That may be a chain's own."""
        if not self.renamed:
            return key
        return self._leases.get(key) or (self.key(unquote(key[6:])) if key.startswith("chain:") else key)

    def prefixes(self, prefix: str) -> list[str]:
        """What the identities of the chains whose names start with `prefix` may start with. None starts another."""
        found = {prefix, self.under_identity(prefix), *self.directory.chains.values()}
        found |= {identity for identity, name in self._spelling.items() if name.startswith(prefix)}
        return [each for each in sorted(found) if not any(each != other and each.startswith(other) for other in found)]

    def opened(self, chain: Chain) -> Chain:
        """A chain as stored, in this process's names."""
        given = _declared_as(chain, self._spelling)
        chain = _named(chain, self.declared.get(chain.id, given), given)
        return with_steps(chain, self._spelling)

    def stored(self, chain: Chain) -> Chain:
        """Undoes `opened`."""
        chain = _named(chain, chain.id, _declared_as(chain, self.directory.actors))
        return with_steps(chain, self.directory.actors)

    def _called(self, identity: str) -> str:
        alone = [name for name, each in self.directory.chains.items() if each == identity]
        return self.declared.get(identity) or _with_actor(alone[-1] if alone else identity, self._spelling)

    def _lateness(self, chain: str) -> tuple[bool, bool]:
        """Orders two names of one chain: an alias is later than the name that it leads to."""
        return self.under_identity(chain) in self.directory.chains, _with_actor(chain, self._spelling) == chain


def _named(chain: Chain, name: str, declared_as: str) -> Chain:
    intent = replace(chain.intent, name="" if declared_as == chain.id else declared_as)
    return replace(chain, name=name, identity="" if name == chain.id else chain.id, intent=intent)


def _declared_as(chain: Chain, actors: Mapping[str, str]) -> str:
    """The name that it was last declared under. A sequence's has no actor in it."""
    name = chain.intent.name or chain.id
    return name if chain.spec.sequence else _with_actor(name, actors)


def _with_actor(chain: str, actors: Mapping[str, str]) -> str:
    """A chain's name is its actor's, and then perhaps a colon and a key. Either may have more colons."""
    end = len(chain)
    while end > 0 and chain[:end] not in actors:
        end = chain.rfind(":", 0, end)
    return actors[chain[:end]] + chain[end:] if end > 0 else chain


def with_steps(chain: Chain, names: Mapping[str, str]) -> Chain:
    """The chain with these other names for its steps."""

    def new(steps: Iterable[str]) -> tuple[str, ...]:
        return tuple([names.get(step, step) for step in steps])

    def moved(run: Attempt) -> Attempt:
        return replace(run, step=names.get(run.step, run.step), done=new(run.done))

    spec, last, reminder = chain.spec, chain.last, chain.reminder
    if names.keys().isdisjoint([*chain.marks, *(step.actor for step in spec.steps)]):
        return chain
    spec = replace(spec, steps=tuple(replace(step, actor=names.get(step.actor, step.actor)) for step in spec.steps))
    return replace(
        chain,
        intent=replace(chain.intent, spec=spec),
        cursors=tuple(replace(c, steps=new(c.steps), attempt=c.attempt and moved(c.attempt)) for c in chain.cursors),
        reminder=reminder and replace(reminder, attempt=moved(reminder.attempt)),
        marks=dict(zip(new(chain.marks), chain.marks.values(), strict=True)),
        last=last and replace(last, step=names.get(last.step, last.step)),
    )


def joined(aliases: Mapping[str, str], name: str, other: str) -> dict[str, str]:
    """The aliases, once `name` and all that leads where it does lead to the identity of `other`."""
    left, taken = aliases.get(name, name), aliases.get(other, other)
    moved = {each: taken if identity == left else identity for each, identity in {name: left, **aliases}.items()}
    return {each: identity for each, identity in moved.items() if each != identity}


def released(aliases: Mapping[str, str], name: str) -> dict[str, str]:
    """The aliases, once `name` leads to an identity that nothing has."""
    fresh = name
    while fresh in aliases.values() or fresh in aliases:
        fresh += "~"
    return {**aliases, name: fresh}

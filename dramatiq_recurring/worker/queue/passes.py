"""A pass until it is claimed. Whoever offers it says what it is, and the run queue keeps its place."""

import itertools
from typing import Any, NamedTuple, Protocol

from dramatiq.broker import MessageProxy
from msgspec import Struct, field

from ...declaring.policies import Policy
from ...rules import claims
from ...rules.frozen import Frozen
from ...rules.leases import Need
from ...rules.waits import Waits

_numbers = itertools.count(1)


class Wakeup(Frozen, frozen=True, forbid_unknown_fields=False):
    """What a successor carries. The backend decides whether anything is due, so any copy is harmless."""

    v: int
    #: The chain's identity.
    chain: str
    due: int
    #: The stored options of a run-time chain. None for a declared one.
    options: str | None = None


class Source(Protocol):
    """The consumer that a message came from."""

    def has(self, message: MessageProxy) -> bool:
        """Whether it is still unacknowledged, and hasn't been given back."""

    def settle(self, message: MessageProxy) -> None:
        """Acknowledge or reject it, now that it has run."""

    def acknowledge(self, message: MessageProxy) -> None:
        """Acknowledge it unknown to the app's hooks, now that it waits elsewhere."""

    def skip(self, message: MessageProxy) -> None:
        """Have it end as skipped."""


class Delivery(NamedTuple):
    """A message that someone sent, which stays unacknowledged while it waits here."""

    source: Source
    message: MessageProxy


_UNSET: Any = None


class QueuedPass(Struct, kw_only=True, eq=False, gc=False):
    """A successor, a sent message or a line of them in the backend, as an entry in the run queue.

    Tens of thousands may wait, so the garbage collector is spared them. Whatever refers to one lets go when it is over.
    """

    policy: Policy
    #: The key of its chain or line, or else its name among a lease's waiters.
    name: str
    #: Its leases, but for a successor's own. A line's are known only once its first message has been read.
    needs: tuple[Need, ...]
    due: int
    wakeup: Wakeup | None = None
    #: JSON of a chain's arguments.
    arguments: str = ""
    delivery: Delivery | None = None
    #: The successor as the broker delivered it, if it did. Other middleware may have added to it.
    message: MessageProxy | None = None
    #: Which copy of the successor this is, from 1, and the options that a retry's message has.
    copy: int = 1
    retried: dict[str, Any] | None = None
    run_trace: str = ""

    # What the run queue goes by. The number breaks ties, and the identity tells two successors apart.
    number: int = field(default_factory=_numbers.__next__)
    actor: str = ""
    priority: int = 0
    identity: object = None
    # Its place there, if it has one: its timer, how many of its lines it is first in, and the one that it stands in.
    queued: bool = False
    timer: int | None = None
    fronts: int = 0
    line: str | None = None
    ready: bool = False
    ready_at: int = 0
    asking: bool = False
    has_thread: bool = False
    begun: bool = False
    #: What its latest claim came to, and when it may start if that was won.
    answer: claims.Answer = claims.UNKNOWN
    starts_at: int = 0
    waits: Waits = _UNSET

    def __post_init__(self) -> None:
        self.actor, self.priority = self.policy.actor.actor_name, self.policy.priority
        self.waits = Waits(self.due)
        if self.wakeup is not None:
            self.identity = self.name, self.due, self.actor, self.wakeup.options
        else:
            self.identity = self.number if self.delivery else self.name

    @property
    def is_line(self) -> bool:
        return self.wakeup is None and self.delivery is None

"""What a backend stores about messages that wait for a lease."""

from .frozen import Frozen

LINE_PREFIX, WAITING_PREFIX = "line:", "waiting:"


class Line(Frozen, frozen=True):
    """The messages of one actor that wait for one lease. It is deleted with the last of them."""

    #: The lease's key, and the lease as declared.
    lease: str
    label: str
    actor: str
    priority: int
    #: Its messages, with any that are running, and their bytes.
    size: int = 0
    weight: int = 0
    #: How many messages have ever joined it.
    joined: int = 0
    #: No message in it has an earlier place.
    first: int = 0
    #: Until this time `attendant` is running it or asking for its lease, and other workers leave it alone.
    attend_at: int = 0
    attendant: str = ""


class Waiting(Frozen, frozen=True):
    """One delivery of a message. Retries share a `message_id`, so it has an `id` of its own."""

    id: str
    #: The key of its line, and its place there.
    line: str
    place: int
    message_id: str
    #: When it reached a worker.
    since: int
    #: As the app's encoder wrote it.
    data: bytes
    #: How often a worker has taken it and not finished it.
    losses: int = 0

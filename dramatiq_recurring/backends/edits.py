"""Changes to records, as the store carries them out."""

from collections.abc import Callable, Sequence

from ..rules.records import Record
from .cache import Snapshot


class Edit:
    """One atomic change to one or more records."""

    #: Set by the store once the last decision has been written, needed no write, or can never be written.
    done = False
    #: Set if a record can't be read, or the backend refuses to store it: its key, and why. Nothing was written.
    unreadable: tuple[str, str] | None = None
    #: Whether to read the records first. That saves a call when another process has probably written them.
    reread = False
    #: Whether to keep copies of the records, which push out those of others.
    cache = True
    #: Once the edit is done, the records as they now are.
    seen: Sequence[Snapshot] | None = None

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        """Give the records as they should be; those given back unchanged are not written.

        The first call may be given copies that are out of date. It is then called again.
        """
        raise NotImplementedError

    def after_write(self) -> None:
        """Act on the last decision, once it is done."""


class Apply(Edit):
    """An edit of one record by a function."""

    def __init__(self, key: str, rule: Callable[[Record, int], Record], *, reread: bool = False) -> None:
        super().__init__((key,))
        self.rule, self.reread = rule, reread

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        return (self.rule(records[0], now),)

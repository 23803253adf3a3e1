"""What a pass waited for, between falling due and starting."""

from msgspec import Struct, field

#: A pass waits for one of these, or for a lease, which goes by its key. Until a worker has it, it waits for delivery.
DELIVERY, THREAD, BACKEND = "delivery", "thread", "backend"


class Waits(Struct, gc=False):
    #: When the present wait began. It starts as the due time, so that nothing earlier counts.
    since: int
    cause: str = DELIVERY
    #: The waits that are over, summed by cause.
    spent: dict[str, int] = field(default_factory=dict)

    def turn_to(self, cause: str, now: int) -> None:
        """End the present wait, and begin another."""
        if now > self.since:
            self.spent[self.cause] = self.spent.get(self.cause, 0) + now - self.since
            self.since = now
        self.cause = cause

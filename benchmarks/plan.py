"""What the command line asked of the rows."""

import sys
from dataclasses import dataclass

from benchmarks.contenders import Contender


@dataclass(frozen=True)
class Plan:
    contenders: frozenset[str]
    repeats: int
    first_guess: int | None = None  # Chains, for a capacity search.
    count: int | None = None  # Replaces the number of messages, keys or chains in the rows that take it.
    revision: str | None = None  # To compare our side with.

    def among(self, *contenders: Contender, compared: bool = True) -> list[Contender]:
        """Each of ours is followed by its twin at `revision`, unless the row needs features that it may lack."""
        chosen = []
        for contender in contenders:
            if contender.name in self.contenders:
                twins = [contender.at(self.revision)] if self.revision and compared and contender.is_ours else []
                chosen += [contender, *twins]
        return chosen


def progress(text: str) -> None:
    """Standard output is kept for the table."""
    print(text, file=sys.stderr, flush=True)

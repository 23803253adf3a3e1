"""What the command line asked of the rows."""

import sys
from dataclasses import dataclass

from benchmarks.contenders import Contender


@dataclass(frozen=True)
class Plan:
    contenders: frozenset[str]
    repeats: int
    first_guess: int | None = None  # Chains, for a capacity search.

    def among(self, *contenders: Contender) -> list[Contender]:
        return [contender for contender in contenders if contender.name in self.contenders]


def progress(text: str) -> None:
    """Standard output is kept for the table."""
    print(text, file=sys.stderr, flush=True)

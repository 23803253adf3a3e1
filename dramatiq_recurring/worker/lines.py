"""Turns in this process that need the same leases. Only the first of each line asks the backend."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice

from .turns import Turn


class Lines:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, ...], OrderedDict[object, Turn]] = {}

    def __len__(self) -> int:
        return sum(map(len, tuple(self._lines.values())))

    def join(self, turn: Turn) -> bool:
        """False if its chain is in line already. With two places, it would get two turns to every other's one."""
        return self._lines.setdefault(turn.line, OrderedDict()).setdefault(_place(turn), turn) is turn

    def first(self, line: tuple[str, ...]) -> Turn | None:
        """It stays in line until its pass has been recorded."""
        return next(iter(self._lines[line].values())) if line in self._lines else None

    def leave(self, turn: Turn) -> Turn | None:
        """If `turn` is first, remove it and give the next."""
        if self.first(turn.line) is not turn:
            return None
        line = self._lines[turn.line]
        line.popitem(last=False)
        if not line:
            del self._lines[turn.line]
        return self.first(turn.line)

    def evict(self, unwanted: Callable[[Turn], bool]) -> list[Turn]:
        """Remove and give those that are `unwanted`, other than the first of each line."""
        evicted = [turn for line in self._lines.values() for turn in islice(line.values(), 1, None) if unwanted(turn)]
        for turn in evicted:
            del self._lines[turn.line][_place(turn)]
        return evicted


def _place(turn: Turn) -> object:
    return (turn.name, turn.policy.actor.actor_name) if turn.wakeup else turn.number

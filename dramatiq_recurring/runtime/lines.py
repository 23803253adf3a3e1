"""Turns in this process that need the same leases. Only the first of each line asks the backend."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from .turns import Turn


class Lines:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, ...], deque[Turn]] = {}

    def __len__(self) -> int:
        return sum(map(len, tuple(self._lines.values())))

    def join(self, turn: Turn) -> bool:
        """Whether it is first. The first stays in line until its pass has been recorded."""
        line = self._lines.setdefault(turn.line, deque())
        if not line or line[0] is not turn:
            line.append(turn)
        return line[0] is turn

    def leave(self, turn: Turn) -> Turn | None:
        """Remove the first, and give the next."""
        line = self._lines.get(turn.line)
        if not line or line[0] is not turn:
            return None
        line.popleft()
        if line:
            return line[0]
        del self._lines[turn.line]
        return None

    def evict(self, unwanted: Callable[[Turn], bool]) -> list[Turn]:
        """Remove and give those that are `unwanted`, other than the first of each line."""
        evicted: list[Turn] = []
        for line in self._lines.values():
            first, *rest = line
            if leaving := set(filter(unwanted, rest)):
                evicted += [turn for turn in rest if turn in leaving]
                line.clear()
                line.extend([first, *(turn for turn in rest if turn not in leaving)])
        return evicted

"""What a row reports, and the file in which reports from separate runs add up."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.contenders import CONTENDERS


@dataclass(frozen=True)
class Measure:
    """`target` bounds our median, and `ratio_target` its ratio to the best peer's."""

    title: str
    unit: str
    target: float | None = None
    ratio_target: float | None = None
    more_is_better: bool = False
    never: str = "never"  # What an infinite value is shown as.


@dataclass(frozen=True)
class Figure:
    """One contender's values for a measure, one for each repeat. An infinite value is something that never happened."""

    measure: Measure
    contender: str
    values: list[float]
    note: str = ""  # For the terminal only.
    raw: list[dict] = field(default_factory=list)
    caveat: str = ""  # What the figure can't be read without, and so is in the docs too.

    @property
    def median(self) -> float:
        return statistics.median(self.values)


class Results:
    """Figures by row. A new figure replaces the saved one for the same measure and contender."""

    def __init__(self, path: Path) -> None:
        self.path = path
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.rows = {
            row: [Figure(**figure | {"measure": Measure(**figure["measure"])}) for figure in figures]
            for row, figures in saved.items()
        }

    def add(self, row: str, new: Figure) -> None:
        figures = self.rows.setdefault(row, [])
        keys = [(figure.measure.title, figure.contender) for figure in figures]
        if (key := (new.measure.title, new.contender)) in keys:
            figures[keys.index(key)] = new
        else:
            figures.append(new)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.rows, default=asdict, indent=1))

    def by_measure(self, rows: list[str]) -> list[list[Figure]]:
        groups: dict[str, list[Figure]] = {}
        for row in rows:
            for figure in self.rows.get(row, []):
                groups.setdefault(figure.measure.title, []).append(figure)
        order = list(CONTENDERS)
        return [
            sorted(group, key=lambda one: order.index(one.contender.partition("@")[0])) for group in groups.values()
        ]

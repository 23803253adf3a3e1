"""Steps and ranges in the fields of cron and calendar expressions."""

import re

from .base import ScheduleError
from .text import quote

# For each field, its largest step and what to write for a larger one.
_LIMITS = {
    "second": (60, '"every {}s"'),
    "minute": (60, '"every {}m"'),
    "hour": (24, '"every {}h"'),
    "day-of-month": (31, '"every {}d"'),
    "day-of-week": (7, '"every {}d"'),
    "month": (12, 'a list of months, or an interval in days such as "every 540d"'),
}


def unwrap(name: str, term: str, dash: str) -> str | None:
    """A range that runs past its field's end, such as hours 22 to 6, as a list. `None` for any other term."""
    ends = re.fullmatch(rf"([0-9]{{1,2}}){re.escape(dash)}([0-9]{{1,2}})(?:/([0-9]{{1,2}}))?", term)
    if ends is None:
        return None
    size, lowest = _LIMITS[name][0], int(name in ("day-of-month", "month"))
    first, last, step, highest = int(ends[1]), int(ends[2]), int(ends[3] or 1), size + lowest - 1
    if not lowest <= last < first <= highest or not 0 < step <= size:
        return None
    if step == 1:
        halves = ((lowest, last), (first, highest))
        return ",".join(str(low) if low == high else f"{low}{dash}{high}" for low, high in halves)
    if name == "day-of-month":
        return None  # Where a step lands in the next month depends on the length of this one.
    return ",".join(map(str, sorted((value - lowest) % size + lowest for value in range(first, last + size + 1, step))))


def check_steps(expression: str, name: str, field: str) -> None:
    """Refuse a step that is larger than its field. Left alone, `*/90` in the minutes would quietly mean hourly."""
    largest, instead = _LIMITS[name]
    for step in map(int, re.findall(r"/([0-9]+)", field)):
        if step > largest:
            raise ScheduleError(
                f"{quote(expression)} has a step of {quote(step)} in its {name} field, which starts over after "
                f"{largest}. Write {instead.format(step)}."
            )

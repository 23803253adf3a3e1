"""Refusing a step that is larger than its field. Left alone, `*/90` in the minutes would quietly mean hourly."""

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


def check_steps(expression: str, name: str, field: str) -> None:
    largest, instead = _LIMITS[name]
    for step in map(int, re.findall(r"/([0-9]+)", field)):
        if step > largest:
            raise ScheduleError(
                f"{quote(expression)} has a step of {quote(step)} in its {name} field, which starts over after "
                f"{largest}. Write {instead.format(step)}."
            )

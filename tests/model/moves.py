"""The moves that histories are made of, as `Stage.play` takes them. A number for a schedule is a one-off."""

from itertools import product

from .stage import Setup

#: An ordinary week, and the days before Berlin's clocks go forward and back.
STARTS = ["2027-01-04T00:00:00Z", "2027-03-26T21:00:00Z", "2027-10-29T21:00:00Z"]
SETUPS = [
    Setup(*values)
    for values in product(["declared", "run-time", "sequence"], STARTS, [2, 0], [False, True], [False, True])
]
SCHEDULES = [
    "0 2 * * *",
    "0 2,14 * * *",
    "0 2,8,20 * * *",
    "30 2,15 * * * Europe/Berlin",
    "every 12h from 2026-01-01T02:00:00Z",
    "every 10h",
    "after 11h",
    2,
    9,
    -3,
]
OPTIONS = [
    *product(["catch_up"], ["all", "skip", "once", None]),
    *product(["jitter"], ["40m", "50m", None]),
    *product(["starts_at"], [-20, 2, 14, None]),
    *product(["ends_at"], [2, 14, 26, None]),
    *product(["max_lateness"], ["1h", None]),
]
EDITS = [*product(["schedule"], [*SCHEDULES, (1,), (2,), (3,)]), *OPTIONS]
STEPS = [None, None, "a", "b"]

WAITS = [
    *product(["wait"], [None, "1m", "1h", "2h", "5h", "13h", "1d", "2d"]),
    *product(["approach"], [-20, 0, 60, 60]),
]
#: What may be done between passes, or during one.
ACTIONS = {
    "pausing": [("pause",), ("resume",), ("resume",)],
    "triggering": [*product(["trigger"], STEPS, [None, None, -1, -1, -3, 1, 2])],
    "backfilling": [*product(["backfill"], STEPS, [14, 50], [0, 12]), *[("cancel_backfill",)] * 6],
    "overriding": [*product(["reschedule"], ["0 5 * * *", "0 2,11 * * *", "every 7h", 1, 4, 30, *[None] * 5])],
    "editing": [("deploy", *edit, rolling) for edit in EDITS for rolling in (False, True)],
    "reshaping": [
        *product(["deploy"], ["name", "name", "step_name"], [None], [False, True]),
        *product(["deploy"], ["steps"], ["a", "ab", "ba", "abc"], [False, True]),
        *product(["deploy"], ["enabled"], [False, True, True], [False, True]),
        *product(["roll_back"], [1, 1, 1, 1, 1, 2, 2, 3]),
    ],
    "scheduling": [
        *(("schedule", *edit, stale) for edit in [*EDITS, ("argument", 1), ("argument", 2)] for stale in (False, True)),
        *product(["remove"], [False, True] * 3),
    ],
    "restarting": [("stop",), ("stop",), ("retire",), *[("start",)] * 5],
}
#: How a pass ends, what it gives to `next_in`, and how many passes in a row do so.
ENDINGS = [
    *product(["succeeded"], [None, None, None, "1m", "3h", "15h"], [1]),
    *product(["failed"], [None, None, "3h"], [1, 3]),
    *product(["crashed", "interrupted"], [None], [1, 5]),
    ("cancelled", None, 1),
]
#: Each group is as likely as any other.
MOVES = ACTIONS | {
    "failing": [("script", ending, next_in, (), times) for ending, next_in, times in ENDINGS if ending != "succeeded"],
    "asking_for_the_next": [("script", "succeeded", next_in, (), 2) for next_in in ("1m", "3h", "15h", "30h")],
}

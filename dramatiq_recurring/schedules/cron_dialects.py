"""Other schedulers' cron. What only one of them can mean is read, and what two read differently is refused.

Five fields are Debian's everywhere. With six, Spring and Quartz put seconds first, croniter puts them last, and AWS has
a year last. Quartz and AWS count Sunday as 1, and always have a `?`. Spring needs both day fields to match.
"""

import re

from .base import ScheduleError
from .cron_fields import as_calendar, compile_cron, is_valid, name_weekdays, normalize
from .text import quote

_AWS = re.compile(r"CRON ?\( ?(.*?) ?\)")
_YEARS = re.compile(r"(?:\*|[0-9]{4}(?:-[0-9]{4})?)(?:/[0-9]+)?(?:,[0-9]{4}(?:-[0-9]{4})?)*")
_HASH = re.compile(r"(?<![A-Z])H(?:\(([0-9]+)-([0-9]+)\))?(/[0-9]+)?(?![A-Z])")
_WEEKDAY_NUMBER = re.compile(r"(?<![#/0-9])[0-9]+|\*/")


def read(typed: str) -> tuple[list[str], str]:
    """Five or six fields in this package's dialect, and the years as a calendar expression writes them."""
    text = typed.upper()
    fields, years = text.split(), "*"
    if aws := _AWS.fullmatch(text):
        if len(fields := aws[1].split()) != 6 or not _YEARS.fullmatch(fields[-1]):
            raise ScheduleError(
                f"{quote(typed)} is not AWS cron, which has six fields and ends with a year. "
                'Write one like "cron(0 12 * * ? *)", or five bare fields: "0 12 * * *".'
            )
        if _counts_from_zero(fields[4]):
            raise ScheduleError(f"{quote(typed)} has day 0, and AWS counts from 1. Write the day's name, such as SUN.")
        fields, years = [*fields[:4], name_weekdays(fields[4], sunday=1)], fields[5]
    elif len(fields) == 7 and _YEARS.fullmatch(fields[-1]):
        years = fields.pop()
        _refuse_doubtful_seven(typed, fields, years)
    elif len(fields) not in (5, 6):
        raise ScheduleError(
            f"{quote(typed)} is not a cron expression. Write five fields (minute, hour, day of month, month, "
            'day of week), such as "0 10 * * MON-FRI", or six with seconds first.'
        )
    elif len(fields) == 6:
        _refuse_year_last(typed, fields)
        _refuse_quartz_numbers(typed, fields)
        _refuse_seconds_last(typed, fields)
        _refuse_two_day_fields(typed, fields)
    _refuse_hashes(typed, fields)
    _refuse_quartz_days(typed, fields)
    return fields, years.replace("-", "..").replace("*/", "1970/")


def may_have_seconds_last(fields: list[str]) -> bool:
    """Whether the last of six fields holds numbers, and the whole is valid with those as its seconds."""
    return len(fields) == 6 and any(char.isdigit() for char in fields[5]) and _is_valid([fields[5], *fields[:5]])


def _is_valid(fields: list[str]) -> bool:
    return is_valid(normalize(fields))


def _counts_from_zero(weekdays: str) -> bool:
    return any(not day.strip("0") for day in _WEEKDAY_NUMBER.findall(weekdays))


def _shown(*fields: str) -> str:
    return '"' + " ".join(fields).replace("?", "*") + '"'


def _refuse_doubtful_seven(typed: str, fields: list[str], years: str) -> None:
    if "?" in (fields[3], fields[5]):
        _refuse_quartz_numbers(typed, fields, years)
        return
    # Quartz would have a `?`. Without one, croniter's seconds may be the sixth field.
    quartz = [*fields[:5], "?"] if fields[5] == "*" else [*fields[:3], "?", fields[4], name_weekdays(fields[5])]
    example = " ".join([*quartz, years]) if "*" in (fields[3], fields[5]) and _is_valid(quartz) else "0 0 12 * * ? *"
    raise ScheduleError(
        f"{quote(typed)} has seven fields, which Quartz and croniter order differently. Write Quartz's form, with "
        f'seconds first, a year last, ? in one day field and weekdays by name: "{example}".'
    )


def _refuse_year_last(typed: str, fields: list[str]) -> None:
    if not _YEARS.fullmatch(fields[5]) or not _is_valid(fields[:5]):
        return
    if "?" in (fields[2], fields[4]):
        raise ScheduleError(
            f'{quote(typed)} looks like AWS cron, which ends with a year. Write "cron({" ".join(fields)})" for that. '
            "With six bare fields, seconds come first."
        )
    if fields[5][0].isdigit() and (dated := as_calendar(normalize(["0", *fields[:5]]), fields[5].replace("-", ".."))):
        raise ScheduleError(
            f'{quote(typed)} ends with a year, but with six fields, seconds come first. Write "{dated}".'
        )


def _refuse_quartz_numbers(typed: str, fields: list[str], *years: str) -> None:
    *most, weekdays = fields
    if fields[3] != "?" or not _WEEKDAY_NUMBER.search(weekdays) or _counts_from_zero(weekdays) or not _is_valid(fields):
        return
    # Spring starts a step such as `*/2` on Monday, where cron starts it on Sunday.
    as_spring = name_weekdays(weekdays.replace("*/", "1-7/"))
    quartz, spring = (" ".join([*most, days, *years]) for days in (name_weekdays(weekdays, sunday=1), as_spring))
    raise ScheduleError(
        f"{quote(typed)} has a weekday by number, and Quartz counts Sunday as 1 where Spring and cron count Monday as "
        f'1. Write the day\'s name: "{quartz}" for Quartz\'s meaning, or "{spring}" for the other.'
    )


def _refuse_seconds_last(typed: str, fields: list[str]) -> None:
    if not may_have_seconds_last(fields):
        return
    *most, last = fields
    # The weekdays are written by name, or the advice would end with a number too, and be refused in its turn.
    moved = _shown(last, *most[:4], name_weekdays(most[4]))
    by_name = f"{_shown(*most, name_weekdays(last))} for the day of the week, or " if _is_valid(fields) else ""
    raise ScheduleError(
        f"{quote(typed)} ends with {last}, which croniter reads as seconds, but here seconds come first. "
        f"Write {by_name}{moved} for seconds."
    )


def _refuse_two_day_fields(typed: str, fields: list[str]) -> None:
    if {fields[3], fields[5]} & {"*", "?"} or not _is_valid(fields):
        return
    clean = normalize(fields)
    both = as_calendar(clean)
    for_both = f'"{both}"' if both else 'a calendar expression such as "Mon *-*-1..7 09:00"'
    if fields[0].strip("0") or any(fields[day].startswith("*") for day in (3, 5)):
        by_date, by_weekday = _shown(*fields[:5], "*"), _shown(*fields[:3], "*", fields[4], name_weekdays(fields[5]))
        for_either = f"two schedules, {by_date} and {by_weekday},"
    else:
        for_either = _shown(*fields[1:])
    raise ScheduleError(
        f"{quote(typed)} has both a day of the month and a day of the week. With six fields, Spring needs both to "
        f"match, and other schedulers either. Write {for_both} for both, or {for_either} for either."
    )


def _refuse_hashes(typed: str, fields: list[str]) -> None:
    if not any(_HASH.search(field) for field in fields):
        return

    def fixed(field: str, lowest: str) -> str:
        return _HASH.sub(lambda h: f"{f'{h[1]}-{h[2]}' if h[1] else '*'}{h[3]}" if h[3] else h[1] or lowest, field)

    plain = map(fixed, fields, ["0", "0", "0", "1", "1", "SUN"][-len(fields) :])
    raise ScheduleError(
        f"{quote(typed)} has Jenkins's H, which spreads jobs out. Write {_shown(*plain)}, and spread them with the "
        "jitter option."
    )


def _refuse_quartz_days(typed: str, fields: list[str]) -> None:
    six = normalize(["0", *fields][-6:])
    last = [*six[:3], "L", *six[4:]]
    if (before := re.fullmatch("L-([0-9]|1[0-9]|2[0-7])", six[3])) and is_valid(last) and (dated := as_calendar(last)):
        dated = dated.replace("~1", f"~{int(before[1]) + 1}")
        raise ScheduleError(f'{quote(typed)} has Quartz\'s {six[3]}. Write "{dated}", where ~1 is the last day.')
    if near := re.fullmatch("([0-9]+)W", six[3]):
        instead = "a day of the month, LW for its last weekday, or MON#1 for its first Monday"
        if 1 <= (day := int(near[1])) <= 27 and six[5] == "*" and is_valid(last):
            instead = f'the rule "{nearest_weekday(day, " ".join(last))}"'
        raise ScheduleError(f"{quote(typed)} has Quartz's {six[3]}, the nearest weekday. Write {instead}.")


def nearest_weekday(day: int, expression: str) -> str:
    """The rule for Quartz's `15W`, in the months and at the times of a cron expression."""
    matches = compile_cron(expression)
    lists = {"MONTH": matches.months, "HOUR": matches.hours, "MINUTE": matches.minutes, "SECOND": matches.seconds}
    rest = "".join(
        f";BY{name}={','.join(map(str, sorted(values)))}"
        for name, values in lists.items()
        if values != (set(range(1, 13)) if name == "MONTH" else {0})
    )
    # Saturday's pass moves to Friday and Sunday's to Monday, but Quartz never leaves the month.
    moved = [f"{day - 1};BYDAY=FR", f"{day + 1};BYDAY=MO"] if day > 1 else ["2,3;BYDAY=MO"]
    return " ".join(f"RRULE:FREQ=MONTHLY;BYMONTHDAY={days}{rest}" for days in [f"{day};BYDAY=MO,TU,WE,TH,FR", *moved])

"""Schedules in plain English, such as "every Monday at 2am", as calendar expressions.

A phrase is some days and some times of day, in either order, and then perhaps a zone.
"""

import re
from collections.abc import Iterator
from itertools import product
from math import prod

from .base import ScheduleError
from .names import MONTH_NUMBERS, WEEKDAY_NUMBERS, short_name
from .text import quote


def _list_of(item: str) -> str:
    return f"{item}(?:(?:,? (?:and|&) |, ?){item})*"


_DAY, _MONTH = f"(?:{'|'.join(WEEKDAY_NUMBERS)})", f"(?:{'|'.join(MONTH_NUMBERS)})"
# "tues" is a name, and also the plural of "tue". The group is atomic, or a long list would be tried in both ways.
_DAYS = f"(?>{_DAY}s?)"
_SPAN = r"(?: (?:to|through|thru) | ?- ?|\.\.)"
_CLOCK = r"(?:noon|midday|midnight|[0-9]{1,2}(?:[:.][0-9]{2}(?::[0-9]{2})?)?(?: ?[ap]\.?m\.?)?)"
_TIMES = _list_of(_CLOCK)
_DATES = _list_of(r"[0-9]{1,2}(?:st|nd|rd|th)?")
_NTH = {"first": 1, "1st": 1, "second": 2, "2nd": 2, "third": 3, "3rd": 3, "fourth": 4, "4th": 4, "last": -1}
_WHOLE_DAYS = {
    "(?:1 )?day|daily|everyday|night|nightly": "*-*-*",
    "week ?days?": "Mon..Fri",
    "weekends?(?: days?)?": "Sat,Sun",
    "weekly": "Mon",
    "monthly": "*-*-01",
}
_NTHS = _list_of(f"(?:{'|'.join(_NTH)})")
_MONTHS = _list_of(f"(?>{_MONTH})")
_MONTHLY = (
    "(?:month(?:ly)? on (?:the )?(?P<a>{0})|(?:the )?(?P<b>{0}) of (?:(?:the |every |each )?month|(?P<months>{1})))"
)
_STEPS = f"days?|weeks?|(?:weeks? on )?{_list_of(_DAYS)}"
_HOURLY = re.compile(r"(?:hourly|(?:every|each) (?:hour|([1-9][0-9]?) ?h(?:ours?)?)) at (?::|minute )([0-5]?[0-9])")
_NO_DAYS = 'Write "daily {0}" for every day, or for one pass a date and a time: "at 2027-03-22T09:00+01:00".'


def as_calendar_text(text: str) -> str | None:
    """The calendar expression for a phrase, with its zone if it names one. `None` if it is not such a phrase."""
    phrase = text.lower().removesuffix(".")
    readings = [(phrase, "")]
    if zoned := re.fullmatch(r"(.+?),?(?: in)? \(?([a-z][^ ()]*)\)?", phrase):
        readings.append((zoned[1], " " + text.removesuffix(".").split()[-1].strip("()")))
    for words, zone in readings:
        if (expression := _read(text, words)) is not None:
            return expression + zone
    for words, zone in readings:
        _refuse_with_a_rule(text, words, zone)
    if re.match(r"every [0-9]* ?[a-z]+ (?:between |during |on |from [0-9:apm ]+ (?:to|until) )", phrase):
        raise ScheduleError(
            f"{quote(text)} limits an interval to some hours or days. Write a calendar expression, such as "
            '"Mon..Fri 9..16:0/15" for every 15 minutes from 09:00 to 16:45 on weekdays.'
        )
    return None


def _read(text: str, phrase: str) -> str | None:
    if (hourly := _HOURLY.fullmatch(phrase)) and 24 % int(hourly[1] or 1) == 0:
        return f"*{f'/{hourly[1]}' if hourly[1] else ''}:{hourly[2].zfill(2)}"
    if alone := re.fullmatch(f"(at )?({_TIMES})", phrase):
        if not re.search("[a-z]", phrase):
            return None
        time = _times(text, alone[2])
        if alone[1]:
            raise ScheduleError(f"{quote(text)} doesn't say on which days. {_NO_DAYS.format(time)}")
        return f"*-*-* {time}"
    for words, times in _days_and_times(phrase):
        # "Every day" with no time is not read as midnight, since it is an interval of 24 hours.
        if (days := _days(words)) and (times or days != "*-*-*"):
            if "night" in words:
                _refuse_morning_times(text, times)
            return f"{days} {_times(text, times or 'midnight')}"
    return None


def _days_and_times(phrase: str) -> Iterator[tuple[str, str]]:
    """Each way to take the phrase apart: with the times last, first, in the middle, or left out."""
    for pattern in (
        f"(.+?),? (?:at |@ ?)?({_TIMES})()",
        f"()(?:at )?({_TIMES}),? (.+)",
        f"(.+?) at ({_TIMES})( on .+)",
    ):
        if parts := re.fullmatch(pattern, phrase):
            yield parts[1] + parts[3], parts[2]
    yield phrase, ""


def _days(phrase: str) -> str | None:
    phrase = re.sub("^(?:on )?(?:every |each )?", "", phrase)
    for pattern, days in _WHOLE_DAYS.items():
        if re.fullmatch(pattern, phrase):
            return days
    if listed := re.fullmatch(f"(?:week(?:ly)? on |from )?({_list_of(f'{_DAYS}(?:{_SPAN}{_DAYS})?')})", phrase):
        spans = re.findall(f"({_DAY})s?(?:{_SPAN}({_DAY})s?)?", listed[1])
        return ",".join("..".join(short_name(end) for end in span if end) for span in spans)
    if monthly := re.fullmatch(_MONTHLY.format(f"{_NTHS} (?:day|{_DAY})|first", _MONTHS), phrase):
        *_, day = (words := re.findall("[a-z0-9]+", monthly["a"] or monthly["b"]))
        nths, week = sorted({_NTH[word] for word in words if word in _NTH}), day not in ("first", "day")
        lead = f"{short_name(day)} *-{_months(monthly)}" if week else f"*-{_months(monthly)}"
        if nths[0] < 0:
            # One expression can't count days from both ends of the month.
            return None if nths[1:] else f"{lead}~1{'..7' if week else ''}"
        return f"{lead}-" + ",".join(f"{nth * 7 - 6}..{nth * 7}" if week else f"{nth:02}" for nth in nths)
    if monthly := re.fullmatch(_MONTHLY.format(f"(?:days? )?{_DATES}(?: days?)?", _MONTHS), phrase):
        return f"*-{_months(monthly)}-" + ",".join(day.zfill(2) for day in re.findall("[0-9]+", phrase))
    date = "([0-9]{1,2})(?:st|nd|rd|th)?"
    if yearly := re.fullmatch(f"year(?:ly)? on (?:the )?(?:({_MONTH}) {date}|{date}(?: of)? ({_MONTH}))", phrase):
        return f"*-{MONTH_NUMBERS[yearly[1] or yearly[4]]:02}-{(yearly[2] or yearly[3]).zfill(2)}"
    return None


def _months(monthly: re.Match[str]) -> str:
    return ",".join(f"{MONTH_NUMBERS[month]:02}" for month in re.findall(_MONTH, monthly["months"] or "")) or "*"


def _times(text: str, phrase: str) -> str:
    clocks = re.findall(_CLOCK, phrase)
    times = {_time(text, clock) for clock in clocks}
    fields = [sorted(set(values)) for values in zip(*times, strict=True)]
    # "9:30 and 11:30pm" may or may not share the "pm".
    if any("m" in clock and clock[0].isdigit() for clock in clocks) and any(clock[-1].isdigit() for clock in clocks):
        raise ScheduleError(f"{quote(text)} has am or pm on only some of its times. Write it on each.")
    if set(product(*fields)) != times:
        raise ScheduleError(
            f"{quote(text)} has times with different minutes, which one schedule can't hold. Write a schedule for "
            "each, or times with the same minutes."
        )
    hours, minutes, seconds = (",".join(f"{value:02}" for value in values) for values in fields)
    return f"{hours}:{minutes}" + ("" if seconds == "00" else f":{seconds}")


def _time(text: str, clock: str) -> tuple[int, int, int]:
    if not clock[0].isdigit():
        return 0 if clock == "midnight" else 12, 0, 0
    numbers = re.findall("[0-9]+", clock)
    hour, minute, second = (int(number) for number in [*numbers, 0, 0][:3])
    if half := re.search("[ap]", clock):
        if not 1 <= hour <= 12:
            raise ScheduleError(
                f"{quote(text)} has {quote(clock)}. Write an hour from 1 to 12, or leave out am and pm."
            )
        hour = hour % 12 + (12 if half[0] == "p" else 0)
    elif len(numbers) == 1 and 1 <= hour <= 12 and not clock.startswith("0"):
        raise ScheduleError(f'{quote(text)} has {hour} as a time. Write "{hour}am" or "{hour}pm".')
    return hour, minute, second


def _refuse_morning_times(text: str, phrase: str) -> None:
    for clock in re.findall(_CLOCK, phrase):
        if re.fullmatch("(?:[6-9]|1[0-2])[:.][0-9:]+", clock):
            raise ScheduleError(f'{quote(text)} has {clock} as a time of night. Write "{clock}am" or "{clock}pm".')


def _refuse_with_a_rule(text: str, phrase: str, zone: str) -> None:
    """Refuse a phrase that leaves something open, with a rule that settles it."""
    no_start = "doesn't say which days to count from. Write this rule, with the date of its first pass"
    if hourly := _HOURLY.fullmatch(phrase):
        rule = f"DTSTART:20270104T00{hourly[2]:0>2}00 RRULE:FREQ=HOURLY;INTERVAL={hourly[1]}"
        raise ScheduleError(f'{quote(text)} {no_start}: "{rule}{zone}".')
    for words, times in _days_and_times(phrase):
        stepped = re.fullmatch(f"every (other|2nd|second|[1-9][0-9]*) ({_STEPS})", words)
        working = re.fullmatch(
            "(?:on |every )?(?:the )?(first|last) (?:business |working |week ?)day(?: of (?:the |every |each )?month)?",
            words,
        )
        if stepped:
            days = ",".join(day[:2].upper() for day in re.findall(_DAY, stepped[2]))
            frequency = "DAILY" if stepped[2].startswith("day") else f"WEEKLY;BYDAY={days}".removesuffix(";BYDAY=")
            interval = stepped[1] if stepped[1].isdigit() else 2
            problem, rule = no_start, f"DTSTART:20270104T000000 RRULE:FREQ={frequency};INTERVAL={interval}"
        elif working:
            problem = "depends on holidays, which aren't known here. Write this rule for each month's Monday to Friday"
            rule = "RRULE:FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS="
        else:
            continue
        fields = _times(text, times or "midnight").split(":")
        if working:
            # BYSETPOS counts occurrences and not days, so each time of day needs a position of its own.
            places = range(1, prod(field.count(",") + 1 for field in fields) + 1)
            rule += ",".join(str(place if working[1] == "first" else -place) for place in places)
        rule += "".join(f";BY{name}={field}" for name, field in zip(("HOUR", "MINUTE", "SECOND"), fields, strict=False))
        monthly = ' For one weekday a month, write "second Monday of the month at 9am".' * (
            "second" in words or "2nd" in words
        )
        raise ScheduleError(f'{quote(text)} {problem}: "{rule}{zone}".{monthly}')

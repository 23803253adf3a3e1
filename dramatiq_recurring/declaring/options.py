"""Checks options as users write them, and gives them in the form used inside: durations in microseconds."""

import inspect
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from difflib import get_close_matches
from functools import partial
from string import Formatter
from typing import Annotated, Any, Literal, Required, TypedDict, get_args, get_type_hints
from uuid import UUID
from zoneinfo import ZoneInfo

from dramatiq import Actor, Broker

from ..errors import DeclarationError
from ..rules.terms import CatchUp
from ..rules.units import MILLISECOND, MINUTE, SECOND, from_datetime, from_timedelta, to_datetime, to_timedelta
from ..schedules import Schedule, ScheduleError, as_schedule, format_duration, parse_duration, parse_zone
from ..schedules.text import join, quote, read_instant
from . import payloads

#: Ten years. Dramatiq's own "no limit" is infinity, which a message can't carry as JSON.
NO_TIME_LIMIT = 10 * 365 * 24 * 60 * MINUTE
#: Characters in a key or a lease's name.
NAME_LIMIT = 200
HISTORY_LIMIT = 1000

Duration = str | timedelta
ScheduleLike = str | timedelta | datetime | Schedule
Key = str | int | UUID
WhenBusy = Literal["wait", "skip", "coalesce"]
Parsed = dict[str, Any]


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, with a space before it, or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1, cutoff=0.7)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def check_name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{value!r} is not a name. Write some text.")
    if len(value) > NAME_LIMIT:
        raise ValueError(f"{value[:20]!r}... is over the limit of {NAME_LIMIT} characters.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{value!r} has half of a surrogate pair, so it is not text.") from None
    return value


def _duration(value: object) -> int:
    return from_timedelta(parse_duration(value))


def _milliseconds(value: object) -> int:
    """Dramatiq's own options keep their meaning, so here a bare number is milliseconds."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return NO_TIME_LIMIT if value == math.inf else int(value * MILLISECOND)
    return _duration(value)


def _second_or_more(problem: str, value: object) -> int:
    if (duration := _duration(value)) < SECOND:
        raise ValueError(f'{value!r} {problem}. Write "1s" or more.')
    return duration


def _singleton(value: object) -> bool | str:
    if not isinstance(value, bool | str):
        raise ValueError(f"{value!r} is neither True nor the name of a lease.")
    return value if isinstance(value, bool) else _template(value)


def _template(value: object) -> str:
    """The name of a lease, in which `{parameter}` stands for that argument."""
    name = check_name(value)
    try:
        plain = all(not spec and not conversion for _, _, spec, conversion in Formatter().parse(name))
    except ValueError:
        plain = False
    if not plain:
        raise ValueError(f"{name!r} has braces round something other than a parameter. Write a lone brace twice.")
    return name


def _whole_number(value: object, least: float = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        advice = f" Write one that is {least} or more." if least >= 0 else ""
        raise ValueError(f"{value!r} is not a whole number.{advice}")
    if value > most:
        raise ValueError(f"{value:,} is over the limit of {most:,}.")
    return value


def _one_of(choices: object, value: object) -> str:
    if not isinstance(value, str) or (choice := value.strip().lower()) not in get_args(choices):
        raise ValueError(f"{value!r} is not a choice. Write {join(map(quote, get_args(choices)), 'or')}.")
    return choice


def _only_if(value: object) -> object:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise ValueError(f"{value!r} is not a plain function. Pass one that takes no arguments and is not async.")
    return value


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is neither true nor false.")
    return value


def _zone(value: object) -> str:
    return parse_zone(value).key


def _queue_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch("[a-zA-Z_][a-zA-Z0-9._-]*", value):
        raise ValueError(f"{value!r} is not a queue's name. Write a letter, then letters, digits, dots or dashes.")
    return value


def _moment(value: object) -> int:
    moment = read_instant(value)
    if (instant := from_datetime(moment)) <= 0:
        raise ValueError(f"{moment.isoformat()} is too early. Write a time after 1970, or leave the option out.")
    return instant


def _message_options(value: object) -> str:
    """The options as JSON text, which can be stored and hashed."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{value!r} is not a mapping of names to values.")
    for name in value.keys() & {"delay", "eta", "retries", "args", "kwargs", "dramatiq_recurring"}:
        raise ValueError(f"the chain sets {name!r} on its messages itself. Leave it out.")
    for name in value.keys() & {"queue_name", "priority"}:
        raise ValueError(f"Dramatiq would ignore {name!r} there. Give {name}= as an option of its own.")
    # A callback may be an actor, which `send_with_options` also replaces with its name.
    given = {name: each.actor_name if isinstance(each, Actor) else each for name, each in value.items()}
    try:
        return payloads.dump(given, payloads.ARGUMENTS_LIMIT)
    except ValueError as error:
        raise ValueError(f"it {error}.") from None


class Options(TypedDict, total=False):
    """The options of a chain, each with the function that reads it. docs/options.md has their meanings."""

    warn_after: Annotated[Duration, _duration]
    singleton: Annotated[bool | str, _singleton]
    concurrency: Annotated[int, _whole_number]
    concurrency_key: Annotated[str, _template]
    when_busy: Annotated[WhenBusy, partial(_one_of, WhenBusy)]
    lease_ttl: Annotated[Duration, partial(_second_or_more, "leaves no time to renew the lease")]
    fan_out_limit: Annotated[int, _whole_number]
    catch_up: Annotated[CatchUp, partial(_one_of, CatchUp)]
    jitter: Annotated[Duration, _duration]
    only_if: Annotated[Callable[[], object], _only_if]
    stale_after: Annotated[Duration, _duration]
    starts_at: Annotated[datetime | str, _moment]
    ends_at: Annotated[datetime | str, _moment]
    max_lateness: Annotated[Duration, partial(_second_or_more, "would miss passes that are on time")]
    history_limit: Annotated[int, partial(_whole_number, most=HISTORY_LIMIT)]
    paused: Annotated[bool, _flag]
    renamed_from: Annotated[str, check_name]
    message_options: Annotated[Mapping[str, Any], _message_options]
    time_limit: Annotated[Duration | float, _milliseconds]
    max_retries: Annotated[int | None, partial(_whole_number, least=0)]
    min_backoff: Annotated[Duration | float, _milliseconds]
    max_backoff: Annotated[Duration | float, _milliseconds]


class ChainOptions(Options, total=False):
    """Adds the options that the middleware doesn't take as a default for every chain."""

    enabled: Annotated[bool, _flag]
    timezone: Annotated[str | ZoneInfo, _zone]
    queue_name: Annotated[str, _queue_name]
    priority: Annotated[int, partial(_whole_number, least=-math.inf)]


class ScheduleEntry(ChainOptions, total=False):
    """One chain in `schedule_many`: the arguments of `schedule`."""

    schedule: Required[ScheduleLike]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class ActorOptions(ChainOptions, total=False):
    """Adds the options of `dramatiq.actor` and of Dramatiq's own middleware."""

    actor_name: str
    actor_class: Callable[..., Actor[Any, Any]]
    broker: Broker
    throws: type[BaseException] | tuple[type[BaseException], ...]
    retry_when: Callable[[int, Any], bool]
    on_retry_exhausted: str
    max_age: int
    notify_shutdown: bool
    store_results: bool
    result_ttl: int


_HINTS = get_type_hints(ChainOptions, include_extras=True)
_PARSERS = {name: get_args(hint)[1] for name, hint in _HINTS.items()} | {"stop_on_failure": _flag}
CHAIN_OPTIONS = frozenset(_HINTS)
SEQUENCE_OPTIONS = frozenset(_PARSERS)
DRAMATIQ_DURATIONS = frozenset({"time_limit", "min_backoff", "max_backoff"})
#: These place a chain's own messages. One that is sent to the actor goes where the actor's decorator says.
PLACEMENT = frozenset({"queue_name", "priority"})
OWN_OPTIONS = CHAIN_OPTIONS - DRAMATIQ_DURATIONS - PLACEMENT - {"max_retries"}


def refuse(owner: str, options: Mapping[str, object], names: Collection[str], reason: str) -> None:
    """Refuse any of these options, which would have no effect here."""
    for name, value in options.items():
        if name in names and value is not None:
            raise DeclarationError(f"{owner}: {name} {reason}")


def parse_options(owner: str, given: Mapping[str, object], allowed: Collection[str] = CHAIN_OPTIONS) -> Parsed:
    """`owner` starts any error, as in "Actor 'digest'". None means unset, but for `max_retries` it means no limit."""
    parsed: Parsed = {}
    for name, value in given.items():
        if name not in allowed:
            raise DeclarationError(f"{owner}: there is no option {name!r}.{suggest(name, allowed)}")
        try:
            if value is not None:
                parsed[name] = _PARSERS[name](value)
            elif name == "max_retries":
                parsed[name] = None
        except ValueError as error:
            raise DeclarationError(f"{owner}, option {name}: {error}") from None
    return parsed


def written(name: str, value: object) -> str:
    """A parsed option as one would write it."""
    if isinstance(value, int) and _PARSERS.get(name) is _moment:
        return to_datetime(value).isoformat()
    if isinstance(value, int) and name in _HINTS and timedelta in get_args(get_args(_HINTS[name])[0]):
        return "none" if value == NO_TIME_LIMIT else format_duration(to_timedelta(value)) if value else "0s"
    return value if isinstance(value, str) else json.dumps(value)


def parse_schedule_option(owner: str, option: str, value: object, timezone: str) -> str:
    """The schedule as text that names its zone, which is `timezone` unless it has its own."""
    try:
        return str(as_schedule(value, timezone))
    except ScheduleError as error:
        raise DeclarationError(f"{owner}, option {option}: {error}") from None

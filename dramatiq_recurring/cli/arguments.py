"""The command line's grammar. Each command declares its own part, with `command` and `Option`."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..operations.selection import ROW_LIMIT
from ..schedules import ScheduleError, parse_duration, parse_zone
from .output import Output
from .target import Target

#: It gives the exit status, or None for 0.
Function = Callable[[Namespace, Target, Output], int | None]

_commands: dict[str, tuple[Function, str]] = {}
_options: defaultdict[Function, list[Option]] = defaultdict(list)


class Option:
    """Takes the arguments of `add_argument`. As a decorator, it adds that argument to a command."""

    def __init__(self, name: str, **settings: Any) -> None:
        self.name, self.settings = name, settings

    def __call__(self, function: Function) -> Function:
        # Decorators are applied from the last to the first.
        _options[function].insert(0, self)
        return function


def command(summary: str, *shared: Option) -> Callable[[Function], Function]:
    """Make a function the command of its name, less any underscore, with options that other commands have too."""

    def register(function: Function) -> Function:
        _commands[function.__name__.strip("_")] = function, summary
        _options[function][:0] = shared
        return function

    return register


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str] | None) -> Namespace:
    parser = _Parser(prog="dramatiq-recurring", description="See and control recurring Dramatiq actors.")
    _add_target(parser)
    add_commands(parser, _add_target)
    return parser.parse_args(argv, Namespace(app=None, modules=(), backend=None, namespace=None))


def add_commands(parser: ArgumentParser, add_options: Callable[[ArgumentParser], None]) -> None:
    """`add_options` repeats the parser's own options on each command, so that they work on either side of it.

    Their default must be `SUPPRESS`, or a command's default would replace a value given before it.
    """
    parser.add_argument("--json", action="store_true", help="print JSON")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (function, summary) in sorted(_commands.items()):
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(function=function)
        add_options(subparser)
        subparser.add_argument("--json", action="store_true", default=SUPPRESS, help="print JSON")
        for option in _options[function]:
            subparser.add_argument(option.name, **option.settings)


def _add_target(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("where the chains are", argument_default=SUPPRESS)
    group.add_argument("--app", metavar="MODULE[:BROKER]", help="the app, as the dramatiq command takes it")
    group.add_argument(
        "--import", action="append", dest="modules", metavar="MODULE", help="repeatable: a further module of the app"
    )
    group.add_argument("--backend", metavar="URL", help="Redis or Postgres (default: $DRAMATIQ_RECURRING_BACKEND)")
    group.add_argument("--namespace", metavar="NS", help="(default: $DRAMATIQ_RECURRING_NAMESPACE, or dramatiq)")


def number(least: int, most: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        if text.isdecimal() and int(text) >= least and (most is None or int(text) <= most):
            return int(text)
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} {f'to {most}' if most else 'up'}")

    return read


def _checked(parse: Callable[[str], object]) -> Callable[[str], object]:
    """A type for argparse, which then refuses a wrong value with its reason, before anything is done."""

    def read(text: str) -> object:
        try:
            return parse(text)
        except ScheduleError as error:
            raise ArgumentTypeError(str(error).removesuffix(".")) from None

    return read


duration, zone_name = _checked(parse_duration), _checked(lambda text: parse_zone(text).key)

NAME, LEASE = Option("name", metavar="NAME"), Option("name", metavar="LEASE", help="as `status --leases` shows it")
ZONE = Option("--timezone", type=zone_name, metavar="ZONE", help="for times (default: the chain's own)")
LIMIT = Option("--limit", type=number(0), metavar="N", help=f"rows, or 0 for all (default: {ROW_LIMIT}; all as JSON)")

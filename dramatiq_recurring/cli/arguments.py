"""The command line's grammar."""

from __future__ import annotations

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import NoReturn

from ..operations.selection import ROW_LIMIT, STATES
from .failures import Failure

_ACTIONS = {
    "history": "list the latest passes of a chain or a step",
    "pause": "start no more passes until resumed; a running pass finishes",
    "resume": "undo a pause",
    "trigger": "run a chain, a sequence or a step now, leaving its schedule alone",
    "cancel": "interrupt the running pass",
    "remove": "delete a chain that no worker declares, with its state and history",
}
_MOST_OCCURRENCES = 10_000


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Failure(f"{message}. See `{self.prog} --help`.")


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
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(name: str, summary: str) -> ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        add_options(command)
        command.add_argument("--json", action="store_true", default=SUPPRESS, help="print JSON")
        return command

    status = add("status", "show what runs next, what is late and why")
    status.add_argument("name", nargs="?", default="", metavar="NAME", help="the start of a name; * matches any text")
    status.add_argument(
        "--state", action="append", choices=STATES, metavar="STATE", help=f"repeatable: {', '.join(STATES)}"
    )
    status.add_argument("--problems", action="store_true", help="only the chains that `check` would name")
    status.add_argument(
        "--limit", type=_number(0), metavar="N", help=f"rows to show, or 0 for all (default: {ROW_LIMIT}; all as JSON)"
    )

    add("check", "exit with 0 if all is well, 1 naming each problem, or 2 if it can't tell")

    for name, summary in _ACTIONS.items():
        action = add(name, summary)
        action.add_argument("name", metavar="NAME")
        if name == "pause":
            action.add_argument("--reason", default="", metavar="TEXT", help="shown by `status`")

    preview = add("next", "explain a schedule and list its next occurrences")
    preview.add_argument("expression", metavar="EXPR")
    preview.add_argument("--timezone", metavar="ZONE", help="for a schedule with none (default: the app's, or UTC)")
    preview.add_argument("--after", metavar="ISO", help="a date and time (default: now)")
    preview.add_argument("--count", type=_number(1, _MOST_OCCURRENCES), default=5, metavar="N", help="(default: 5)")

    add("schema", "print the SQL that creates the Postgres backend's tables")


def _add_target(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("where the chains are", argument_default=SUPPRESS)
    group.add_argument("--app", metavar="MODULE[:BROKER]", help="the app, as the dramatiq command takes it")
    group.add_argument(
        "--import", action="append", dest="modules", metavar="MODULE", help="repeatable: a further module of the app"
    )
    group.add_argument("--backend", metavar="URL", help="Redis or Postgres (default: $DRAMATIQ_RECURRING_BACKEND)")
    group.add_argument("--namespace", metavar="NS", help="(default: $DRAMATIQ_RECURRING_NAMESPACE, or dramatiq)")


def _number(least: int, most: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        if text.isdecimal() and int(text) >= least and (most is None or int(text) <= most):
            return int(text)
        raise ArgumentTypeError(f"{text!r} is not a whole number from {least} {f'to {most}' if most else 'up'}")

    return read

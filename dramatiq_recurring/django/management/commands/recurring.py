"""`manage.py recurring`: the `dramatiq-recurring` command, with the project as its app."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from ....cli import arguments, commands
from ....cli.output import CANNOT_TELL, Output, inert, one_line
from ....cli.target import Target
from ... import load_project


class Command(BaseCommand):  # type: ignore[misc]
    help = "See and control recurring Dramatiq actors."
    # Django's checks are left out. One that failed would exit with 1, which from our `check` means an unhealthy chain.
    requires_system_checks = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_commands(parser, _repeat_django_options)

    def handle(self, **options: Any) -> None:
        output = Output(self.stdout, colour=not options["no_color"])
        try:
            status = commands.run(Namespace(**options), Target(load_project), output)
        except Exception as error:
            raise CommandError(inert(one_line(error)), returncode=CANNOT_TELL) from error
        if status:
            why = "The pass didn't succeed." if options["command"] == "trigger" else "Something needs a person."
            raise CommandError(why, returncode=status)


def _repeat_django_options(parser: ArgumentParser) -> None:
    for option in ("--settings", "--pythonpath"):
        parser.add_argument(option, default=SUPPRESS, help=SUPPRESS)
    for option in ("--no-color", "--traceback"):
        parser.add_argument(option, action="store_true", default=SUPPRESS, help=SUPPRESS)

"""The `dramatiq-recurring` command: a thin layer over `Control`."""

import gc
import sys
from collections.abc import Sequence
from contextlib import closing

from . import actions, arguments, commands, target  # noqa: F401 (importing `actions` declares its commands)
from .output import CANNOT_TELL, Output, one_line

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    collecting = gc.isenabled()
    # The process is brief, and garbage collection would take a good share of its time.
    gc.disable()
    try:
        options = arguments.parse(argv)
        with closing(target.from_options(options)) as chosen:
            return commands.run(options, chosen, Output(sys.stdout))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        Output(sys.stderr).lines([f"dramatiq-recurring: {one_line(error)}"])
        return CANNOT_TELL
    finally:
        if collecting:
            gc.enable()

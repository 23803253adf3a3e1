"""Run dramatiq-recurring and its peers on the same work, and print a Markdown table of all the results saved so far."""

import argparse
import signal
import sys
import time
from pathlib import Path

from benchmarks import chart, table
from benchmarks.contenders import CONTENDERS, HERE, LIMITER, OURS, PEERS, PLAIN, TUNED_LIMITER, named
from benchmarks.figures import Figure, Results
from benchmarks.fleet import FleetError
from benchmarks.plan import Plan, progress
from benchmarks.revisions import RELEASED, export
from benchmarks.rows import COMPARED, ROWS, SECTIONS

CHOICES = {name: [contender] for name, contender in CONTENDERS.items()}
CHOICES |= {"ours": OURS, "peers": (*PEERS, PLAIN, LIMITER, TUNED_LIMITER)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="ROW[,ROW]", type=names_from(ROWS), help=", ".join(ROWS))
    add("--contender", metavar="NAME[,NAME]", type=names_from(CHOICES), help=", ".join(CHOICES))
    add("--repeats", metavar="N", type=positive, help="default: 3, or 1 with --compare")
    add(
        "--compare",
        nargs="?",
        const=RELEASED,
        type=revision,
        metavar="REVISION",
        help=f"run our side at this git revision too (default: {RELEASED}), and by default the main rows and no peer",
    )
    add("--count", metavar="N", type=positive, help="the number of chains, messages or keys, in a row that has one")
    add("--first-guess", metavar="CHAINS", type=positive, help="where a capacity search starts")
    add("--results", metavar="FOLDER", type=Path, default=HERE / "results", help="for tables.md, chart.svg and JSON")
    add("--report", action="store_true", help="run nothing, and report what is saved")
    arguments = parser.parse_args()
    arguments.only = arguments.only or list(COMPARED if arguments.compare else ROWS)
    arguments.contender = arguments.contender or (["ours", "plain"] if arguments.compare else list(CHOICES))
    arguments.repeats = arguments.repeats or (1 if arguments.compare else 3)
    return arguments


def revision(text: str) -> str:
    try:
        export(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def names_from(known):
    def parse(text: str) -> list[str]:
        names = text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{number} is less than 1")
    return number


def available(choices: list[str]) -> frozenset[str]:
    names = set()
    for contender in dict.fromkeys(contender for choice in choices for contender in CHOICES[choice]):
        if reason := contender.why_unavailable():
            progress(f"Skipping {contender.label}: {reason}")
        else:
            names.add(contender.name)
    return frozenset(names)


def run_row(row: str, plan: Plan, results: Results) -> bool:
    progress(f"{row}:")
    began = time.monotonic()
    try:
        for figure in ROWS[row](plan):
            results.add(row, figure)
            progress(f"  {figure.measure.title} | {named(figure.contender).label} | {table.shown(figure)}")
    except FleetError as error:
        progress(f"  {error}")
        return False
    progress(f"  took {time.monotonic() - began:.0f} s")
    return True


def current(groups: list[list[Figure]]) -> list[list[Figure]]:
    """Without the figures of other revisions."""
    return [now for group in groups if (now := [one for one in group if not named(one.contender).revision])]


def main() -> int:
    arguments = parse_arguments()
    # Unwinding is what stops the servers and workers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results(arguments.results / "results.json")
    failed = []
    if not arguments.report:
        contenders = available(arguments.contender)
        plan = Plan(contenders, arguments.repeats, arguments.first_guess, arguments.count, arguments.compare)
        failed = [row for row in arguments.only if not run_row(row, plan, results)]
    sections = {heading: current(results.by_measure(list(rows))) for heading, rows in SECTIONS.items()}
    if groups := [group for section in sections.values() for group in section]:
        print(table.verdicts(groups), table.compare(results.by_measure(list(ROWS))), sep="\n\n")
        (arguments.results / "tables.md").write_text(table.for_docs(sections))
        (arguments.results / "chart.svg").write_text(chart.render(groups))
        progress(f"The docs' tables, the chart and the raw results are in {arguments.results}")
    if failed:
        progress(f"These rows failed, so what the table shows for them may be from an earlier run: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

"""Run chains and sent messages on real workers under random faults, and judge what the actors noted."""

import argparse
import math
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.revisions import RELEASED, export
from tests import servers

from . import report
from .checker import PassChecker
from .excuses import Excuses, ReleasedExcuses
from .faults import Faults
from .injector import Injector
from .messages import MessageChecker, unfinished
from .outages import Outages
from .rig import Rig, StockRedis
from .stalls import DEAD_AFTER, StallChecker, idle_steps
from .verdict import Verdict
from .watcher import HoldWatcher, Watcher
from .workload import CHAINS, LONGEST_LEASE, SENT, SENT_WHEN_RELEASED

#: Seconds without faults at the start, in which the workers boot.
WARM_UP = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--backend", choices=["redis", "postgres"], required=True)
    add("--minutes", type=float, default=20, help="how long to inject faults (default: 20)")
    add("--seed", type=int, default=random.randrange(10**6), help="picks the faults, not their timing")
    add(
        "--upgrade-from",
        nargs="?",
        const=RELEASED,
        metavar="REVISION",
        help=f"start on this git revision (default: {RELEASED}), upgrade one worker at a time, and judge by the "
        "first release's promises",
    )
    add("--sent", nargs="*", choices=list(SENT), help="the actors that are sent messages (default: all that can be)")
    add("--keep", action="store_true", help="keep the logs and notes of a clean run too")
    args = parser.parse_args()
    if args.sent is None:
        args.sent = SENT_WHEN_RELEASED if args.upgrade_from else SENT
    if args.upgrade_from:
        try:
            export(args.upgrade_from)
        except ValueError as error:
            parser.error(str(error))
    return args


def make_rig(args: argparse.Namespace, folder: Path) -> Rig:
    if args.backend == "postgres":
        backend = servers.Postgres(fsync=True)
    elif args.upgrade_from:  # The first release promised nothing of a Redis that goes back in time.
        backend = servers.Redis("--appendfsync", "always", persist=True)
    else:
        backend = StockRedis()
    options = {"sent": args.sent, "messages_take": (0.01, 0.15), "chains": True, "revision": args.upgrade_from}
    return Rig(folder, servers.Redis(persist=True), backend, **options)


def main() -> int:
    args = parse_arguments()
    # Or the workers and servers would outlive us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    folder = Path(tempfile.mkdtemp(prefix="recurring-chaos-"))
    print(f"Seed {args.seed}. Logs and notes are in {folder}.", file=sys.stderr)
    with make_rig(args, folder) as rig:
        rig.start_servers()
        rig.start_workers()
        client = rig.start_client()
        began, watcher, hold_watcher, faults = time.time(), Watcher(rig), HoldWatcher(rig), Faults(rig)
        watcher.start()
        hold_watcher.start()
        time.sleep(WARM_UP)
        Injector(rig, faults, watcher, args.seed).run(args.minutes * 60)
        calm_from = time.time()
        (folder / "calm").touch()  # The client stops sending.
        settled = _settle(rig, calm_from)
        watcher.finish()
        holds = hold_watcher.finish()
        (folder / "holds.txt").write_text("".join(f"{hold}\n" for hold in holds))
        notes = rig.final_notes()
        if client.poll() is not None:
            faults.mishaps.append(f"The client exited by itself, with status {client.returncode}")

    verdict, outages = Verdict(), Outages(faults.done)
    excuses = ReleasedExcuses(outages) if args.upgrade_from else Excuses(outages)
    PassChecker(verdict, excuses, CHAINS, watcher.successes).check(notes.passes)
    StallChecker(verdict, outages, CHAINS, notes, holds).check(began, calm_from)
    MessageChecker(verdict, excuses, SENT).check(notes)

    upgrade = f", upgraded from {args.upgrade_from}" if args.upgrade_from else ""
    rows = [
        *report.fault_rows(faults.done, len(faults.mishaps)),
        *report.pass_rows(verdict, notes),
        *report.message_rows(verdict),
        *report.excuse_rows(verdict, released=bool(args.upgrade_from)),
        *report.recovery_rows(verdict, settled),
        *report.size_rows(watcher, began, calm_from + settled),
    ]
    print(report.table(f"{args.backend}, {args.minutes:g} min, seed {args.seed}{upgrade}", rows))
    return report.conclude(folder, verdict, outages.faults, faults.mishaps, args.keep)


def _settle(rig: Rig, calm_from: float) -> float:
    """Wait for every step to run again and every message to finish, and give the seconds that took."""
    fewest, progressed = math.inf, calm_from
    # A backlog of messages that is still draining is not lost.
    while fewest and time.time() - progressed < LONGEST_LEASE + DEAD_AFTER:
        time.sleep(3)
        notes = rig.notes()
        if (owed := len(idle_steps(CHAINS, notes.passes, calm_from)) + len(unfinished(notes))) < fewest:
            fewest, progressed = owed, time.time()
    return time.time() - calm_from


if __name__ == "__main__":
    sys.exit(main())

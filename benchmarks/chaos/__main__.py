"""python -m benchmarks.chaos --backend redis|postgres --minutes M [--seed S]"""

import argparse
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import checker, report
from .evidence import passes_of
from .faults import Injector
from .rig import Rig
from .watcher import Watcher
from .workload import CHAINS

#: Seconds without faults at the start, in which the workers boot.
WARM_UP = 8


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description="Run workers under random faults.")
    parser.add_argument("--backend", choices=["redis", "postgres"], required=True)
    parser.add_argument("--minutes", type=float, default=20, help="how long to inject faults (default: 20)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="picks the faults, not their timing")
    parser.add_argument("--keep", action="store_true", help="keep the logs and notes of a clean run too")
    args = parser.parse_args()
    # Or the workers and servers would outlive us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))

    folder = Path(tempfile.mkdtemp(prefix="recurring-chaos-"))
    print(f"Seed {args.seed}. Logs and notes are in {folder}.", file=sys.stderr)
    with Rig(args.backend, folder) as rig:
        rig.start()
        began, watcher = time.time(), Watcher(rig)
        watcher.start()
        time.sleep(WARM_UP)
        injector = Injector(rig, watcher, args.seed)
        injector.run(args.minutes * 60)
        calm_from = time.time()
        settled = _settle(rig, calm_from)
        watcher.finish()
        # One instant for all: a pass whose end is missing from a file that was read early would look like an overlap.
        for worker in rig.workers:
            worker.signal(signal.SIGSTOP)
        passes = passes_of(rig.notes())

    (folder / "faults.json").write_text(json.dumps(injector.faults, indent=0))
    verdict = checker.check(CHAINS, passes, injector.faults, watcher.successes, began, calm_from)
    title = f"{args.backend}, {args.minutes:g} min, seed {args.seed}"
    span = began, calm_from + settled, settled
    print(report.table(title, verdict, injector.faults, len(injector.mishaps), watcher, span))
    problems = [f"{kind}: {text}" for kind, text in verdict.violations] + injector.mishaps
    for problem in problems:
        print(problem, file=sys.stderr)
    if not problems and not args.keep:
        shutil.rmtree(folder)
    return bool(problems)


def _settle(rig: Rig, calm_from: float) -> float:
    """Wait for every step to run again, and give the seconds that took."""
    while time.time() - calm_from < checker.DEAD_AFTER:
        time.sleep(3)
        if not checker.idle_steps(CHAINS, passes_of(rig.notes()), calm_from):
            break
    return time.time() - calm_from


if __name__ == "__main__":
    sys.exit(main())

"""Run one fixed load, printing the workers' process ids first so that a profiler can be attached."""

import argparse
import math
import signal
import sys

from benchmarks.contenders import CONTENDERS, OURS, OURS_REDIS, PEERS
from benchmarks.fleet import Fleet, FleetError
from benchmarks.load import Load
from benchmarks.windows import warm_up, watch


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fixed_load", description=__doc__)
    add = parser.add_argument
    add("--contender", choices=[contender.name for contender in (*OURS, *PEERS)], default=OURS_REDIS.name)
    add("--chains", type=int, default=1000)
    add("--period", type=int, default=1, help="in seconds")
    add("--seconds", type=int, default=10, help="rounded up to whole periods")
    add = parser.add_argument_group("for our side only").add_argument
    add("--body", choices=["sync", "async", "sequence"], default="sync")
    add("--cron", action="store_true", help="all chains fall due together; the period must divide 60")
    add("--spans", action="store_true", help="export spans with the OpenTelemetry SDK")
    add("--backend-latency", type=float, metavar="SECONDS", help="added to each round trip")
    add("--backend-apart", action="store_true", help="don't share the broker's Redis")
    add("--count-enqueues", action="store_true", help="report the share of successors that cross the broker")
    return parser.parse_args()


def main() -> None:
    options = vars(parse_arguments())
    # Unwinding is what stops the servers and workers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    contender = CONTENDERS[options.pop("contender")]
    if reason := contender.why_unavailable():
        sys.exit(reason)
    seconds = math.ceil(options.pop("seconds") / options["period"]) * options["period"]
    load = Load(**options | {"cron": f"*/{options['period']} * * * * *" if options["cron"] else None})

    with Fleet(contender, load) as fleet:
        fleet.start()
        warm_up(fleet)
        print("worker pids:", *fleet.worker_pids, flush=True)
        [[window]] = watch([fleet], seconds=seconds, patience=2)
        print(fleet.log()[-2000:], file=sys.stderr)

    print(f"{window}: {'held' if window.held(limit=1) else 'not held'}")
    print(f"CPU for a pass: {window.worker_cpu:.3f} ms in the workers")
    if contender.is_ours:
        print(f"CPU for a pass: {window.backend_cpu:.3f} ms in the backend's server")
    if load.count_enqueues:
        print(f"{window.crossed:.1%} of successors crossed the broker")


if __name__ == "__main__":
    try:
        main()
    except FleetError as error:
        sys.exit(str(error))

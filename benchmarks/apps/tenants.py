"""Our usual chains, beside an actor with slow passes. As a script, it makes that many of its chains, all due now."""

import sys
import time

import dramatiq

from benchmarks import recorder
from benchmarks.apps.ours import recurring
from benchmarks.load import TENANT_TAKES


@dramatiq.actor
def tenant():
    began = time.time()
    time.sleep(TENANT_TAKES)
    recorder.bodies.add(began)


if __name__ == "__main__":
    recurring.schedule_many(tenant, {number: {"schedule": "every 1h"} for number in range(int(sys.argv[1]))})

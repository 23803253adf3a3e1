"""For an app's own tests: chains switched off, a stand-in for the current pass, and workers on a manual clock."""

from dramatiq import Broker

from ..middleware import get_recurring
from .fake_passes import fake_pass
from .manual import ManualClock, ManualWorker

__all__ = ["ManualClock", "ManualWorker", "disable_chains", "fake_pass"]


def disable_chains(broker: Broker | None = None) -> None:
    """Have workers that start from now on run no chain, so that `broker.join()` returns. Sent messages still run."""
    get_recurring(broker).enabled = False

"""Call a function for each of many items, a bounded number at a time.

`run` holds the semantics, which `threads` and `tasks` carry out. `slots` is the bound that a message's calls share.
"""

from .api import aiter_fan_out, async_fan_out, fan_out, iter_fan_out
from .outcomes import FanOutError, ItemOutcome

__all__ = ["FanOutError", "ItemOutcome", "aiter_fan_out", "async_fan_out", "fan_out", "iter_fan_out"]

"""The run as a Markdown table."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from . import checker
from .checker import Verdict
from .evidence import Fault
from .watcher import Watcher

MIB = 2**20
#: Minutes.
_AGES = (0, 1, 2, 5, 10, 15, float("inf"))


def table(title: str, verdict: Verdict, faults: Sequence[Fault], mishaps: int, watcher: Watcher, span) -> str:
    """`span` is the start and end of the run, and the seconds that all chains then took to run again."""
    began, ended, settled = span
    kinds = Counter(fault.kind for fault in faults)
    rows = [
        ("Faults injected", len(faults)),
        *((f"… {kind}", count) for kind, count in kinds.most_common()),
        ("Passes", f"{verdict.passes:,}"),
        ("**Overlaps**", verdict.count(checker.OVERLAP)),
        ("**Repeated occurrences**", verdict.count(checker.REPEAT)),
        ("**Dead chains**", verdict.count(checker.DEAD)),
        ("**Late writes accepted**", verdict.count(checker.LATE_WRITE)),
        ("**Tokens that didn't rise**", verdict.count(checker.FALLING_TOKEN)),
        ("**Workers that exited or hung by themselves**", mishaps),
        ("Frozen holders overlapped", verdict.frozen_overlaps),
        ("… their writes refused", verdict.refused_writes),
        ("Make-ups, each explained by a fault", verdict.make_ups),
        ("Retries of failed passes", verdict.retries),
        ("Worst recovery from `kill -9` in a pass", "{:.1f} s ({})".format(*verdict.slowest_takeover)),
        ("Worst stall, the faults' own length included", "{:.1f} s ({})".format(*verdict.longest_stall)),
        ("Last fault until every step had run a new occurrence", f"{settled:.0f} s"),
        ("Worker memory by quarter of the run, median MiB", _quarters(watcher.memory, began, ended, median, 1)),
        ("Worker memory by process age, median MiB", _by_age(watcher.memory)),
        ("Backend size by quarter of the run, peak MiB", _quarters(watcher.sizes, began, ended, max, 2)),
    ]
    return "\n".join([f"| {title} | |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows)])


def _quarters(samples, began: float, ended: float, summary, digits: int) -> str:
    edges = [began + (ended - began) * quarter / 4 for quarter in range(5)]
    groups = [[sample[-1] for sample in samples if low < sample[0] <= high] for low, high in pairwise(edges)]
    return ", ".join(f"{summary(group) / MIB:.{digits}f}" if group else "none" for group in groups)


def _by_age(samples) -> str:
    groups = {low: [size for _, age, size in samples if low <= age / 60 < high] for low, high in pairwise(_AGES)}
    return "; ".join(f"from {low} min: {median(group) / MIB:.1f}" for low, group in groups.items() if group)

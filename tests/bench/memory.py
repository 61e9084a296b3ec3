"""What a group reserves for each recorded trace."""

import mmap

from layout import TRACES
from table import Row, Table, at_most, size

import commpool
from commpool.torch._baselines import mem_pool_bytes, stock_bytes
from commpool.trace import Trace

GPU_GRANULARITY = 2 << 20
HEADER = (
    "Trace",
    "Granularity",
    "Live peak",
    "Steady step, target 1.01x",
    "At any time, target 1.10x",
    "Result",
    "`MemPool`, modelled",
    "Stock FSDP2, modelled",
)


class _Watched:
    """A group that notes the most bytes reserved in each step."""

    def __init__(self, group):
        self._group = group
        self._most = 0
        self.steps = []

    def acquire(self, size):
        buffer = self._group.acquire(size)
        self._most = max(self._most, self._group.stats().reserved_bytes)
        return buffer

    def mark_step(self):
        self._group.mark_step()
        self.steps.append(self._most)
        self._most = 0


def _replay(trace, granularity):
    """Returns the most bytes reserved in the last step, and at any time."""
    with commpool.dry_run(granularity) as group:
        trace.replay(watched := _Watched(group))
        return watched.steps[-1], group.stats().peak_reserved_bytes


def reserved(quick):
    lines, missed = [], 0
    for path in sorted(TRACES.glob("*.csv")):
        trace = Trace.read(path)
        live = trace.peak_live_bytes
        # A GPU's granularity would be all that a tiny trace measures.
        granularity = GPU_GRANULARITY if live > 100 * GPU_GRANULARITY else mmap.PAGESIZE
        steady, most = _replay(trace, granularity)
        rows = [
            Row("", size, steady, "live peak", live, at_most(1.01)),
            Row("", size, most, "live peak", live, at_most(1.10)),
        ]
        misses = sum(row.missed for row in rows)
        missed += misses
        figures = [f"{size(row.value)} ({row.ratio:.3f}x)" for row in rows]
        verdict = "**missed**" if misses else "met"
        if misses and most - live < granularity:
            verdict += ": no smaller slab holds the peak"
        modelled = [model(trace) for model in (mem_pool_bytes, stock_bytes)]
        models = [f"{size(value)} ({value / live:.2f}x)" for value in modelled]
        lines.append([f"`{path.stem}`", size(granularity), size(live), *figures, verdict, *models])
    return Table(HEADER, lines, missed)

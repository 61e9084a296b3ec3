"""What a group reserves for each recorded trace."""

import mmap

import on_simulated_gpus
from layout import TRACES
from table import Row, Table, at_most, size

import commpool
from commpool.trace import Trace

GPU_GRANULARITY = 2 << 20
CARD = {"COMMPOOL_SIM_GPU_BYTES": 80 << 30, "COMMPOOL_SIM_MULTICAST": 1}
HEADER = (
    "Trace",
    "Granularity",
    "Live peak",
    "Steady step, target 1.01x",
    "At any time, target 1.10x",
    "Result",
    "Registered `MemPool`",
    "Stock FSDP2",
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
    paths = sorted(TRACES.glob("*.csv"))
    by_torch = on_simulated_gpus.call("allocator:reserved_by_torch", list(map(str, paths)), **CARD)
    for path, peers in zip(paths, by_torch, strict=True):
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
        theirs = [f"{size(value)} ({value / live:.2f}x)" for value in peers]
        lines.append([f"`{path.stem}`", size(granularity), size(live), *figures, verdict, *theirs])
    return Table(HEADER, lines, missed, on_simulated_gpus.DEVICE)


def captured(quick):
    path = TRACES / "llama3_8b_default.csv"
    eager, ours = on_simulated_gpus.call("allocator:reserved_eager_and_captured", str(path), **CARD)
    measure = f"Reserved with a step of `{path.stem}` captured"
    row = Row(measure, size, ours, "an eager step", eager, at_most(1.1))
    return Table.of([row], on_simulated_gpus.DEVICE)

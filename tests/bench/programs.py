"""The tables that come from the C++ programs."""

import contextlib
import json
import os
import re
import statistics
import subprocess
from collections import defaultdict

from layout import PROGRAMS, TRACES, Daemon
from table import Row, Table, Target, at_most, faster, seconds, size


def _run(program, *arguments, turns=1, only="."):
    """Runs a program's benchmarks in shuffled turns. Returns each one's reports, by name."""
    command = [
        PROGRAMS / program,
        "--benchmark_format=json",
        "--benchmark_enable_random_interleaving=true",
        f"--benchmark_repetitions={turns}",
        "--benchmark_min_time=0.002",
        f"--benchmark_filter={only}",
        *map(str, arguments),
    ]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout
    reports = defaultdict(list)
    for report in json.loads(output)["benchmarks"]:
        if report["run_type"] == "iteration":
            name = re.sub(r"/(iterations:\d+|manual_time|real_time)", "", report["name"])
            reports[name].append(report)
    return reports


def _times(*arguments, **options):
    """The median over the turns of each benchmark's time, in seconds."""
    return {
        name: statistics.median(report["real_time"] for report in reports) / 1e9
        for name, reports in _run(*arguments, **options).items()
    }


def packing(quick):
    reports = _run("packing_bench", 1 if quick else 61, only="^pack/")
    steps = sorted(
        (report["reserved"] / report["live"], name, report) for name, (report,) in reports.items()
    )
    constructions = len({name.split("/")[1] for name in reports})

    def row(which, step):
        _, name, report = step
        measure = f"{which} of {len(steps):,} steps in {constructions} constructions"
        measure += f" (`{name.split('/')[1]}`)"
        return Row(measure, size, report["reserved"], "live peak", report["live"])

    return Table.of([row("Median", steps[len(steps) // 2]), row("Worst", steps[-1])])


def planning(quick):
    only = "^plan/Sharded/" if quick else "^plan/"
    small, large = {}, {}
    for name, time in _times("packing_bench", 0, turns=1 if quick else 3, only=only).items():
        _, construction, count, _ = name.split("/")
        (small if count == "1000" else large)[construction] = time
    brief = Target("under 0.1 s", lambda row: row.value < 0.1)
    slowest_small, slowest_large = max(small, key=small.get), max(large, key=large.get)

    slowest = f"1,000 buffers, slowest of {len(small)} constructions (`{slowest_small}`)"
    return Table.of(
        [
            Row("1,000 buffers, in FSDP2's order", seconds, small["Sharded"], target=brief),
            Row(slowest, seconds, small[slowest_small], target=brief),
            Row(
                "10,000 buffers, in FSDP2's order",
                seconds,
                large["Sharded"],
                "the same at 1,000",
                small["Sharded"],
                at_most(20),
            ),
            Row(
                f"10,000 buffers, slowest (`{slowest_large}`)",
                seconds,
                large[slowest_large],
                target=Target("under 1 s", lambda row: row.value < 1),
            ),
        ]
    )


def acquire(quick):
    trace = TRACES / ("small_uneven.csv" if quick else "llama3_8b_default.csv")
    with Daemon("--host-limit", "8GiB") as daemon:
        times = _times("acquire_bench", daemon.dir, trace, turns=1 if quick else 500)

    def row(measure, name, target):
        measure = f"{measure}, `{trace.stem}`"
        return Row(measure, seconds, times[name], "tcmalloc", times["tcmalloc"], target)

    return Table.of(
        [
            row("Planned acquire and release", "planned", faster(4)),
            row("Unplanned, after `reserve`", "reserved", faster(1)),
        ]
    )


@contextlib.contextmanager
def _one_core():
    """Keeps the processes started inside on one core.

    Waking another core costs more than a call does, and whether a call pays that is up to the
    scheduler. It would hide the daemon's own work and make the ratios a matter of chance.
    """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def lease(quick):
    with _one_core(), contextlib.ExitStack() as stack:
        dirs = [stack.enter_context(Daemon()).dir for _ in range(4)]
        times = _times("lease_bench", *dirs, turns=1 if quick else 300)
    bare = ("bare round trip with an fd", times["round_trip"])
    few = ("among 1,000", times["among_1000"])
    mapped = "Both calls, with mapping and unmapping (`acquire`, `release`, `trim`)"
    return Table.of(
        [
            Row("Lease a warm 2 MiB slab", seconds, times["lease"], *bare, at_most(2)),
            Row("Release it", seconds, times["release"], *bare, at_most(3)),
            Row(mapped, seconds, times["mapped"], *bare),
            Row("Lease among 10,000 leases", seconds, times["among_10000"], *few, at_most(1.3)),
        ]
    )


def warm(quick):
    slab = (8 if quick else 256) << 20
    with Daemon() as daemon:
        times = _times("warm_bench", daemon.dir, slab, turns=1 if quick else 15)

    def row(measure, ours, peer, theirs, target=None):
        return Row(measure, seconds, times[ours], peer, times[theirs], target)

    measure = f"Acquire, map and write to each page of {size(slab)}"
    return Table.of(
        [
            row(measure, "warm_pages", "new memfd", "new_pages", faster(8)),
            row("The same", "warm_pages", "new memfd, `MAP_POPULATE`", "populated_pages"),
            row("The same, writing every byte", "warm_bytes", "new memfd", "new_bytes"),
        ]
    )


def grant(quick):
    with _one_core(), Daemon("--host-limit", "2MiB") as daemon:
        times = _times("grant_bench", daemon.dir, turns=1 if quick else 300)
    measure, peer = "From a release to a waiter's grant", "a lease call with no wait"
    return Table.of([Row(measure, seconds, times["grant"], peer, times["no_wait"], at_most(3))])

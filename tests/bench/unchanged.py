"""What `commpoolctl run --turns` costs jobs on a simulated GPU, together and alone."""

import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import on_simulated_gpus
from layout import Daemon, harness
from table import Row, Table, Target, at_most, seconds, size
from turns import paired_row, take_turns

GiB, MiB = harness.GiB, harness.MiB
CARD = 80 * GiB
CHUNK = 256 * MiB
SPARE = GiB  # What lazy turns leave free for the driver.
BOTH_WAYS = 0.7 * 55e9  # The simulated link's speed in each direction, while both are busy.
STEP = 0.05  # Seconds.


class Job:
    def __init__(self, stack, daemon, turns=True, **settings):
        prefix = [harness.COMMPOOLCTL, "--json", "run", "--turns", "--"] if turns else []
        self._process = stack.enter_context(
            subprocess.Popen(
                [*prefix, sys.executable, Path(__file__).with_name("timed_job.py")],
                env=daemon.env | harness.simulate.torch_environment() | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def begin(self, *call):
        print(json.dumps(call), file=self._process.stdin, flush=True)

    def end(self):
        return json.loads(self._process.stdout.readline())

    def __call__(self, *call):
        self.begin(*call)
        return self.end()


@contextlib.contextmanager
def _card(quick):
    env = {"COMMPOOL_SIM_HOLLOW": "1", "COMMPOOL_SIM_GPU_BYTES": str(CARD), "OMP_NUM_THREADS": "1"}
    env |= {"COMMPOOL_SIM_SLOWDOWN": "0"} if quick else {}
    flags = "--gpu-limit", "100%", "--host-limit", "80GiB"
    with Daemon(*flags, sim=True, env=env) as daemon, contextlib.ExitStack() as stack:
        yield lambda **options: Job(stack, daemon, **options)


def _share(peak, duration, quick, **settings):
    """Two busy jobs: the seconds of each switch, the bytes that left in it, and when it ended."""
    live = peak * 2 // 5
    with _card(quick) as start:
        jobs = start(**settings), start(**settings)
        for job in jobs:
            job("begin", live)
        for job in jobs:
            job.begin("work", peak - live, duration, STEP)
        logs = [job.end() for job in jobs]
    ends = sorted((at, who) for who, log in enumerate(logs) for at, _ in log)
    step = statistics.median(b[0] - a[0] for a, b in itertools.pairwise(ends) if a[1] == b[1])

    def left(who, since):
        before = max(copied for at, copied in logs[who] if at <= since)
        return next((copied for at, copied in logs[who] if at > since), before) - before

    switches = [
        (b - a - step, left(leaver, a), b)
        for (a, leaver), (b, arriver) in itertools.pairwise(ends)
        if leaver != arriver
    ]
    return switches[0 if quick else 3 : -1]  # The first ones pin, and the last follows a job's end.


def _switch_rows(peak, quick):
    switches = _share(peak, 1 if quick else 50, quick, COMMPOOL_TURNS_SLICE="0.1" if quick else "1")
    took, copied, _ = map(statistics.median, zip(*switches, strict=True))
    live = peak * 2 // 5
    shortfall = min(max(peak + live + SPARE - CARD, 0), live)
    measure = f"A switch between jobs with peaks of {size(peak)} and tensors of {size(live)}"
    yield Row(measure, seconds, took, "both peaks, a model", peak / BOTH_WAYS, at_most(0.4))
    if shortfall:
        near = Target("at most 1.05x and a chunk", lambda r: r.value <= 1.05 * shortfall + CHUNK)
        yield Row(
            "Copied out in it",
            size,
            copied,
            "the shortfall, with 1 GiB for the driver",
            shortfall,
            near,
        )
    else:
        yield Row("Copied out in it", size, copied, target=Target("none", lambda r: r.value == 0))


def _switching_row():
    switches = _share(60 * GiB, 100, quick=False)
    share = sum(took for took, _, _ in switches[1:]) / (switches[-1][2] - switches[0][2])
    measure = f"Time in switches, for two busy jobs of 60 GiB, over {len(switches) - 1} of them"
    return Row(measure, "{:.1%}".format, share, target=Target("under 5%", lambda r: r.value < 0.05))


def _alone_row(quick):
    with _card(quick) as start:
        jobs = {"turns": start(), "stock": start(turns=False)}
        for job in jobs.values():
            job("begin", GiB)
        rivals = {name: lambda job=job: job("steps", 3) for name, job in jobs.items()}
        times = take_turns(rivals, 5 if quick else 1000)
    return paired_row(times, "A step when nobody waits", "turns", "stock", "stock", at_most(1.005))


def _newcomer_rows():
    """The holder's cache fills the card, so the newcomer needs it to pause, and nothing to move."""
    for busy, most in (False, 2), (True, 3 + STEP + 0.2):
        with _card(quick=False) as start:
            holder, newcomer = start(), start()
            holder("begin", 20 * GiB)
            newcomer("begin", 0)
            holder("work", 50 * GiB, 0.5, STEP)
            holder.begin("work", 50 * GiB, 10 * busy, STEP)
            time.sleep(0.1)
            waited = newcomer("begin", 50 * GiB)
            holder.end()
        measure = f"Until a newcomer starts, if the holder is {'busy' if busy else 'idle'}"
        under = Target(f"under {seconds(most)}", lambda row, most=most: row.value < most)
        yield Row(measure, seconds, waited, target=under)


def unchanged(quick):
    rows = [*_switch_rows(70 * GiB, quick), _alone_row(quick)]
    if not quick:
        rows += [*_switch_rows(50 * GiB, quick), _switching_row(), *_newcomer_rows()]
    return Table.of(rows, on_simulated_gpus.DEVICE)

"""The daemon after a holder's death, after its own restart, under many sessions, and at rest."""

import contextlib
import ctypes
import importlib
import math
import os
import re
import resource
import statistics
import subprocess
import time
from pathlib import Path

from layout import PROGRAMS, Daemon, harness
from table import Row, Table, Target, at_most, seconds, size

raw_session = importlib.import_module("raw_session")

PAGE = resource.getpagesize()


@contextlib.contextmanager
def _crowd(daemon, sessions, leases_each):
    """The process of crowd.cc, once it holds its leases."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    command = [PROGRAMS / "crowd", daemon.dir, str(sessions), str(leases_each)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as crowd:
        try:
            _answer(crowd)
            yield crowd
        finally:
            crowd.kill()


def _answer(crowd):
    if not (line := crowd.stdout.readline()):
        raise RuntimeError(f"the crowd exited with {crowd.wait()}")
    return line.split()


def _ask(crowd, command):
    print(command, file=crowd.stdin, flush=True)
    return _answer(crowd)


def _p99(values):
    return sorted(values)[math.ceil(0.99 * len(values)) - 1]


def _under(limit, show):
    return Target(f"under {show(limit)}", lambda row: row.value < limit)


def _status(daemon, field):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(rf"^{field}:\s*(\d+)", status, re.MULTILINE)[1])


def _resident(daemon):
    return _status(daemon, "VmRSS") << 10


def _death_row(deaths):
    times = []
    with Daemon("--host-limit", PAGE) as daemon, raw_session.Session(daemon.client_socket) as heir:
        for _ in range(deaths):
            with _crowd(daemon, 1, 1) as holder:
                heir.send(claim_room={"pool": "host", "size_bytes": PAGE, "timeout_ms": 10_000})
                heir.revoked()  # Its answer comes first only if the claim is waiting.
                start = time.perf_counter()
                holder.kill()
                room = heir.grant()
                times.append(time.perf_counter() - start)
            heir.release(room)
    measure = f"From `kill -9` of a holder until a waiter has its room, p99 of {deaths:,}"
    return Row(measure, seconds, _p99(times), target=_under(0.05, seconds))


def _restart_row(sessions, turns):
    def exact():
        return daemon.grpcurl("ListPools")["pools"][0]["leaseCount"] == 10 * sessions

    times = []
    for _ in range(turns):
        with (
            Daemon() as daemon,
            _crowd(daemon, sessions, 11) as living,
            _crowd(daemon, sessions // 10, 10) as doomed,
        ):
            with daemon.away():
                doomed.kill()
                _ask(living, "release")
                time.sleep(0.5)  # By now the clients are trying as seldom as they ever do.
                start = time.perf_counter()
            harness.wait_until(exact)
            times.append(time.perf_counter() - start)
    measure = f"From a new daemon's start to exact accounts, {10 * sessions:,} leases"
    measure += f", worst of {turns}"
    return Row(measure, seconds, max(times), target=_under(1, seconds))


def _under_load(sessions, calls):
    with Daemon() as daemon, _crowd(daemon, sessions, 10) as crowd:
        times = [float(word) for word in _ask(crowd, f"time {calls}")]
        return _resident(daemon), _p99(times), _status(daemon, "Threads")


def _scale_rows(sessions, calls, turns):
    pairs = [
        (_under_load(10 * sessions, calls), _under_load(sessions, calls)) for _ in range(turns)
    ]
    many, few = (
        [statistics.median(figures) for figures in zip(*runs, strict=True)]
        for runs in zip(*pairs, strict=True)
    )
    load = f"{10 * sessions:,} sessions and {100 * sessions:,} leases"
    peer = f"{sessions:,} and {10 * sessions:,}"
    same = Target("the same", lambda row: row.ratio == 1)
    return [
        Row(f"The daemon's resident memory, {load}", size, many[0], peer, few[0], at_most(10)),
        Row("The same: p99 of a lease call", seconds, many[1], peer, few[1], at_most(2)),
        Row("The same: threads", str, many[2], peer, few[2], same),
    ]


def _idle_rows(duration):
    def percent(share):
        return f"{100 * share:.2g}%"

    with Daemon() as daemon, _crowd(daemon, 64, 1):
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(daemon.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        busy, start = time.clock_gettime(clock.value), time.monotonic()
        time.sleep(duration)
        share = (time.clock_gettime(clock.value) - busy) / (time.monotonic() - start)
        resident = _resident(daemon)
    measure = "An idle daemon with 64 sessions: its share of a core"
    return [
        Row(measure, percent, share, target=_under(0.005, percent)),
        Row("The same: resident memory", size, resident, target=_under(40 << 20, size)),
    ]


def reliability(quick):
    sessions, turns = (10, 1) if quick else (100, 5)
    return Table.of(
        [
            _death_row(10 if quick else 1000),
            _restart_row(sessions, turns),
            *_scale_rows(sessions, 100 if quick else 50_000, turns),
            *_idle_rows(0.2 if quick else 30),
        ]
    )

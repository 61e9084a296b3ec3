"""Lazy turns, and switches that the daemon grants whole, on the simulated GPU with no torch."""

import contextlib
import json
import os
import random
import signal
import time

import pytest

from harness import COMMPOOLCTL, CallError, Daemon, MiB, run, wait_until
from switching import CHUNK, side


def limits(gpu, host):
    return "--gpu-limit", gpu * CHUNK, "--host-limit", host * CHUNK


@contextlib.contextmanager
def job(daemon, name, chunks, options="lazy=True", **region):
    with side(daemon, name, chunks, **region) as client:
        client("import math, switching")
        client(f"turn = session.turn(region, {options})")
        yield client


def moved(client):
    """In chunks: to the host, and to the GPU."""
    counts = client("[switching.count('bytes_to_host'), switching.count('bytes_to_gpu')]")
    return [count // CHUNK for count in counts]


def ctl(daemon, *words):
    return run(COMMPOOLCTL, "--dir", daemon.dir, *words).stdout


def test_nothing_moves_until_another_lacks_room_and_then_only_that(start_daemon):
    daemon = start_daemon(*limits(16, 32), sim=True)
    with job(daemon, "first", 12) as first:
        for _ in range(3):
            first("turn.release()")
            (region,) = json.loads(ctl(daemon, "status", "--json"))["regions"]
            assert (region["suspended"], region["lazy_bytes"]) == (True, 12 * CHUNK)
            first("turn.take() and None")
        first("turn.release()")
        assert moved(first) == [0, 0]
        with job(daemon, "second", 9) as second:  # It names no timeout.
            assert moved(first) == [5, 0]
            assert " lazy " in ctl(daemon, "status")
            second("turn.release()")
            first("turn.take(math.inf) and None")
            assert (moved(first), moved(second)) == ([5, 5], [5, 0])
            assert first("it.is_intact()")


def test_what_needs_no_copy_goes_first_and_only_bytes_in_use_are_copied(start_daemon):
    daemon = start_daemon(*limits(8, 32), sim=True)
    with job(daemon, "first", 3) as first, side(daemon, "second", 1) as second:
        first("cache = Filled(session, 'cache', 3, keep=False)")
        first("small = region.allocate(4096)")
        first("turn = session.turn(region, cache.region, lazy=True)")
        first("turn.release()")
        second(f"more = region.allocate({4 * CHUNK})")
        assert first("switching.count('bytes_to_host')") == 4096
        second("more.release()")
        first("turn.take() and None")
        assert first("[it.is_intact(), cache.is_zero()]") == [True, True]


def test_a_holder_that_takes_its_turn_again_at_once_does_not_starve_a_waiter(start_daemon):
    daemon = start_daemon(*limits(8, 32), sim=True)
    with job(daemon, "first", 6) as first:
        first("turn.release()")
        with job(daemon, "second", 6) as second:
            first.begin("turn.take(30) and None")
            wait_until(lambda: second("turn.wanted"))
            second.begin("turn.release(); turn.take(30)")
            first.result()
            assert first("it.is_intact()")
            first("turn.release()")
            second.result()


def test_a_stopped_holder_is_named_and_a_revoked_one_leaves(start_daemon):
    daemon = start_daemon(*limits(8, 32), "--lease-ttl", "1s", sim=True)
    with job(daemon, "first", 6) as first, side(daemon, "second", 1) as second:
        first("turn.release()")
        os.kill(pid := first("__import__('os').getpid()"), signal.SIGSTOP)
        with pytest.raises(CallError, match=f"Process {pid} holds 12.0 MiB lazily, but does not"):
            second(f"region.allocate({4 * CHUNK}, timeout=2)")
        os.kill(pid, signal.SIGCONT)
        for lease in daemon.leases():
            ctl(daemon, "revoke", str(lease["id"]))
        wait_until(lambda: first("region.stats().resident_bytes") == 0)
        assert second("session.turn(region).wanted")
        first("turn.take(5) and None")
        assert first("it.is_intact()")


def test_a_size_counts_the_regions_as_they_grow_and_shrink(start_daemon):
    daemon = start_daemon(*limits(16, 32), sim=True)

    def leased():
        return sum(lease["size_bytes"] for lease in daemon.leases()) // CHUNK

    with job(daemon, "first", 2, f"size={8 * CHUNK}, lazy=True") as first:
        for code, expected in [
            ("turn.take() and None", 8),
            (f"more = region.allocate({4 * CHUNK})", 8),
            ("more.release()", 8),
            (f"more = region.allocate({7 * CHUNK})", 9),
            ("turn.release()", 9),
            ("turn.take() and None", 9),
        ]:
            first(code)
            assert leased() == expected, code


def test_what_the_regions_grew_into_comes_off_the_extra_room(start_daemon):
    with job(start_daemon(*limits(8, 32), sim=True), "first", 2, f"extra={6 * CHUNK}") as first:
        first("turn.take() and None")
        first(f"more = region.allocate({4 * CHUNK})")
        first("turn.release()")
        first("turn.take() and None")


def test_a_release_that_a_stopped_waiter_cannot_follow_is_undone_and_tried_again(start_daemon):
    daemon = start_daemon(*limits(12, 16), sim=True)
    with job(daemon, "second", 12, "") as second:
        second("turn.release()")
        with job(daemon, "first", 12, "") as first:
            pid = second("__import__('os').getpid()")
            second.begin("turn.take(60) and None")
            wait_until(daemon.waiters)
            os.kill(pid, signal.SIGSTOP)
            with pytest.raises(CallError, match="timed out"):
                first("turn.release(0.5)")
            assert first("not region.suspended and it.is_intact()")
            os.kill(pid, signal.SIGCONT)
            first("turn.release(30)")
            second.result()
            assert second("it.is_intact()")


def test_memory_that_cannot_be_pinned_is_copied_all_the_same_in_a_drain_too(start_daemon):
    daemon = start_daemon(*limits(8, 32), sim=True)
    with job(daemon, "first", 4, "", env={"COMMPOOL_SIM_FAIL": "cuMemHostRegister:0:2"}) as first:
        ctl(daemon, "drain")
        first("turn.release()")
        ctl(daemon, "drain", "--undo")
        before = first("switching.count('cuMemCreate')")
        first("turn.take() and None")
        assert first("it.is_intact()")
        assert first("switching.count('cuMemCreate')") == before + 4


LOOP = """
import random, time
turns, seed, end = 0, 0, time.monotonic() + {seconds}
while {goes_on}:
    with turn.take(60):
        assert it.is_intact()
        it.fill(seed := seed + 1)
        time.sleep(random.random() / 100)
    turns += 1
"""


def test_a_soak_of_five_jobs_loses_no_byte_and_times_nothing_out(tmp_path):
    """COMMPOOL_SOAK_SECONDS makes it longer. The host is of the size that the manual gives.

    The first two processes are the ranks of one job, so they count their turns.
    """
    seconds, dice = float(os.environ.get("COMMPOOL_SOAK_SECONDS", "6")), random.Random(0)
    sizes = [4, 3, 9, 8, 7]
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(*limits(10, sum(sizes) + 4), sim=True))
        jobs = []
        for number, chunks in enumerate(sizes):
            options = f"lazy={number % 2 == 0}, extra={MiB}"
            jobs.append(stack.enter_context(job(daemon, f"{'abcde'[number]}", chunks, options)))
            jobs[-1]("turn.release(10)")
        for rank in 0, 1:
            jobs[rank].begin(f"group = switching.one_of_two(session, {rank}, {str(tmp_path)!r})")
        for each in jobs[:2]:
            each.result()
            each(f"turn = session.turn(region, group, lazy=True, extra={MiB})")
        pids = [each("__import__('os').getpid()") for each in jobs]
        for number, each in enumerate(jobs):
            goes_on = f"turns < {3 * seconds}" if number < 2 else "time.monotonic() < end"
            each.begin(f"exec({LOOP.format(seconds=seconds, goes_on=goes_on)!r})")
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            time.sleep(dice.random() / 2)
            if left < seconds / 3 and len(jobs) == len(sizes):
                pids.pop()
                jobs.pop().kill()
            elif dice.random() < 0.4:
                daemon.restart()
            else:
                os.kill(pid := dice.choice(pids), signal.SIGSTOP)
                time.sleep(dice.random() / 4)
                os.kill(pid, signal.SIGCONT)
        for each in jobs:
            each.result()
            assert each("turns") > 0

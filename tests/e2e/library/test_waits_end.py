"""A wait blocks nobody but its caller, and ends when it is closed, interrupted or left behind."""

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import commpool
from control import Control
from harness import MiB, stopped, wait_until
from raw_session import Holder

FOR_EVER = 3600
SOON = 30  # Far less than that, and far more than any machine needs.


@pytest.fixture
def daemon(start_daemon):
    """Its pool is full."""
    daemon = start_daemon("--host-limit", "8MiB")
    with Holder(daemon.client_socket) as holder:
        holder.lease(7 * MiB)
        yield daemon


@pytest.fixture
def in_a_wait(daemon, session):
    """Starts a call on another thread, and returns its future once the daemon shows it waiting."""

    def start(call):
        before = len(control.list("waiters"))
        future = threads.submit(call)
        wait_until(lambda: len(control.list("waiters")) > before)
        return future

    with Control(daemon) as control, ThreadPoolExecutor(8) as threads:
        yield start
        session.close()


def suspended(session):
    group = session.group("dp")
    group.reserve(MiB)
    group.suspend()
    session.claim(MiB)
    return group


WAITS = {
    "claim": lambda s: s.claim(4 * MiB, timeout=FOR_EVER),
    "create": lambda s: s.create("a", 4 * MiB, timeout=FOR_EVER),
    "open": lambda s: s.open("a", timeout=FOR_EVER),
    "send": lambda s: s.send("a", timeout=FOR_EVER),
    "receive": lambda s: s.receive("a", timeout=FOR_EVER),
    "acquire": lambda s: s.group("dp").acquire(4 * MiB, timeout=FOR_EVER),
    "reserve": lambda s: s.group("dp").reserve(4 * MiB, timeout=FOR_EVER),
    "resume": lambda s: suspended(s).resume(FOR_EVER),
    "group's claim": lambda s: s.group("dp").claim(4 * MiB, FOR_EVER),
}


def assert_holds_nothing(daemon):
    wait_until(lambda: daemon.pool()["leased_bytes"] == 7 * MiB)
    with Control(daemon) as control:
        wait_until(lambda: not control.list("waiters"))


@pytest.mark.parametrize("name", WAITS)
def test_closing_a_session_ends_each_of_its_waits(daemon, session, in_a_wait, name):
    waiting = in_a_wait(functools.partial(WAITS[name], session))
    session.close()
    with pytest.raises(commpool.FailedPrecondition, match="is closed"):
        waiting.result(SOON)
    assert_holds_nothing(daemon)


@pytest.mark.parametrize("how", ["close", "abandon"])
def test_closing_a_group_ends_its_wait_and_those_behind_it(daemon, session, in_a_wait, how):
    group = session.group("dp")
    acquire = functools.partial(group.acquire, 4 * MiB, timeout=FOR_EVER)
    waits = [in_a_wait(acquire)]
    other = in_a_wait(functools.partial(WAITS["claim"], session))
    with ThreadPoolExecutor(3) as threads:
        waits += [threads.submit(acquire) for _ in range(3)]
        getattr(group, how)()
    for waiting in waits:
        with pytest.raises(commpool.FailedPrecondition, match="is closed"):
            waiting.result(SOON)
    assert not other.done()


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_closing_one_side_of_a_hand_off_ends_its_wait(session, side):
    with ThreadPoolExecutor(1) as thread:
        receiving = thread.submit(session.receive, "a", timeout=FOR_EVER)
        sender = session.send("a", bucket_bytes=4096, timeout=FOR_EVER)
        receiver = receiving.result()
        waiting = thread.submit(sender.finish if side == "sender" else receiver.next)
        with pytest.raises(TimeoutError):
            waiting.result(0.3)
        (sender if side == "sender" else receiver).close()
        with pytest.raises(commpool.FailedPrecondition, match="is closed"):
            waiting.result(SOON)


def test_a_claim_that_asyncio_gave_up_on_goes_with_its_session(daemon):
    async def main():
        with commpool.connect(daemon.dir) as session, pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(WAITS["claim"], session), 0.2)

    asyncio.run(main())
    assert_holds_nothing(daemon)


def test_calls_beside_a_groups_wait_keep_their_own_deadlines(session, in_a_wait):
    group = session.group("dp")
    waiting = in_a_wait(lambda: group.acquire(4 * MiB, timeout=FOR_EVER))
    assert group.stats().plan == ()
    with pytest.raises(commpool.Timeout, match=r"another thread's call .* waiting for room"):
        group.acquire(4 * MiB, timeout=0.1)
    with pytest.raises(commpool.OutOfMemory, match=r"cannot lease 4\.0 MiB"):
        group.reserve(4 * MiB)
    assert not waiting.done()


def echo(_round, mine, _timeout):
    return [mine, mine]


GROUP_WAITS = {
    "claim": lambda _, group: group.claim(4 * MiB, FOR_EVER),
    "turn": lambda session, group: session.turn(group, extra=4 * MiB).take(FOR_EVER),
}


@pytest.mark.parametrize("ranks", [{}, {"size": 2, "exchange": echo}], ids=["one", "two"])
@pytest.mark.parametrize("name", GROUP_WAITS)
def test_a_group_goes_on_with_its_steps_while_it_waits_for_other_room(
    session, in_a_wait, name, ranks
):
    group = session.group("dp", **ranks)
    group.reserve(MiB)
    waiting = in_a_wait(lambda: GROUP_WAITS[name](session, group))
    for _ in range(3):
        group.acquire(MiB).release()
        group.mark_step()
    group.resume()
    assert (group.stats().steps, group.stats().live_bytes) == (3, 0)
    group.trim()
    assert not waiting.done()
    group.abandon()
    with pytest.raises(commpool.FailedPrecondition, match="is closed"):
        waiting.result(SOON)


def test_a_call_that_needs_the_ranks_keeps_its_deadline_behind_their_wait(session, in_a_wait):
    group = session.group("dp", size=2, exchange=echo)
    in_a_wait(lambda: group.claim(4 * MiB, FOR_EVER))
    with pytest.raises(commpool.Timeout, match=r"waited 0.1 s .* waiting for room"):
        group.reserve(4096, timeout=0.1)
    with pytest.raises(commpool.OutOfMemory, match="another thread is waiting for room"):
        session.turn(group).release()


def test_a_turn_keeps_its_deadline_behind_its_groups_wait(session, in_a_wait):
    group = session.group("dp", size=2, exchange=other_node)
    turn = session.turn(group)
    turn.take()
    in_a_wait(lambda: group.acquire(4 * MiB, timeout=FOR_EVER))
    with pytest.raises(commpool.Timeout, match="another thread's call on group dp"):
        turn.release(0.1)


GROWTHS = {
    "acquire": lambda group, size: group.acquire(size, timeout=FOR_EVER),
    "reserve": lambda group, size: group.reserve(size, timeout=FOR_EVER),
}


def other_node(_round, mine, _timeout):
    """A vote ends with the id of its rank's daemon."""
    return [mine, mine[:-8] + bytes([255] * 8)]


@pytest.mark.parametrize("ranks", [{}, {"size": 2, "exchange": other_node}], ids=["one", "two"])
@pytest.mark.parametrize("name", GROWTHS)
def test_a_groups_wait_for_a_slab_holds_up_no_call_that_needs_no_room(roomy, name, ranks):
    session, hog, in_a_wait = roomy
    group = session.group("dp", **ranks)
    waiting = in_a_wait(lambda: GROWTHS[name](group, 12 * MiB))
    group.mark_step()
    group.trim()
    assert not waiting.done()
    hog.release()
    _kept = waiting.result(SOON)
    assert group.stats().reserved_bytes == 12 * MiB


@pytest.mark.parametrize("name", GROWTHS)
def test_the_slab_that_a_waiter_would_trade_serves_other_threads_meanwhile(roomy, name):
    session, hog, in_a_wait = roomy
    group = session.group("dp")
    group.acquire(2 * MiB).release()
    waiting = in_a_wait(lambda: GROWTHS[name](group, 12 * MiB))
    with group.acquire(2 * MiB) as small:
        memoryview(small)[:4] = b"mine"
        hog.release()
        _kept = waiting.result(SOON)
        assert (bytes(memoryview(small)[:4]), group.stats().reserved_bytes) == (b"mine", 14 * MiB)


def test_a_group_can_be_suspended_while_another_thread_waits_to_grow_it(roomy):
    session, hog, in_a_wait = roomy
    group = session.group("dp")
    waiting = in_a_wait(lambda: group.acquire(12 * MiB, timeout=FOR_EVER))
    session.turn(group).release()
    hog.release()
    with pytest.raises(commpool.FailedPrecondition, match="is suspended"):
        waiting.result(SOON)
    session.claim(16 * MiB).release()


def test_a_group_serves_other_threads_while_one_waits_for_the_daemon(start_daemon):
    daemon = start_daemon()
    with commpool.connect(daemon.dir) as session, ThreadPoolExecutor(1) as thread:
        group = session.group("dp")
        group.reserve(MiB)
        with daemon.away():
            waiting = thread.submit(group.acquire, 2 * MiB, timeout=FOR_EVER)
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
            group.acquire(MiB).release()
        assert waiting.result(SOON).size == 2 * MiB


@pytest.fixture
def roomy(start_daemon):
    """A session, a claim on half of its pool of 16 MiB, and a function that acts as `in_a_wait`."""
    daemon = start_daemon("--host-limit", "16MiB")

    def start(call):
        future = threads.submit(call)
        wait_until(daemon.waiters)
        return future

    with (
        ThreadPoolExecutor(2) as threads,
        commpool.connect(daemon.dir) as session,
        commpool.connect(daemon.dir) as other,
    ):
        yield session, other.claim(8 * MiB), start


def test_a_region_serves_other_threads_while_one_waits_to_grow_it(roomy):
    session, hog, in_a_wait = roomy
    region = session.region("kv", keep=False)
    first = region.allocate(1000)
    waiting = in_a_wait(lambda: region.allocate(10 * MiB, timeout=FOR_EVER))
    second = region.allocate(1000)
    region.resume()
    with pytest.raises(commpool.OutOfMemory, match="cannot claim"):
        region.allocate(10 * MiB)
    with pytest.raises(commpool.Timeout, match=r"timed out waiting for 10\.0 MiB"):
        region.allocate(10 * MiB, timeout=0.1)
    with pytest.raises(commpool.OutOfMemory, match="more than the pool's limit"):
        region.allocate(16 * MiB, timeout=FOR_EVER)
    hog.release()
    starts = [buffer.address for buffer in (first, second, waiting.result(SOON))]
    assert starts == [first.address + offset for offset in (0, 1024, 2048)]


def test_a_region_that_waits_to_grow_gets_the_room_that_another_thread_frees_in_it(roomy):
    session, _, in_a_wait = roomy
    region = session.region("kv")
    old = region.allocate(6 * MiB)
    waiting = in_a_wait(lambda: region.allocate(6 * MiB, timeout=FOR_EVER))
    old.release()
    new = waiting.result(SOON)
    assert (new.size, region.stats().size_bytes) == (6 * MiB, 6 * MiB)


def test_a_region_can_be_suspended_while_another_thread_waits_to_grow_it(roomy):
    session, _, in_a_wait = roomy
    region = session.region("kv", keep=False)
    old = region.allocate(6 * MiB)
    waiting = in_a_wait(lambda: region.allocate(6 * MiB, timeout=FOR_EVER))
    region.suspend()
    with pytest.raises(commpool.FailedPrecondition, match="is suspended"):
        waiting.result(SOON)
    old.release()


def test_a_turns_parts_serve_other_threads_while_it_waits_to_be_taken(roomy):
    session, hog, in_a_wait = roomy
    weights, cache = session.region("weights"), session.region("cache", keep=False)
    kept = [weights.allocate(1000), cache.allocate(6 * MiB)]
    cache.suspend()
    hog.resize(12 * MiB)
    turn = session.turn(weights, cache)
    taking = in_a_wait(lambda: turn.take(FOR_EVER))
    kept.append(weights.allocate(1000))
    cache.suspend()
    with pytest.raises(commpool.FailedPrecondition, match="is suspended"):
        cache.allocate(1000)
    with pytest.raises(commpool.FailedPrecondition, match="call on this turn is in progress"):
        turn.release()
    with pytest.raises(commpool.OutOfMemory, match="another thread is waiting for room"):
        cache.resume()
    with pytest.raises(commpool.Timeout, match=r"waited 0\.\d+ s .* region cache"):
        cache.resume(0.1)
    threading.Timer(0.2, hog.release).start()
    kept.append(cache.allocate(1000, timeout=FOR_EVER))
    taking.result(SOON)
    assert cache.stats().resident_bytes == 8 * MiB


def test_a_claim_refuses_a_second_resize_without_waiting(roomy):
    session, hog, in_a_wait = roomy
    claim = session.claim(2 * MiB)
    growing = in_a_wait(lambda: claim.resize(12 * MiB, FOR_EVER))
    with pytest.raises(commpool.FailedPrecondition, match="call on the claim is in progress"):
        claim.resize(3 * MiB, FOR_EVER)
    assert not claim.revoked
    hog.release()
    growing.result(SOON)


def test_a_region_keeps_to_its_timeout_while_the_daemon_is_away(start_daemon):
    daemon = start_daemon("--lease-ttl", f"{FOR_EVER}s")
    with commpool.connect(daemon.dir) as session:
        region = session.region("kv")
        with daemon.away(), pytest.raises(commpool.Unavailable, match="to come back"):
            region.allocate(MiB, timeout=0.2)


def test_abandoning_a_group_does_not_wait_for_its_exchange(daemon, session):
    inside, go_on = threading.Event(), threading.Event()

    def exchange(round, mine, _timeout):
        if round == 2:
            inside.set()
            assert go_on.wait(SOON)
        return [mine, mine]

    group = session.group("dp", size=2, check=True, exchange=exchange)
    group.acquire(4096).release()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(group.mark_step)
        assert inside.wait(SOON)
        group.abandon()
        go_on.set()
    assert_holds_nothing(daemon)


class Preempted(Exception):
    pass


@contextlib.contextmanager
def signalled_soon(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, before)


def preempt():
    raise Preempted


@pytest.mark.parametrize("name", WAITS)
def test_what_a_signal_handler_raises_comes_out_as_itself(daemon, session, name):
    with signalled_soon(preempt), pytest.raises(Preempted):
        WAITS[name](session)
    wait_until(lambda: daemon.waiters() == [])
    if name != "resume":  # Its group was suspended beside a claim.
        assert_holds_nothing(daemon)


@pytest.mark.parametrize("name", WAITS)
def test_a_signal_handler_may_close_the_session_and_exit(daemon, session, name):
    with signalled_soon(lambda: (session.close(), sys.exit(7))), pytest.raises(SystemExit):
        WAITS[name](session)
    assert_holds_nothing(daemon)


def test_a_signal_ends_a_wait_behind_another_thread(session, in_a_wait):
    group = session.group("dp")
    in_a_wait(lambda: group.acquire(4 * MiB, timeout=FOR_EVER))
    with signalled_soon(preempt), pytest.raises(Preempted):
        group.acquire(4 * MiB, timeout=FOR_EVER)


def test_a_signal_ends_a_call_to_a_stopped_daemon(daemon, session):
    with stopped(daemon.pid), signalled_soon(preempt), pytest.raises(Preempted):
        session.claim(1)


def test_a_signal_in_an_exchange_comes_out_as_itself(session):
    def exchange(round, mine, _timeout):
        threading.Event().wait(round and SOON)
        return [mine, mine]

    group = session.group("dp", size=2, check=True, exchange=exchange)
    with signalled_soon(preempt), pytest.raises(Preempted):
        group.mark_step()


def test_a_rank_that_is_interrupted_tells_the_others(session):
    votes = []

    def exchange(_round, mine, _timeout):
        votes.append(mine)
        return [mine, mine]

    group = session.group("dp", size=2, exchange=exchange)
    with signalled_soon(preempt), pytest.raises(Preempted):
        group.claim(2 * MiB, FOR_EVER)
    assert len(votes) == 3  # To open, to begin, and to say that it has failed.


def test_giving_back_any_amount_goes_on_while_the_daemon_is_stopped(daemon):
    session = commpool.connect(daemon.dir)
    groups = [session.group(str(number)) for number in range(50)]
    held = [group.acquire(1) for group in groups]
    held += [session.create(str(number), 1) for number in range(50)]
    held += [session.claim(1) for _ in range(100)]
    with stopped(daemon.pid), ThreadPoolExecutor(1) as thread:
        thread.submit(session.close).result(SOON)
    assert_holds_nothing(daemon)


EXITS = {
    "in an exchange": """
def exchange(round, mine, timeout):
    time.sleep(0.0005)
    return [mine, mine]
group = session.group("dp", size=2, check=True, exchange=exchange)
work = lambda: group.acquire(4096).release()
""",
    "in a wait": "work = lambda: session.claim(4 << 20, timeout=0.001)",
    "in a group's wait": "work = lambda: session.group('dp').reserve(4 << 20, timeout=3600)",
    "dropping views": "work = lambda: memoryview(session.create('a', 1))",
    "dropping groups": "work = lambda: session.group('dp').acquire(1)",
}


@pytest.mark.parametrize("name", EXITS)
def test_a_process_may_exit_while_its_daemon_threads_are_in_the_library(daemon, name):
    script = f"""
import contextlib, threading, time, commpool
session = commpool.connect()
{EXITS[name]}
def loop():
    while True:
        with contextlib.suppress(commpool.Error):
            work()
for _ in range(2):
    threading.Thread(target=loop, daemon=True).start()
time.sleep(0.05)
"""
    for _ in range(5):
        done = subprocess.run(
            [sys.executable, "-c", script], env=daemon.env, capture_output=True, timeout=SOON
        )
        assert (done.returncode, done.stderr) == (0, b"")

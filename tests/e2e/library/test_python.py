"""The commpool package, without torch."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import commpool
from harness import BUILD, MiB, run, wait_until

LIBRARY = BUILD / "lib" / "libcommpool.so"


def leased(daemon):
    return daemon.pool()["leased_bytes"]


def test_operators_see_the_lease_until_the_session_closes(daemon):
    with commpool.connect(daemon.dir) as session:
        buffer = session.group("dp", device="cpu", job="llama", rank=1, size=4).acquire(MiB)
        memoryview(buffer)[0] = 1
        (lease,) = daemon.leases()
        assert (lease["group"], lease["job"], lease["size_bytes"]) == ("dp", "llama", MiB)
        assert [holder["pid"] for holder in lease["holders"]] == [os.getpid()]
    assert buffer.released
    assert daemon.leases() == []
    with pytest.raises(commpool.FailedPrecondition, match="session is closed"):
        session.group("late")


@pytest.mark.parametrize(
    ("of_session", "of_call", "shown"),
    [(None, None, "variable"), ("session", None, "session"), ("session", "call", "call")],
)
def test_every_lease_has_its_calls_job_or_else_its_sessions(
    daemon, monkeypatch, of_session, of_call, shown
):
    monkeypatch.setenv("COMMPOOL_JOB", "variable")
    with commpool.connect(daemon.dir, job=of_session) as session:
        held = [
            session.claim(MiB, job=of_call),
            session.group("g", job=of_call).acquire(MiB),
            session.turn(extra=MiB, job=of_call).take(),
            region := session.region("r", job=of_call),
            region.allocate(MiB),
        ]
        jobs = [lease["job"] for lease in daemon.leases()]
        assert (len(jobs) >= len(held) - 1, set(jobs)) == (True, {shown})


@pytest.mark.parametrize("view_of", [memoryview, numpy.from_dlpack])
def test_a_view_holds_its_buffer_past_release_and_close(daemon, view_of):
    with commpool.connect(daemon.dir) as session:
        group = session.group("g", poison=True)
        with group.acquire(MiB) as buffer:
            view = view_of(buffer)
            view[-1] = 7
        buffer.release()
        with pytest.raises(commpool.FailedPrecondition, match="released"):
            view_of(buffer)
        assert group.acquire(MiB).slab != buffer.slab
    assert (view[-1], len(view), leased(daemon)) == (7, MiB, MiB)
    del view
    assert leased(daemon) == 0


def a_claim(session):
    claim = session.claim(MiB)
    return lambda timeout: claim.resize(7 * MiB, timeout), claim.release


def a_groups_claim(session):
    claim = session.group("g").claim(MiB)
    return lambda timeout: claim.resize(7 * MiB, timeout), claim.release


def a_turn(session):
    region = session.region("r", keep=False)
    turn = session.turn(region, extra=MiB)
    turn.take()
    return lambda _: turn.release(-1), turn.close


def a_hand_off(session):
    with ThreadPoolExecutor(1) as thread:
        receiving = thread.submit(session.receive, "h")
        sender = session.send("h", bucket_bytes=MiB)
        receiver = receiving.result()
    return lambda _: sender.next(2 * MiB), lambda: (receiver.close(), sender.close())


@pytest.fixture
def crowded(start_daemon):
    """A daemon with 8 MiB, of which another session holds 2."""
    daemon = start_daemon("--host-limit", "8MiB")
    with commpool.connect(daemon.dir) as other, other.claim(2 * MiB):
        yield daemon


@pytest.mark.parametrize("make", [a_claim, a_groups_claim, a_turn, a_hand_off])
def test_room_goes_back_though_a_traceback_has_the_handle(crowded, make):
    with commpool.connect(crowded.dir) as session:
        fail, end = make(session)
        with pytest.raises(commpool.Error) as raised:
            fail(None)
        end()
        wait_until(lambda: leased(crowded) == 2 * MiB)
        assert raised.value.__traceback__


@pytest.mark.parametrize("make", [a_claim, a_groups_claim, a_turn, a_hand_off])
def test_closing_a_session_gives_back_all_that_it_has_made(crowded, make):
    with commpool.connect(crowded.dir) as session:
        _still_referred_to = make(session)
        assert leased(crowded) > 2 * MiB
    wait_until(lambda: leased(crowded) == 2 * MiB)


def test_a_session_disconnects_though_a_traceback_has_its_handle(daemon):
    before = daemon.fds()
    with pytest.raises(commpool.NotFound) as raised, commpool.connect(daemon.dir) as session:
        session.open("nothing")
    wait_until(lambda: daemon.fds() == before)
    assert raised.value.__traceback__


@pytest.mark.parametrize("make", [a_claim, a_groups_claim])
def test_room_is_back_when_release_returns_though_another_thread_was_waiting(crowded, make):
    with (
        commpool.connect(crowded.dir) as session,
        commpool.connect(crowded.dir) as next_one,
        ThreadPoolExecutor(1) as thread,
    ):
        grow, release = make(session)
        waiting = thread.submit(grow, 3600)
        wait_until(crowded.waiters)
        release()
        next_one.claim(6 * MiB).release()
        with pytest.raises(commpool.FailedPrecondition):
            waiting.result(30)


def test_a_signal_handler_may_release_the_claim_that_is_waiting(crowded):
    def interrupt():
        wait_until(crowded.waiters)
        os.kill(os.getpid(), signal.SIGUSR1)

    with commpool.connect(crowded.dir) as session, ThreadPoolExecutor(1) as thread:
        claim = session.claim(MiB)
        before = signal.signal(signal.SIGUSR1, lambda *_: claim.release())
        try:
            thread.submit(interrupt)
            with pytest.raises(commpool.FailedPrecondition):
                claim.resize(7 * MiB, 60)
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert (leased(crowded), claim.revoked) == (2 * MiB, False)
        with pytest.raises(commpool.FailedPrecondition, match="released"):
            claim.resize(MiB)


def test_a_capsule_that_nobody_takes_lets_go(session):
    group = session.group("g")
    capsule = group.acquire(100).__dlpack__()
    assert group.stats().live_bytes == 100
    del capsule
    assert group.stats().live_bytes == 0


@pytest.mark.parametrize("size", [0, -1, 1 << 63, (1 << 64) - 1, 1 << 64, 1 << 200])
def test_an_impossible_size_is_refused(daemon, session, size):
    with pytest.raises(commpool.InvalidArgument, match=str(size)):
        session.group("g").acquire(size)
    assert daemon.leases() == []


@pytest.mark.parametrize(
    "options",
    [
        *({"name": name} for name in ("", "n" * 257, "a\0b", "\ud800")),
        {"device": "tpu:0"},
        {"size": 0},
        {"rank": 1 << 40},
        {"registration": "global"},
        {"timeout": -1},
    ],
    ids=ascii,
)
def test_bad_options_are_refused(session, options):
    with pytest.raises(commpool.InvalidArgument):
        session.group(**{"name": "g"} | options)


def test_a_broken_exchange_is_the_cause_of_the_error(session):
    with pytest.raises(commpool.Unavailable, match="exchange") as raised:
        session.group("g", size=2, exchange=lambda *_: 1 / 0)
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("kind", ["loose", "planned", "reserved"])
def test_a_revoked_slab_gives_no_new_buffers_and_goes_back_once_empty(daemon, session, kind):
    group = session.group("g")
    if kind == "reserved":
        group.reserve(MiB)
    if kind == "planned":
        with group.acquire(512), group.acquire(512):
            pass
        group.mark_step()
    held = group.acquire(512)
    memoryview(held)[0] = 9
    (lease,) = daemon.leases()
    daemon.grpcurl("RevokeLease", {"id": lease["id"]})
    wait_until(lambda: group.acquire(512).slab != held.slab)
    assert memoryview(held)[0] == 9
    assert daemon.leases()[0]["state"] == "LEASE_STATE_REVOKED"
    held.release()
    group.mark_step()
    assert lease["id"] not in [lease["id"] for lease in daemon.leases()]


def test_a_killed_trainers_hold_ends_though_its_forked_child_lives_on(daemon):
    script = """
import commpool, os, sys
group = commpool.connect().group("trainer")
buffer = group.acquire(8 << 20)
memoryview(buffer)[0] = 1
if os.fork() == 0:
    print(os.getpid(), flush=True)
sys.stdin.read()
"""
    before = daemon.fds()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=daemon.env, **pipes) as trainer:
        child = Path("/proc", trainer.stdout.readline().decode().strip())
        assert "memfd:commpool" in Path(f"/proc/{trainer.pid}/maps").read_text()
        assert leased(daemon) == 8 * MiB
        trainer.send_signal(signal.SIGKILL)
        wait_until(lambda: daemon.leases() == [])
        wait_until(lambda: daemon.fds() == before)
        assert "python" in (child / "maps").read_text()
        assert "memfd:commpool" not in (child / "maps").read_text()
        inherited = [os.readlink(fd) for fd in (child / "fd").iterdir()]
        assert not [fd for fd in inherited if re.search("memfd:commpool|socket:", fd)]
    assert daemon.pool()["idle_bytes"] == 0


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize(
    ("end", "ending"),
    [("", "exited"), ("sys.exit()", "exited"), ("sys.exit(3)", "died"), ("1 / 0", "died")],
)
def test_a_child_of_multiprocessing_dies_only_if_it_fails(daemon, start, end, ending):
    child = f"import commpool, sys; commpool.connect().claim(4096); {end}"
    script = f"""
import multiprocessing
child = multiprocessing.get_context({start!r}).Process(target=exec, args=({child!r}, {{}}))
child.start()
child.join()
"""
    run(sys.executable, "-c", script, env=daemon.env)
    wait_until(lambda: "is released" in daemon.log())
    assert f"is released: its holder {ending}" in daemon.log()


def test_a_stopped_holder_comes_back_to_its_data(start_daemon):
    daemon = start_daemon("--lease-ttl", "300ms")
    script = """
import commpool, os, signal, sys
group = commpool.connect().group("trainer")
view = memoryview(group.acquire(4096))
view[:] = b"x" * 4096
os.kill(os.getpid(), signal.SIGSTOP)
sys.stdin.read()
assert view == b"x" * 4096
group.acquire(1 << 20)
"""

    def states():
        return [lease["state"] for lease in daemon.leases()]

    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, env=daemon.env, stdin=subprocess.PIPE) as trainer:
        try:
            wait_until(lambda: states() == ["LEASE_STATE_EXPIRED"])
        finally:
            trainer.send_signal(signal.SIGCONT)
        wait_until(lambda: states() == ["LEASE_STATE_ACTIVE"])
    assert trainer.returncode == 0


def test_the_library_needs_only_the_c_and_cpp_runtimes():
    needed = re.findall(r"\(NEEDED\).*\[(.*?)\.so", run("readelf", "-d", LIBRARY).stdout)
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libstdc++", "libgcc_s", "ld-linux-x86-64"}


def test_the_package_imports_neither_torch_nor_grpcio():
    modules = run(sys.executable, "-c", "import commpool, sys; print(*sys.modules)").stdout.split()
    assert "commpool" in modules
    assert not {"torch", "grpc", "google.protobuf"} & set(modules)


@pytest.mark.parametrize("imports", ["grpc, commpool", "commpool, grpc"])
def test_it_works_in_a_process_that_uses_grpcio(daemon, imports):
    script = f"""
import sys, {imports}
held = commpool.connect().group("beside-grpcio").acquire(1 << 20)
with grpc.insecure_channel(sys.argv[1]) as channel:
    assert b"beside-grpcio" in channel.unary_unary("/commpool.v1.Allocator/ListLeases")(b"")
memoryview(held)[0] = 1
"""
    done = run(sys.executable, "-c", script, daemon.address, env=daemon.env)
    assert done.returncode == 0, done.stderr

"""No stall spreads. Each test shows that another's call ends while the stall still lasts."""

import contextlib
import os
import select
import signal
import subprocess
import time

import pytest

import commpool
import gates
from client_process import Client
from harness import KiB, MiB, find_grpcurl, refused, stopped, wait_until
from raw_session import Holder, Session, group

pytestmark = pytest.mark.alone

# The size of the slabs that block.
STUCK = 12 * KiB


def serves_others(daemon):
    """A slab is created, granted and freed, and an operator sees it go."""
    before = daemon.pool()["idle_bytes"]
    with Session(daemon.client_socket) as other:
        other.release(other.lease(8 * KiB), unclean=True)
    wait_until(lambda: daemon.pool()["idle_bytes"] <= before)


def threads_of(daemon):
    return len(os.listdir(f"/proc/{daemon.pid}/task"))


@pytest.mark.parametrize("count", [1, 100])
def test_blocked_creates_delay_nobody_else(start_daemon, count):
    daemon = start_daemon(env=gates.ENV)
    with Session(daemon.client_socket) as session:
        with gates.shut(daemon, "create", STUCK) as blocked:
            for _ in range(count):
                session.ask(STUCK)
            wait_until(lambda: blocked() == count)
            serves_others(daemon)
            assert session.lease(MiB).size == MiB  # Not even their own session.
        assert [session.grant().size for _ in range(count)] == count * [STUCK]
        wait_until(lambda: threads_of(daemon) < 50)


@pytest.mark.parametrize("count", [1, 100])
def test_blocked_frees_delay_nobody_else(start_daemon, count):
    daemon = start_daemon("--warm-for", "0", env=gates.ENV)
    with Session(daemon.client_socket) as session:
        with gates.shut(daemon, "free", STUCK) as blocked:
            for slab in [session.lease(STUCK) for _ in range(count)]:
                session.release(slab)
            wait_until(lambda: blocked() == count)
            serves_others(daemon)
            assert daemon.pool()["idle_bytes"] == count * STUCK
        wait_until(lambda: daemon.pool()["idle_bytes"] == 0 and daemon.slab_fds() == [])
        wait_until(lambda: threads_of(daemon) < 50)


def test_request_that_comes_behind_a_burst_of_blocked_creates_is_served(start_daemon):
    daemon = start_daemon(env=gates.ENV)
    with Session(daemon.client_socket) as session, gates.shut(daemon, "create", STUCK):
        for _ in range(50):
            session.ask(STUCK)
        assert session.lease(MiB).size == MiB


def test_in_a_nearly_full_pool_a_blocked_free_delays_only_who_needs_its_bytes(start_daemon):
    daemon = start_daemon("--host-limit", "8M", "--warm-for", "10m", env=gates.ENV)
    path = daemon.client_socket
    with Session(path) as first, Session(path) as needy, Session(path) as modest:
        with gates.shut(daemon, "free", 5 * MiB) as blocked:
            stuck, warm = first.lease(5 * MiB), first.lease(3 * MiB)
            first.release(warm)
            first.release(stuck, unclean=True)
            wait_until(blocked)
            # The blocked free would make room for this one, but so does the warm slab.
            slab = modest.lease(2 * MiB)
            needy.ask(4 * MiB)
            assert needy.revoked() == []
            assert modest.lease(MiB).size == MiB
            modest.release(slab)
            pool = daemon.pool()
            assert pool["leased_bytes"] + pool["idle_bytes"] <= 8 * MiB
            assert not select.select([needy.socket], [], [], 0)[0]
        assert needy.grant().size == 4 * MiB


def test_in_a_nearly_full_pool_a_blocked_create_keeps_only_its_own_bytes(start_daemon):
    daemon = start_daemon("--host-limit", "8M", "--warm-for", "0", env=gates.ENV)
    with Holder(daemon.client_socket) as doomed, Session(daemon.client_socket) as other:
        with gates.shut(daemon, "create", 6 * MiB) as blocked:
            doomed.ask(6 * MiB)
            wait_until(blocked)
            other.release(other.lease(2 * MiB))
            doomed.kill()
            wait_until(lambda: daemon.pool()["leased_bytes"] == 0)
            other.release(other.lease(2 * MiB))
            other.ask(8 * MiB)
            assert other.revoked() == []  # The slab may yet come to exist, so this one waits.
        assert other.grant().size == 8 * MiB
        assert len(daemon.slab_fds()) == 1


def test_it_exits_with_a_create_and_a_free_blocked_and_the_next_daemon_takes_over(start_daemon):
    daemon = start_daemon("--warm-for", "0", env=gates.ENV)
    with Session(daemon.client_socket) as session:
        kept, slab = session.lease(MiB), session.lease(STUCK)
        with (
            gates.shut(daemon, "create", STUCK) as creates,
            gates.shut(daemon, "free", STUCK) as frees,
        ):
            session.ask(STUCK)
            session.send(release_slabs={"slabs": [{"lease_id": slab.id}]})
            wait_until(lambda: creates() and frees())
            daemon.restart(signal.SIGTERM)
            assert list(daemon.states()) == [kept.id]


def churn(daemon, count):
    """Causes twice this many events and debug lines, of hundreds of bytes each."""
    with Session(daemon.client_socket) as session:
        for _ in range(count):
            session.release(session.lease(1, group=group("g" * 256, job="j" * 256)))


def test_log_that_nobody_reads_delays_nobody_and_the_daemon_still_exits(daemon):
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb") as log:
        daemon.end()
        daemon.start("--log-level", "debug", stderr=log)
        churn(daemon, 3000)  # More than the pipe and the daemon's queue hold together.
        assert not select.select([], [log], [], 0)[1], "the pipe is not full"
        serves_others(daemon)
        daemon.end(signal.SIGTERM)


def test_it_exits_under_a_stopped_watcher_and_a_client_that_never_reads(daemon):
    command = [find_grpcurl(), "-plaintext", daemon.address, "commpool.v1.Allocator/WatchEvents"]
    with contextlib.ExitStack() as stack:
        watcher = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(watcher.kill)
        wait_until(lambda: churn(daemon, 1) or select.select([watcher.stdout], [], [], 0)[0], 30)
        stack.enter_context(stopped(watcher.pid))
        churn(daemon, 2000)

        deaf = Session(daemon.client_socket)
        stack.enter_context(deaf.socket)
        while select.select([], [deaf.socket], [], 0.5)[1]:
            deaf.send(heartbeat={})
        serves_others(daemon)
        daemon.end(signal.SIGTERM)


def test_daemon_stopped_for_three_ttls_expires_no_holder_name_or_waiter(start_daemon):
    daemon = start_daemon("--lease-ttl", "2s")
    with commpool.connect(daemon.dir) as session, Session(daemon.client_socket) as silent:
        kept = [session.group("dp").acquire(MiB), session.claim(MiB)]
        with session.create("weights", MiB, ttl=4) as buffer:
            buffer.publish()
        silent.lease(MiB)
        silent.send(open_buffer={"pool": "host", "name": b"late", "timeout_ms": 4000})
        assert silent.revoked() == []
        with daemon.away(signal.SIGSTOP):
            time.sleep(6)  # The stall is what is tested.
        assert silent.revoked() == []
        kept += [session.open("weights"), session.create("late", 1)]
        kept[-1].publish()
        assert silent.grant().fd is not None
        daemon.end(signal.SIGTERM)
    assert "expired" not in daemon.log()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "stopped"])
def test_ctrl_c_ends_a_wait_for_a_daemon_that_is_away(start_daemon, how):
    daemon = start_daemon("--host-limit", "1M")
    with Client(daemon) as client, commpool.connect(daemon.dir) as other:
        with other.claim(MiB):
            client.begin("session.claim(1, timeout=600)")
            wait_until(lambda: daemon.pool()["waiter_count"])
            with daemon.away(how):
                client.process.send_signal(signal.SIGINT)
                with refused("KeyboardInterrupt"):
                    client.result()
        client(f"session.claim({MiB}, timeout=10)")

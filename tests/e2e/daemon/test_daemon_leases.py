"""What only real processes and fds can show of leases. lease_table_test.cc has the rules."""

import mmap
import os
import signal
import socket
import sys
import time

import pytest

from harness import BUILD, MiB, refused, run, wait_until
from raw_session import Holder, Request, Session, group


def read(session, slab, size):
    return os.pread(slab.fd, size, 0)


def write(session, slab, data):
    os.pwrite(slab.fd, data, 0)


def close_socket(session):
    session.socket.close()


def fork_child(session):
    """Starts a child that keeps the socket open for up to a minute, and returns its pid."""
    if (pid := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    return pid


def test_release_frees_the_bytes_before_its_reply(start_daemon):
    daemon = start_daemon("--host-limit", "80M")
    with Session(daemon.client_socket) as session:
        for size in (60 * MiB, 70 * MiB, 80 * MiB):
            slab = session.lease(size)
            mmap.mmap(slab.fd, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE).close()
            session.close_fd(slab)  # The daemon's close is now the last, and slow.
            session.release(slab, unclean=True)
        assert daemon.pool()["leased_bytes"] == 0


@pytest.mark.parametrize("warm_for", ["0", "200ms"])
def test_idle_daemon_comes_to_hold_nothing(start_daemon, warm_for):
    daemon = start_daemon("--warm-for", warm_for)
    before = daemon.fds()
    with Session(daemon.client_socket) as session:
        session.release(session.lease(MiB))
    wait_until(lambda: daemon.fds() == before)
    wait_until(lambda: daemon.pool()["idle_bytes"] == 0)


def test_stopped_holder_keeps_its_bytes_past_the_ttl_and_comes_back(start_daemon):
    daemon = start_daemon("--host-limit", "1M", "--lease-ttl", "1s")
    with Holder(daemon.client_socket) as holder, Session(daemon.client_socket) as other:
        slab = holder.lease(MiB)
        holder.do(write, slab, b"kept")
        holder.signal(signal.SIGSTOP)
        wait_until(lambda: daemon.states() == {slab.id: "EXPIRED"})
        with refused("OUT_OF_MEMORY", f"pid {holder.pid}"):
            other.lease(1)
        holder.signal(signal.SIGCONT)
        wait_until(lambda: holder.revoked() == [] and daemon.states() == {slab.id: "ACTIVE"})
        assert holder.do(read, slab, 4) == b"kept"


def test_closed_socket_fences_the_lease_until_the_process_dies(daemon):
    with Holder(daemon.client_socket) as holder:
        slab = holder.lease(MiB)
        holder.do(close_socket)
        wait_until(lambda: daemon.states() == {slab.id: "EXPIRED"})
        assert daemon.pool()["leased_bytes"] == MiB
        holder.kill()
        wait_until(lambda: daemon.leases() == [])


def test_goodbye_counts_even_if_the_client_closes_with_replies_unread(daemon):
    with Session(daemon.client_socket) as session:
        session.lease(MiB)
        session.send(heartbeat={})
        session.socket.recv(1, socket.MSG_PEEK)  # The reply has come, and stays unread.
        daemon.process.send_signal(signal.SIGSTOP)
        session.send(goodbye={})
        session.socket.close()
        daemon.process.send_signal(signal.SIGCONT)
        wait_until(lambda: daemon.leases() == [])


@pytest.mark.parametrize(
    "lacks",
    ["", "SO_PEERPIDFD", "SO_PEERPIDFD pidfd_open", "SO_PEERPIDFD pidfd_open SO_PEERCRED"],
)
def test_death_ends_the_hold_though_a_forked_child_keeps_the_socket(start_daemon, lacks):
    env = {
        "LD_PRELOAD": str(BUILD / "tests" / "lib" / "libcommpool_limited_kernel.so"),
        "COMMPOOL_KERNEL_LACKS": lacks,
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    daemon = start_daemon(env=env)
    before = daemon.fds()
    with Holder(daemon.client_socket) as holder:
        holder.lease(MiB)
        assert daemon.leases()[0]["holders"] == [{"pid": holder.pid}]
        assert any("pidfd" in fd for fd in daemon.fds()) == ("pidfd_open" not in lacks)
        child = holder.do(fork_child)
        try:
            holder.kill()
            wait_until(lambda: daemon.fds() == before)  # So the slab was not kept warm.
            assert daemon.pool()["leased_bytes"] == 0
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("end", ["death", "unclean return"])
def test_registered_slab_drains_until_the_other_rank_lets_go(daemon, end):
    with Holder(daemon.client_socket) as first, Session(daemon.client_socket) as second:
        lost = first.lease(MiB, group=group(id=7, rank=0, size=2))
        peers = second.lease(2 * MiB, group=group(id=7, rank=1, size=2))
        first.register(lost)
        second.register(peers)
        first.kill() if end == "death" else first.release(lost, unclean=True)

        wait_until(lambda: daemon.states() == {lost.id: "DRAINING", peers.id: "ACTIVE"})
        assert daemon.leases()[0]["holders"] == []
        pool = daemon.pool()
        assert (pool["leased_bytes"], pool["draining_bytes"]) == (3 * MiB, MiB)
        second.release(peers)
        assert daemon.leases() == []
        wait_until(lambda: daemon.pool()["idle_bytes"] == 0)


def test_waiters_are_served_in_order_and_a_dead_one_gets_nothing(start_daemon):
    daemon = start_daemon("--host-limit", "8M")
    path = daemon.client_socket
    with Session(path) as holder, Holder(path) as doomed, Session(path) as patient:
        held = holder.lease(6 * MiB)
        doomed.ask(7 * MiB, timeout_ms=60_000)
        wait_until(lambda: daemon.pool()["waiter_count"] == 1)
        patient.ask(8 * MiB, timeout_ms=2**64 - 1)
        assert patient.revoked() == []  # Its heartbeats overtake the wait.
        doomed.kill()
        wait_until(lambda: daemon.pool()["waiter_count"] == 1)
        holder.release(held)
        assert patient.grant().size == 8 * MiB


def test_timeout_names_who_held_the_bytes(start_daemon):
    daemon = start_daemon("--host-limit", "8M")
    with Session(daemon.client_socket) as holder, Session(daemon.client_socket) as waiter:
        holder.lease(6 * MiB, group=group(job="rollout"))
        with refused("TIMEOUT", f"job rollout (pid {os.getpid()}, 6.0 MiB)"):
            waiter.lease(4 * MiB, timeout_ms=100)
        with refused("OUT_OF_MEMORY", "more than the pool's limit"):
            waiter.lease(9 * MiB, timeout_ms=600_000)


def test_socket_that_outlives_the_process_that_connected_it_opens_no_session(daemon):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as inherited:
        script = "import socket, sys; socket.socket(fileno=0).connect(sys.argv[1])"
        connected = run(sys.executable, "-c", script, daemon.client_socket, stdin=inherited)
        assert connected.returncode == 0
        inherited.settimeout(10)
        inherited.send(Request(id=1, hello={"protocol_version": 1}).SerializeToString())
        with pytest.raises(ConnectionResetError):
            inherited.recv(1024)

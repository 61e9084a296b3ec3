"""The accounts, and the calls in progress, through a restart of the daemon."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import commpool
import gates
from client_process import Client
from ctl import wait_for_waiters
from harness import SUPPORT, Daemon, MiB, refused, run, stopped, wait_until

ENDS = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])


def lasting(leases):
    return [{**lease, "ttl_remaining": None} for lease in leases]


@ENDS
def test_every_kind_of_lease_is_the_same_afterwards(daemon, how):
    with commpool.connect(daemon.dir) as session:
        group = session.group("dp", job="run", rank=1, size=2)
        kept = [group.acquire(MiB), session.claim(2 * MiB, job="rollout")]
        kept += [session.create("draft", 100), session.create("weights", 100)]
        kept[-1].publish()
        kept += [session.open("weights"), session.open("weights")]
        before = daemon.leases()
        assert len(before) == 4
        daemon.restart(how)
        session.claim(1).release()  # It has reconnected.
        assert lasting(daemon.leases()) == lasting(before)
        with session.claim(1):
            assert daemon.leases()[-1]["id"] > before[-1]["id"]
        session.unlink("weights")
    assert daemon.leases() == []


@ENDS
def test_stopped_holder_is_counted_before_any_grant_and_comes_back_to_its_data(start_daemon, how):
    daemon = start_daemon("--host-limit", "1M", "--lease-ttl", "1s")
    with Client(daemon) as holder:
        holder.hold()
        (lease,) = daemon.states()
        with stopped(holder.pid):
            for _ in range(2):  # The second daemon passes on what it was never told.
                daemon.restart(how)
                with pytest.raises(commpool.OutOfMemory, match=f"pid {holder.pid}"):
                    commpool.connect(daemon.dir).claim(1)
            wait_until(lambda: daemon.states() == {lease: "EXPIRED"})
        wait_until(lambda: daemon.states() == {lease: "ACTIVE"})
        assert holder.held() == "kept"
        holder("session.close()")
        assert daemon.leases() == []


@pytest.mark.parametrize("reaped", [True, False], ids=["reaped", "zombie"])
def test_holder_that_died_in_the_gap_holds_nothing(daemon, reaped):
    with Client(daemon) as doomed, Client(daemon) as survivor:
        doomed.hold()
        survivor.hold()
        with daemon.away():
            doomed.process.kill()
            os.waitid(os.P_PID, doomed.pid, os.WEXITED | os.WNOWAIT)
            if reaped:
                doomed.process.wait()
        wait_until(lambda: [e["holders"] for e in daemon.leases()] == [[{"pid": survivor.pid}]])


def test_holder_that_dies_before_it_has_reconnected_holds_nothing(daemon):
    with Client(daemon) as holder:
        holder.hold()
        with stopped(holder.pid):
            daemon.restart()
            assert daemon.pool()["leased_bytes"] == MiB
            holder.kill()
        wait_until(lambda: daemon.leases() == [])


def reuse_a_holders_pid():
    assert os.getpid() == 1, "this sets the next pid, so it needs a PID namespace of its own"
    with Daemon() as daemon, Client(daemon) as holder, Client(daemon) as control:
        holder.hold()
        control.hold()
        daemon.end()
        holder.kill()
        with stopped(control.pid):
            Path("/proc/sys/kernel/ns_last_pid").write_text(str(holder.pid - 1))
            if (heir := os.fork()) == 0:
                signal.pause()
            assert heir == holder.pid
            daemon.start()
            assert [lease["holders"] for lease in daemon.leases()] == [[{"pid": control.pid}]]


def test_process_with_a_dead_holders_pid_does_not_inherit_its_lease():
    namespace = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    folders = [str(Path(__file__).parent), str(SUPPORT)]
    script = f"import sys; sys.path[:0] = {folders!r}; import test_restart"
    done = run(*namespace, sys.executable, "-c", f"{script}; test_restart.reuse_a_holders_pid()")
    assert done.returncode == 0, done.stderr


@ENDS
def test_what_was_let_go_in_the_gap_is_free_afterwards(daemon, how):
    with commpool.connect(daemon.dir) as session:
        kept = session.claim(5 * MiB)
        group, claim = session.group("dp"), session.claim(MiB)
        group.acquire(MiB).release()
        named = session.create("weights", MiB)
        named.publish()
        opened = [session.open("weights") for _ in range(2)]
        session.unlink("weights")
        with daemon.away(how):
            group.trim()
            claim.release()
            named.release()
            opened.pop().release()
        wait_until(lambda: daemon.pool()["leased_bytes"] == 6 * MiB)
        opened.pop().release()
        kept.release()
        wait_until(lambda: daemon.leases() == [])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "stopped"])
def test_session_closed_in_the_gap_holds_nothing_though_its_process_lives(daemon, how):
    with Client(daemon) as client:
        client.hold()
        with daemon.away(how):
            client("session.close(); del buffer")
        wait_until(lambda: daemon.leases() == [])
        wait_until(lambda: len(os.listdir(f"/proc/{client.pid}/task")) == 1)


def test_grant_that_was_recorded_but_never_sent_is_given_back_by_a_closed_session(start_daemon):
    daemon = start_daemon("--lease-ttl", "1s", env=gates.ENV)
    with Client(daemon) as client, gates.shut(daemon, "send", MiB) as blocked:
        client.begin(f"session.create('weights', {MiB}, timeout=1)")
        wait_until(blocked)
        daemon.end()
        with refused("Unavailable"):
            client.result()
        client("session.close()")
        with stopped(client.pid):
            daemon.start()
            assert daemon.pool()["leased_bytes"] == MiB
        wait_until(lambda: daemon.leases() == [])


def test_more_releases_than_fit_in_one_call_reach_a_daemon_that_was_stopped(daemon):
    with commpool.connect(daemon.dir) as session:
        group = session.group("dp")
        for _ in range(2100):
            group.reserve(1)
        assert daemon.pool()["lease_count"] == 2100
        with daemon.away(signal.SIGSTOP):
            group.close()
        wait_until(lambda: daemon.pool()["lease_count"] == 0)


@ENDS
def test_waiters_and_openers_wait_on_across_the_gap(start_daemon, how):
    daemon = start_daemon("--host-limit", "4M")
    with (
        ThreadPoolExecutor(4) as threads,
        commpool.connect(daemon.dir) as session,
        Client(daemon) as holder,
    ):
        holder(f"draft = session.create('weights', {MiB}); room = session.claim({3 * MiB})")
        waits = [
            threads.submit(session.claim, MiB, timeout=30),
            threads.submit(session.group("dp").acquire, MiB, timeout=30),
            threads.submit(session.create, "mine", MiB, timeout=30),
            threads.submit(session.open, "weights", timeout=30),
        ]
        wait_for_waiters(daemon, 4)
        daemon.restart(how)
        wait_for_waiters(daemon, 4)
        assert not any(wait.done() for wait in waits)
        holder("memoryview(draft)[:4] = b'kept'; draft.publish(); room.release()")
        *_, opened = [wait.result() for wait in waits]
        assert bytes(memoryview(opened)[:4]) == b"kept"
        assert daemon.pool()["leased_bytes"] == 4 * MiB


def test_revocations_quotas_shares_and_drains_last(daemon):
    def rules():
        quotas, shares = daemon.grpcurl("ListQuotas"), daemon.grpcurl("ListShares")
        state = daemon.grpcurl("ListPools")["pools"][0]["state"]
        return len(quotas["quotas"]), len(shares["shares"]), state, quotas, shares

    share = {"tenant": "uid:7", "other_tenant": "uid:8"}
    with Client(daemon) as holder, commpool.connect(daemon.dir) as newcomer:
        holder(f"claim = session.claim({MiB})")
        (lease,) = daemon.leases()
        me = {"pool": "host", "tenant": lease["tenant"]}
        with stopped(holder.pid):  # So only the next daemon can tell it.
            daemon.grpcurl("SetQuota", {**me, "limit_bytes": 2 * MiB})
            daemon.grpcurl("CreateShare", share)
            daemon.grpcurl("RevokeLease", {"id": lease["id"]})
            daemon.grpcurl("DrainPool", {"pool": "host"})
            before = rules()
            assert before[:3] == (1, 1, "POOL_STATE_CORDONED")
            daemon.restart()
            daemon.restart()
        assert rules() == before
        assert daemon.states() == {lease["id"]: "REVOKED"}
        wait_until(lambda: holder("claim.revoked"))
        with pytest.raises(commpool.Unavailable, match="draining"):
            newcomer.claim(1)
        daemon.grpcurl("UndrainPool", {"pool": "host"})
        with pytest.raises(commpool.OutOfMemory, match="quota"):
            newcomer.claim(MiB + 1)

        daemon.grpcurl("DeleteQuota", me)
        daemon.grpcurl("DeleteShare", share)
        daemon.restart()
        assert rules()[:3] == (0, 0, "POOL_STATE_OPEN")


def test_new_daemon_with_a_lower_limit_takes_nothing_and_grants_nothing(daemon):
    with Client(daemon) as holder:
        holder.hold()
        daemon.end(signal.SIGTERM)
        daemon.start("--host-limit", "512K")
        with refused("OutOfMemory"):
            holder("session.claim(1)")
        assert (holder.held(), daemon.pool()["leased_bytes"]) == ("kept", MiB)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "stopped"])
def test_call_waits_out_its_timeout_and_then_raises_unavailable(start_daemon, how):
    daemon = start_daemon("--lease-ttl", "1s")

    def waited(call):
        began = time.monotonic()
        with pytest.raises(commpool.Unavailable, match=str(daemon.client_socket)):
            call()
        return time.monotonic() - began

    with commpool.connect(daemon.dir) as session, ThreadPoolExecutor(8) as threads:
        group, parked = session.group("dp"), session.group("parked")
        parked.reserve(MiB)
        parked.suspend()
        calls = [
            lambda: group.acquire(MiB, timeout=1),
            lambda: parked.resume(timeout=1),
            lambda: session.claim(MiB, timeout=1),
            lambda: session.create("weights", MiB, timeout=1),
            lambda: session.open("weights", timeout=1),
            lambda: session.send("policy", timeout=1),
            lambda: session.receive("policy", timeout=1),
        ]
        if how == signal.SIGKILL:
            calls.append(lambda: session.claim(MiB))  # With no timeout, one TTL.
        with daemon.away(how):
            assert min(threads.map(waited, calls)) > 0.99
        # A stopped daemon now grants what nobody wants any more.
        session.claim(1).release()
        wait_until(lambda: daemon.leases() == [] and daemon.waiters() == [])
        parked.resume()
        group.acquire(MiB).release()

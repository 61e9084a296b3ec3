"""commpoolctl revoke, drain, quota and share."""

import json
import os
import subprocess

import pytest

from ctl import LONG_WAIT, ask, cells, claim, ctl, wait_for_waiters
from harness import COMMPOOLCTL, GiB, MiB, refused, wait_until
from raw_session import Holder, Session, group


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--host-limit", "100M", "--gpu-limit", "8G", "--lease-ttl", "10m", sim=True)


def pool_states(daemon):
    return [pool["state"].removeprefix("POOL_STATE_") for pool in daemon.pools()]


def quotas(daemon, *words):
    return [(each["pool"], each["limit_bytes"]) for each in ask(daemon, "quota", *words)["quotas"]]


def test_revoke_tells_the_holder_and_goes_on_past_an_unknown_id(daemon):
    with Session(daemon.client_socket) as session:
        first, spared, last = (session.lease(MiB).id for _ in range(3))
        assert cells(daemon.ctl("revoke", first).splitlines()[1])[3] == "revoked"
        gone = session.lease(MiB)
        session.release(gone)
        later = session.lease(MiB).id
        done = ctl(daemon, "revoke", last, gone.id, later, "--json")
        assert done.returncode == 3
        assert str(gone.id) in done.stderr
        assert [lease["id"] for lease in json.loads(done.stdout)["leases"]] == [last, later]
        assert session.revoked() == [first, last, later]
        assert daemon.states()[spared] == "ACTIVE"


def test_revoke_by_holder_touches_nobody_else(daemon):
    def revoke(*words):
        return [lease["id"] for lease in ask(daemon, "revoke", *words)["leases"]]

    with Session(daemon.client_socket) as mine, Holder(daemon.client_socket) as other:
        spared = claim(mine, MiB, job="a")
        of_job = [claim(mine, MiB, job="b"), mine.lease(MiB, group=group(job="b")).id]
        of_pid = other.lease(MiB, group=group(id=2, job="a")).id
        request = {"pool": "host", "size_bytes": 1, "tenant": "uid:7"}
        of_tenant = int(daemon.grpcurl("AcquireLease", request)["id"])
        assert revoke("--job", "b", "--pool", "gpu") == []
        assert revoke("--job", "b") == of_job
        assert revoke("--pid", other.pid) == [of_pid]
        assert revoke("--tenant", "uid:7") == [of_tenant]
        assert daemon.states() == {spared: "ACTIVE"} | dict.fromkeys([*of_job, of_pid], "REVOKED")


def test_drain_takes_every_pool_or_those_named_and_can_be_undone(daemon):
    gpu = daemon.pools()[2]["name"]
    assert [pool["name"] for pool in ask(daemon, "drain", gpu[:12])["pools"]] == [gpu]
    assert pool_states(daemon) == ["OPEN", "OPEN", "CORDONED"]
    assert "cordoned" in daemon.ctl("drain", "--wait", "1m")
    with Session(daemon.client_socket) as session:
        with refused("UNAVAILABLE"):
            session.lease(MiB)
        daemon.ctl("drain", "--undo", "--pool", "host", gpu)
        assert pool_states(daemon) == ["OPEN", "CORDONED", "OPEN"]
        assert session.lease(MiB).size == MiB


def test_drain_that_runs_out_of_time_exits_with_4_and_shows_the_holders(daemon):
    with Session(daemon.client_socket) as session:
        claim(session, MiB, job="stubborn")
        done = ctl(daemon, "drain", "--wait", "100ms")
        assert done.returncode == 4
        assert f"{os.getpid()}  " in done.stdout
        assert "stubborn" in done.stdout
        assert "1 lease still held after 100ms" in done.stderr
        assert session.revoked() == []


def test_drain_revokes_and_waits_until_the_holder_lets_go(daemon):
    command = [COMMPOOLCTL, "drain", "host", "--revoke", "--wait", "2m", "--json"]
    with Session(daemon.client_socket) as session:
        slab = session.lease(MiB)
        with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as drain:
            wait_until(lambda: session.revoked() == [slab.id])
            assert pool_states(daemon) == ["CLOSED", "OPEN", "OPEN"]
            assert drain.poll() is None
            session.release(slab)
            [pool] = json.load(drain.stdout)["pools"]
    assert (drain.returncode, pool["leased_bytes"], pool["idle_bytes"]) == (0, 0, 0)


def test_quota_goes_to_each_gpu_unless_told_otherwise_and_is_cleared_everywhere(daemon):
    _, first, second = (pool["name"] for pool in daemon.pools())
    assert daemon.ctl("quota") == "no quotas\n"
    assert quotas(daemon, "set", "uid:7", "25%") == [(first, 2 * GiB), (second, 2 * GiB)]
    assert quotas(daemon, "set", "uid:7", "1.5 gib", "--pool", second[:12]) == [
        (second, 1536 * MiB)
    ]
    assert quotas(daemon, "set", "uid:7", "10%", "--pool", "host") == [("host", 10 * MiB)]
    daemon.ctl("quota", "set", "*", "0", "--pool", "host")
    assert len(quotas(daemon)) == 4
    assert quotas(daemon, "list", "--tenant", "*") == [("host", 0)]

    assert quotas(daemon, "clear", "uid:7", "--pool", first) == [(first, 2 * GiB)]
    assert daemon.ctl("quota", "clear", "uid:7").count("cleared") == 2
    assert daemon.ctl("quota", "clear", "uid:7") == "no quota for uid:7\n"
    assert cells(daemon.ctl("quota", "list").splitlines()[1]) == ["host", "*", "0 B", "-", "live"]


def test_two_dashes_end_the_options_of_any_command(daemon):
    daemon.ctl("quota", "set", "--pool", "host", "--", "uid:7", "1M")
    assert quotas(daemon) == [("host", MiB)]
    assert "cleared" in daemon.ctl("quota", "clear", "--", "uid:7")
    assert "cordoned" in daemon.ctl("drain", "--", "host")
    assert daemon.ctl("leases", "--job", "run", "--") == "no leases\n"


def test_quota_goes_to_host_where_there_is_no_gpu_and_explains_a_wait(start_daemon):
    daemon = start_daemon("--lease-ttl", "10m", env={"CUDA_VISIBLE_DEVICES": ""})
    with Session(daemon.client_socket) as holder, Session(daemon.client_socket) as waiter:
        holder.lease(3 * MiB)
        tenant = daemon.leases()[0]["tenant"]
        row = daemon.ctl("quota", "set", tenant, "4M").splitlines()[1]
        assert cells(row) == ["host", tenant, "4.0 MiB", "3.0 MiB", "live"]
        waiter.ask(2 * MiB, group=group(id=2), timeout_ms=LONG_WAIT)
        wait_for_waiters(daemon, 1)
        assert cells(daemon.ctl("status").splitlines()[-2])[2] == "quota"
        daemon.ctl("quota", "clear", tenant)
        assert waiter.grant().size == 2 * MiB
    assert ctl(daemon, "quota", "set", tenant, "4M", "--pool", "gpu").returncode == 3


def test_quota_from_the_config_file_can_be_overridden_but_not_cleared(start_daemon, tmp_path):
    config = tmp_path / "commpool.toml"
    config.write_text('[[quota]]\ntenant = "uid:7"\npool = "host"\nlimit = "1M"\n')
    daemon = start_daemon("--config", config, sim=True)
    daemon.ctl("quota", "set", "uid:7", "2M", "--pool", "host")
    assert quotas(daemon, "clear", "uid:7") == [("host", 2 * MiB)]
    daemon.ctl("quota", "set", "uid:7", "2M")
    done = ctl(daemon, "quota", "clear", "uid:7")
    assert (done.returncode, done.stdout.count("cleared")) == (3, 2)
    assert "config" in done.stderr
    [_, left] = daemon.ctl("quota").splitlines()
    assert cells(left) == ["host", "uid:7", "1.0 MiB", "0 B", "config"]


def test_shares_are_added_listed_and_removed_in_either_order(daemon):
    pair = {"tenant": "uid:1", "other_tenant": "uid:2", "from_config": False}
    assert daemon.ctl("share") == "no shares\n"
    assert ask(daemon, "share", "add", "uid:2", "uid:1") == {"shares": [pair]}
    daemon.ctl("share", "add", "uid:3", "uid:4")
    assert ask(daemon, "share", "list", "--tenant", "uid:2") == {"shares": [pair]}
    assert ask(daemon, "share", "remove", "uid:2", "uid:1") == {"shares": [pair]}
    assert [cells(line) for line in daemon.ctl("share", "list").splitlines()[1:]] == [
        ["uid:3", "uid:4", "live"]
    ]
    assert ctl(daemon, "share", "remove", "uid:1", "uid:2").returncode == 3
    assert ctl(daemon, "share", "add", "uid:1", "uid:1").returncode == 3

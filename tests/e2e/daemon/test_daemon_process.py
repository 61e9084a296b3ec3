"""The daemon as a process: its flags, its directory, its start and its end."""

import resource
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from harness import COMMPOOLD, GiB, MiB, refused, run, wait_until
from raw_session import Session


def test_version_and_help():
    assert run(COMMPOOLD, "--version").stdout.startswith("commpoold 0.")
    help = run(COMMPOOLD, "--help")
    assert help.returncode == 0
    for flag in ("--dir", "--host-limit", "--gpu-limit", "--lease-ttl", "--warm-for"):
        assert flag in help.stdout


def test_flags_set_the_limit_and_the_ttl(start_daemon):
    daemon = start_daemon("--host-limit", "1.5 gib", "--lease-ttl", "2m")
    assert daemon.pool()["limit_bytes"] == 1.5 * GiB
    with Session(daemon.client_socket) as session:
        assert session.welcome.lease_ttl_ms == 120_000


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--host-limit", "lots", "is not a size"),
        ("--host-limit", "99999999999999999999G", "too large"),
        ("--gpu-limit", "101%", "100%"),
        ("--lease-ttl", "10", "is not a duration"),
        ("--lease-ttl", "0", "too short"),
        ("--warm-for", "soon", "is not a duration"),
        ("--no-such-flag", "1", "not expected"),
    ],
)
def test_bad_flag_is_named_and_nothing_is_created(tmp_path, flag, value, words):
    done = run(COMMPOOLD, "--dir", tmp_path / "d", flag, value)
    assert done.returncode == 2
    assert flag in done.stderr
    assert words in done.stderr
    assert not (tmp_path / "d").exists()


def test_too_long_a_directory_is_refused_and_not_created(tmp_path):
    done = run(COMMPOOLD, "--dir", tmp_path / ("d" * 100))
    assert done.returncode == 2
    assert "too long" in done.stderr
    assert not any(tmp_path.iterdir())


def test_directory_may_have_characters_that_mean_something_in_a_uri(start_daemon, daemon):
    assert start_daemon(dir=daemon.dir / "a b%41?c#d").pool()["leased_bytes"] == 0


def test_only_the_session_socket_is_open_to_all(daemon):
    assert stat.S_IMODE(daemon.control_socket.stat().st_mode) == 0o600
    assert stat.S_IMODE(daemon.client_socket.stat().st_mode) == 0o666
    assert stat.S_IMODE(daemon.client_socket.parent.stat().st_mode) == 0o755


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_ends_it_cleanly_under_holders_and_waiters(start_daemon, number):
    daemon = start_daemon("--host-limit", "1M")
    with Session(daemon.client_socket) as holder, Session(daemon.client_socket) as waiter:
        holder.lease(MiB)
        waiter.ask(MiB, timeout_ms=60_000)
        wait_until(lambda: daemon.pool()["waiter_count"] == 1)
        daemon.process.send_signal(number)
        assert daemon.process.wait(10) == 0
        with pytest.raises(EOFError):
            waiter.grant()
    assert not daemon.control_socket.exists()
    assert [path.name for path in daemon.client_socket.parent.iterdir()] == ["exec.lock"]


def test_second_daemon_is_refused_and_harms_nothing(daemon):
    done = run(COMMPOOLD, "--dir", daemon.dir)
    assert done.returncode == 1
    assert f"another commpoold (pid {daemon.pid}) is already running" in done.stderr
    with Session(daemon.client_socket) as session:
        session.lease(MiB)
        assert daemon.pool()["leased_bytes"] == MiB


def test_new_daemon_replaces_the_sockets_of_a_killed_one(start_daemon, daemon):
    public = daemon.client_socket.parent.stat().st_ino
    with Session(daemon.client_socket) as session:
        first_id = session.welcome.daemon_id
    daemon.process.kill()
    daemon.process.wait()
    assert daemon.client_socket.exists()

    second = start_daemon(dir=daemon.dir)
    with Session(second.client_socket) as session:
        assert session.welcome.daemon_id == first_id
    assert second.leases() == []
    assert second.client_socket.parent.stat().st_ino == public


def test_file_in_a_sockets_place_is_not_deleted(daemon):
    daemon.stop()
    daemon.control_socket.write_text("mine")
    assert "is not a socket" in run(COMMPOOLD, "--dir", daemon.dir).stderr
    assert daemon.control_socket.read_text() == "mine"


def test_it_raises_its_fd_limit_and_listens_on_both_sockets_once_one_appears(daemon):
    daemon.stop()
    command = ["sh", "-c", 'ulimit -Sn 200; exec "$0" --log-level error', COMMPOOLD]
    with subprocess.Popen(command, env=daemon.env) as process:
        try:
            wait_until(daemon.client_socket.exists)
            with Session(daemon.client_socket):
                assert daemon.leases() == []
            soft, hard = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
            assert soft == hard
        finally:
            process.terminate()


def test_slabs_leave_enough_fds_for_an_operator(daemon):
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (100, 100))
    with Session(daemon.client_socket) as session:
        slabs = []
        with refused("OUT_OF_MEMORY", "100 open files"):
            while len(slabs) < 100:
                slabs.append(session.lease(1))
        assert len(daemon.leases()) == len(slabs)
        session.release(slabs[0])
        assert session.lease(MiB).size == MiB  # The warm slab gives up its fd.


def test_it_accepts_clients_again_after_running_out_of_fds(daemon):
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (40, 40))
    crowd = [Session(daemon.client_socket, hello=False) for _ in range(50)]
    wait_until(lambda: "cannot accept a client" in daemon.log())
    for session in crowd:
        session.socket.close()
    wait_until(lambda: len(daemon.fds()) < 30)
    with Session(daemon.client_socket) as session:
        assert session.revoked() == []


def test_without_a_gpu_it_serves_the_host_and_says_why(start_daemon):
    daemon = start_daemon(env={"CUDA_VISIBLE_DEVICES": ""})
    assert [pool["name"] for pool in daemon.pools()] == ["host"]
    wait_until(lambda: daemon.log().count("serving host memory only") == 1)


def test_it_never_maps_a_host_slab(daemon):
    with Session(daemon.client_socket) as session:
        session.lease(64 * MiB)
        assert "commpool-slab" not in Path(f"/proc/{daemon.pid}/maps").read_text()

"""The daemon outlasts what happens around it: its files, its disk, its config, a client's exec."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import commpool
from client_process import Client
from harness import SUPPORT, Daemon, KiB, MiB, run, stopped, wait_until

DOTS = ".".join("a" * 200_000)


@pytest.mark.parametrize(
    "text",
    [f"{DOTS} = 1", f"[{DOTS}]", f"[[{DOTS}]]", f"x = {{{DOTS} = 1}}", "x = " + "[" * 200_000],
    ids=["key", "table", "array_of_tables", "inline_table", "arrays"],
)
def test_a_config_too_deep_to_parse_fails_the_reload_and_not_the_daemon(
    start_daemon, tmp_path, text
):
    (file := tmp_path / "commpool.toml").write_text('host_limit = "64MiB"\n# ' + "." * 9999)
    daemon = start_daemon("--config", file)
    file.write_text(text)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "the reload failed" in daemon.log(), 60)
    assert daemon.pool()["limit_bytes"] == 64 * MiB


def serves(daemon):
    try:
        commpool.connect(daemon.dir).close()
    except commpool.Unavailable:
        return False
    return all((daemon.dir / name).exists() for name in ("lock", "record", "control.sock"))


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.fixture
def directory():
    """Short enough for a socket, and not where the daemon's log is."""
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        yield Path(parent, "pool")


@pytest.mark.parametrize("lost", [".", "public", "lock", "record", "control.sock"])
def test_files_that_are_removed_come_back_and_no_lease_is_lost(start_daemon, directory, lost):
    daemon = start_daemon(dir=directory)
    with Client(daemon) as holder:
        holder.hold(MiB)
        remove(directory / lost)
        wait_until(lambda: "making them again" in daemon.log() and serves(daemon))
        with pytest.raises(AssertionError, match="already running"):
            start_daemon(dir=directory)
        with stopped(holder.pid):
            daemon.restart()
            assert daemon.pool()["leased_bytes"] == MiB
        assert holder.held() == "kept"
    daemon.stop()


@pytest.mark.parametrize("told_to_stop", [False, True])
def test_a_daemon_whose_directory_another_has_taken_leaves_it_and_its_clients_to_that_one(
    start_daemon, directory, told_to_stop
):
    old = Daemon(dir=directory)
    with contextlib.suppress(AssertionError), old:  # It objects to the status, checked below.
        holder = Client(old)
        holder.hold(MiB)
        with stopped(old.pid):
            remove(directory)
            new = start_daemon(dir=directory)
            if told_to_stop:
                old.process.terminate()
        old.process.wait(20)
    with holder:
        assert old.process.returncode == (0 if told_to_stop else 1)
        wait_until(lambda: new.pool()["leased_bytes"] == MiB)
        assert serves(new)
        assert holder.held() == "kept"
    new.stop()


def test_the_record_stays_in_proportion_to_the_leases(daemon, session):
    def size():
        return (daemon.dir / "record").stat().st_size

    claims = [session.claim(1) for _ in range(3000)]
    assert size() > 100 * KiB
    for claim in claims:
        claim.release()
    assert size() <= 64 * KiB
    for _ in range(2000):
        session.claim(1).release()
        assert size() <= 64 * KiB


ON_A_SMALL_DISK = """
import contextlib, pathlib, subprocess, sys, commpool
from harness import Daemon, wait_until
directory = pathlib.Path(sys.argv[1])
subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=32k", "tmpfs", directory])
with Daemon(dir=directory) as daemon, commpool.connect(directory) as session:
    for _ in range(1000):
        session.claim(1).release()

    claims = []
    with contextlib.suppress(commpool.Error):
        while True:
            claims.append(session.claim(1))
    assert 50 < len(claims) < 1000, len(claims)
    with contextlib.suppress(OSError), open(directory / "filler", "wb", 0) as filler:
        while True:
            filler.write(bytes(4096))
    for claim in claims[1:]:
        claim.release()
    session.claim(1)
    daemon.restart()
    assert len(daemon.leases()) == 2
"""


def test_a_full_disk_heals_once_leases_end(directory):
    directory.mkdir()
    unshare = ["unshare", "--mount", "--map-root-user"]
    if (tried := run(*unshare, "true")).returncode != 0:
        pytest.skip(f"cannot make a mount namespace here: {tried.stderr}")
    done = run(*unshare, sys.executable, "-c", ON_A_SMALL_DISK, directory, cwd=SUPPORT)
    assert done.returncode == 0, done.stderr


def become_sleep(client):
    client.begin("os.execvp('sleep', ['sleep', '600'])")
    wait_until(lambda: Path(f"/proc/{client.pid}/comm").read_text() == "sleep\n")


@pytest.mark.parametrize("away", [False, True], ids=["watched", "while_the_daemon_is_away"])
def test_what_an_exec_has_freed_is_not_charged(daemon, away):
    with Client(daemon) as holder:
        holder.hold(MiB)
        holder("claim = session.claim(1)")
        holder("import time; os.fork() or (time.sleep(12), os._exit(0))")  # As a loader does.
        with daemon.away() if away else contextlib.nullcontext():
            become_sleep(holder)
        wait_until(lambda: daemon.leases() == [])
        assert holder.process.poll() is None


@pytest.mark.parametrize("lose_the_file", [False, True])
def test_a_process_that_closes_every_fd_keeps_what_it_maps(daemon, lose_the_file):
    script = """
import commpool, os, signal
buffer = commpool.connect().group("dp").acquire(1 << 20)
os.closerange(3, 1000)
os.kill(os.getpid(), signal.SIGSTOP)
"""
    with subprocess.Popen([sys.executable, "-c", script], env=daemon.env) as closer:
        try:
            wait_until(lambda: list(daemon.states().values()) == ["EXPIRED"])
            if lose_the_file:
                (daemon.dir / "public/exec.lock").unlink()
                wait_until(lambda: "making them again" in daemon.log() and serves(daemon))
            with Client(daemon) as other:  # Once this is seen, the first has been looked at too.
                other.hold(2 * MiB)
                become_sleep(other)
                wait_until(lambda: daemon.pool()["leased_bytes"] < 2 * MiB)
            assert daemon.pool()["leased_bytes"] == MiB
        finally:
            closer.kill()

"""commpoolctl."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import COMMPOOLCTL, MiB, run, wait_until
from raw_session import Session, group

# Says where its daemon is, waits for a signal, and exits with 40 plus the number of signals that
# came, provided that the daemon still answers.
PATIENT_COMMAND = f"""
import os, signal, subprocess, sys
signals = [signal.SIGINT, signal.SIGTERM]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print(os.environ["COMMPOOL_DIR"], os.getpid(), flush=True)
count = signal.sigtimedwait(signals, 60) is not None
subprocess.run([{str(COMMPOOLCTL)!r}, "status"], check=True, stdout=subprocess.DEVNULL)
sys.exit(40 + count + len(signal.sigpending()))
"""


@contextlib.contextmanager
def patient_run(*flags, prefix=(), **options):
    """Yields commpoolctl's process, its daemon's directory, and the pid of its command."""
    command = [*prefix, COMMPOOLCTL, "run", *flags, "--", sys.executable, "-c", PATIENT_COMMAND]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as ctl:
        try:
            directory, pid = ctl.stdout.readline().split()
            yield ctl, Path(directory), int(pid)
        finally:
            ctl.terminate()


def test_status_is_an_aligned_table_with_human_sizes(start_daemon):
    daemon = start_daemon("--host-limit", "2G", env={"CUDA_VISIBLE_DEVICES": ""})
    with Session(daemon.client_socket) as session:
        session.lease(300 * MiB)
        session.release(session.lease(MiB))
        assert daemon.ctl("status").splitlines() == [
            "POOL    LIMIT     LEASED  DRAINING     IDLE  LEASES  WAITING  DEVICE",
            "host  2.0 GiB  300.0 MiB       0 B  1.0 MiB       1        0  host memory",
        ]


def test_leases_stay_aligned_and_harmless_whatever_the_labels(daemon):
    assert daemon.ctl("leases") == "no leases\n"
    with Session(daemon.client_socket) as session:
        session.register(session.lease(MiB, group=group("训练", job="a", rank=1, size=2)))
        session.lease(20 * MiB, group=group("x\n\x1b[2J"))
        titles, wide, escaped = daemon.ctl("leases").splitlines()
        assert "\x1b" not in daemon.ctl("leases", "--json")
    assert wide.split()[:6] == ["1", "host", "1.0", "MiB", "active", str(os.getpid())]
    assert wide.split()[7:] == ["a", "训练", "1/2", "daemon", "local"]
    assert r"x\n\x1b[2J" in escaped
    # Each of the two Chinese characters takes two cells.
    assert titles.index("ORIGIN") == escaped.index("daemon") == wide.index("daemon") + 2


def test_flags_go_before_or_after_the_subcommand_or_in_the_environment(daemon):
    outputs = [
        run(COMMPOOLCTL, "--json", "--dir", daemon.dir, "status").stdout,
        run(COMMPOOLCTL, "status", "--json", "--dir", daemon.dir).stdout,
        run(COMMPOOLCTL, "--json", "status", env=daemon.env).stdout,
    ]
    assert [json.loads(output)["pools"] for output in outputs] == [daemon.pools()] * 3


def test_leases_can_be_limited_to_a_pool(start_daemon):
    daemon = start_daemon(sim=True)
    daemon.grpcurl("AcquireLease", {"pool": "host", "name": "by-hand", "size_bytes": 1})
    assert "by-hand" in daemon.ctl("leases", "--pool", "host")
    assert daemon.ctl("leases", "--pool", daemon.pools()[1]["name"]) == "no leases\n"
    assert "no pool" in run(COMMPOOLCTL, "leases", "--pool", "x", env=daemon.env).stderr


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL])
def test_missing_daemon_is_a_clear_error(daemon, end):
    daemon.process.send_signal(end)
    daemon.process.wait()
    done = run(COMMPOOLCTL, "status", env=daemon.env)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"commpoolctl: no daemon is listening at {daemon.control_socket}")


@pytest.mark.parametrize(
    "words",
    [[], ["frobnicate"], ["run"], ["run", "--"], ["run", "--host-limit", "x", "--", "true"]],
)
def test_bad_command_line_exits_with_2(words):
    done = run(COMMPOOLCTL, *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert "commpoolctl" in done.stderr


def test_run_gives_the_command_a_quiet_private_daemon_and_cleans_up(tmp_path):
    long_tmpdir = tmp_path / ("t" * 100)
    long_tmpdir.mkdir()
    script = 'echo "$COMMPOOL_DIR"; "$0" status --json'
    env = {**os.environ, "TMPDIR": str(long_tmpdir), "COMMPOOL_DIR": str(tmp_path)}
    command = [COMMPOOLCTL, "run", "--host-limit", "3M", "--", "sh", "-c", script, COMMPOOLCTL]
    done = run(*command, env=env)
    assert (done.returncode, done.stderr) == (0, "")
    directory, status = done.stdout.split("\n", 1)
    assert json.loads(status)["pools"][0]["limit_bytes"] == 3 * MiB
    assert not Path(directory).exists()


def test_run_leaves_the_commands_arguments_and_input_alone():
    words = ["--help", "--", "", "a b", "[x,y]", "status"]
    script = 'cat; printf "<%s>" "$@"'
    done = run(COMMPOOLCTL, "run", "--", "sh", "-c", script, "sh", *words, input="in")
    assert done.stdout == "in" + "".join(f"<{word}>" for word in words)


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["/no/such/program"], 127)],
)
def test_run_exits_as_the_command_did(command, status):
    assert run(COMMPOOLCTL, "run", "--", *command).returncode == status


def test_run_shows_why_the_daemon_did_not_start(daemon):
    done = run(COMMPOOLCTL, "--dir", daemon.dir, "run", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (1, "")
    assert "already running" in done.stderr
    assert daemon.leases() == []


def test_run_passes_a_signal_on():
    with patient_run() as (ctl, directory, _):
        ctl.terminate()
        assert ctl.wait(20) == 41
    assert not directory.exists()


def test_ctrl_c_reaches_the_command_once_and_the_daemon_not_at_all():
    keyboard, terminal = pty.openpty()
    with patient_run(prefix=["setsid", "--ctty"], stdin=terminal) as (ctl, directory, _):
        os.write(keyboard, b"\x03")
        assert ctl.wait(20) == 41
    os.close(keyboard)
    os.close(terminal)
    assert not directory.exists()


def test_daemon_ends_when_run_is_killed(daemon):
    private = daemon.dir / "private"
    with patient_run("--dir", private) as (ctl, directory, command):
        assert directory == private
        pidfd = os.pidfd_open(int((private / "lock").read_text()))
        ctl.kill()
        assert select.select([pidfd], [], [], 10)[0]
        os.close(pidfd)
        os.kill(command, signal.SIGKILL)
    assert not (private / "control.sock").exists()


def test_run_reports_a_daemon_that_dies_and_lets_the_command_go_on(tmp_path):
    errors = tmp_path / "errors"
    with errors.open("w") as file, patient_run(stderr=file) as (ctl, directory, _):
        os.kill(int((directory / "lock").read_text()), signal.SIGKILL)
        wait_until(lambda: "the daemon ended with status 137" in errors.read_text())
        assert ctl.poll() is None

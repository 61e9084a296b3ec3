"""commpoolctl run."""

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


def test_run_gives_the_command_a_private_daemon_says_where_and_cleans_up(tmp_path):
    long_tmpdir = tmp_path / ("t" * 100)
    long_tmpdir.mkdir()
    script = 'echo "$COMMPOOL_DIR"; "$0" status --json'
    env = {**os.environ, "TMPDIR": str(long_tmpdir), "COMMPOOL_DIR": str(tmp_path)}
    command = [COMMPOOLCTL, "run", "--host-limit", "3M", "--", "sh", "-c", script, COMMPOOLCTL]
    done = run(*command, env=env)
    directory, status = done.stdout.split("\n", 1)
    where = f"commpoolctl: to see who has the GPU: commpoolctl --dir {directory} status\n"
    assert (done.returncode, done.stderr) == (0, where)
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


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_temporary_directory_goes_even_if_run_is_killed(kill):
    with patient_run(start_new_session=True) as (ctl, directory, command):
        kill(ctl.pid, signal.SIGKILL)
        wait_until(lambda: not directory.exists())
        if kill is os.kill:
            os.kill(command, signal.SIGKILL)


def test_run_names_its_directory_in_json_beside_the_commands_output():
    done = run(COMMPOOLCTL, "run", "--json", "--", "sh", "-c", 'printf %s "$COMMPOOL_DIR"')
    assert json.loads(done.stderr) == {"dir": done.stdout}

"""Which daemon `commpoolctl run --turns` uses, and for how long that runs."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import COMMPOOLCTL, run, wait_until


@pytest.fixture
def directory():
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        yield Path(parent) / "shared"


def turns(directory, *words):
    return [COMMPOOLCTL, "run", "--dir", directory, "--turns", *words]


@contextlib.contextmanager
def running(directory):
    command = turns(directory, "--", "sh", "-c", "echo; read _")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def serves(directory):
    return run(COMMPOOLCTL, "--dir", directory, "status").returncode == 0


def pid_of_daemon(directory):
    return int((directory / "lock").read_text())


def test_commands_share_one_daemon_which_ends_with_the_last(directory):
    with running(directory) as first, running(directory):
        pid = pid_of_daemon(directory)
        first.communicate()
        assert serves(directory)
        assert pid_of_daemon(directory) == pid
    wait_until(lambda: not (directory / "public/client.sock").exists())
    assert run(*turns(directory, "--", COMMPOOLCTL, "status")).returncode == 0
    wait_until(lambda: not (directory / "public/client.sock").exists())


def test_a_shared_daemon_that_dies_is_started_again(directory):
    with running(directory):
        pid = pid_of_daemon(directory)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: serves(directory) and pid_of_daemon(directory) != pid)
    wait_until(lambda: not (directory / "public/client.sock").exists())


def test_a_daemon_that_is_running_is_used_and_left_running(daemon):
    script = "echo $COMMPOOL_DIR $COMMPOOL_TURNS_PRIORITY $COMMPOOL_JOB"
    flags = ["--turns", "--priority", "-3", "--host-limit", "1GiB"]
    done = run(COMMPOOLCTL, "run", *flags, "--", "sh", "-c", script, "a/b.py", env=daemon.env)
    assert done.stdout.split() == [str(daemon.dir), "-3", "b.py"]
    for words in f"--dir {daemon.dir} status", "keeps its own settings", "took no turns":
        assert words in done.stderr
    assert pid_of_daemon(daemon.dir) == daemon.pid
    assert serves(daemon.dir)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a mount namespace")
@pytest.mark.skipif(COMMPOOLCTL.is_relative_to("/tmp"), reason="it hides /tmp")
def test_status_finds_the_shared_daemon_if_no_other_runs():
    # With a /tmp and a /run of its own.
    script = """
        cd "${0%/*}" && mount -t tmpfs none /tmp && mount -t tmpfs none /run &&
        ./commpoolctl run --turns --host-limit 3M -- sh -c '
            unset COMMPOOL_DIR
            ./commpoolctl status
            ./commpoolctl run --dir /run/commpool --host-limit 5M -- \
                env -u COMMPOOL_DIR ./commpoolctl status'
    """
    env = {name: value for name, value in os.environ.items() if name != "COMMPOOL_DIR"}
    done = run("unshare", "--mount", "sh", "-c", script, COMMPOOLCTL, env=env)
    limits = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("host")]
    assert limits == ["3.0", "5.0"], done.stderr


def test_a_directory_that_others_can_write_to_is_refused(directory):
    directory.mkdir()
    directory.chmod(0o777)
    done = run(*turns(directory, "--", "echo", "ran"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "only you can write to" in done.stderr


def test_a_daemon_that_cannot_start_says_why(directory):
    done = run(*turns(directory, "--config", directory / "absent.toml", "--", "echo", "ran"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "absent.toml" in done.stderr


def test_a_priority_needs_turns():
    assert run(COMMPOOLCTL, "run", "--priority", "1", "--", "true").returncode == 2

"""Half a minute of chaos.py."""

import json
import sys

import pytest

from harness import SUPPORT, run


@pytest.mark.alone
def test_32_clients_lose_nothing_while_they_and_the_daemon_are_killed_and_stopped():
    done = run(sys.executable, SUPPORT / "chaos.py", "--seconds", 30, "--seed", 1)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert not any(report["faults"].values()), done.stderr
    assert report["never_happened"] == []
    assert done.returncode == 0

"""The runner of the GPU bundle's PyTorch checks. The checks themselves run in test_bundle.py."""

import os
import re
import subprocess
import sys

from harness import REPO


def test_a_failed_check_fails_the_run_but_not_the_checks_after_it(start_daemon):
    daemon = start_daemon("--host-limit", "1MiB")
    path = filter(None, [str(REPO / "client/examples"), daemon.env.get("PYTHONPATH")])
    env = daemon.env | {"PYTHONPATH": os.pathsep.join(path), "CUDA_VISIBLE_DEVICES": ""}
    only = ["--only", "all-gather-out", "two-mem-pools"]
    command = [sys.executable, REPO / "tests/gpu/torch_checks.py", *only]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    first, second = done.stdout.splitlines()
    assert re.search(r'"all-gather-out", "FAILED on rank \d .*OutOfMemory', first)
    assert '"two-mem-pools", "skipped: it needs CUDA' in second

"""Times a weight update of vLLM on the simulated GPU, in a process that has vLLM on its path."""

import json
import os
import subprocess
import sys
from unittest import mock

from layout import Daemon, harness
from table import Table, faster, size
from turns import paired_row

ENGINES = harness.REPO / "tests/engines"


def engine(quick):
    folders = harness.BUILD / "engines/vllm-new", ENGINES, ENGINES / "simulated"
    path = os.pathsep.join(map(str, [*folders, harness.SUPPORT, harness.REPO / "tests/bench"]))
    with Daemon("--host-limit", "4GiB", sim=True) as daemon:
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            env = daemon.env | harness.simulate.torch_environment()
        command = [sys.executable, ENGINES / "time_updates.py", *(["--quick"] if quick else [])]
        found = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
    measure = (
        f"From the trainer's call until vLLM {found['vllm']} has {size(found['bytes'])} of weights"
    )
    peer = "a checkpoint in `/dev/shm`, and `reload_weights`"
    row = paired_row(found, measure, "commpool", peer, "checkpoint", faster(2))
    return Table.of([row], device="simulated GPUs")

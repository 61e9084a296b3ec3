"""Runs a benchmark's function in a new process, on the simulated GPUs."""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

from layout import REPO

DEVICE = "simulated GPUs"


def call(function, *arguments, python=sys.executable, **settings):
    """`function` is "module:name". Its arguments and its result go through JSON."""
    with tempfile.NamedTemporaryFile("r") as result:
        script = [python, __file__, function, json.dumps(arguments), result.name]
        env = os.environ | {"COMMPOOL_POISON": "0"} | {k: str(v) for k, v in settings.items()}
        command = [sys.executable, REPO / "tests/sim/simulate.py", "--", *script]
        subprocess.run(command, env=env, check=True)
        return json.load(result)


if __name__ == "__main__":
    _, function, arguments, path = sys.argv
    Path(path).write_text(json.dumps(pkgutil.resolve_name(function)(*json.loads(arguments))))

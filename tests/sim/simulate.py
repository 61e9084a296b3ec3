"""Runs a command on two simulated GPUs under a private daemon, and exits with its status.

usage: ./dev simulate [daemon flags] -- COMMAND...
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("COMMPOOL_BUILD_DIR") or REPO / "build").resolve()
SIM = BUILD / "sim"
BROKE_A_RULE = 70  # The exit status of a command that would have succeeded otherwise.


def _in_front(name: str, *paths: Path) -> dict[str, str]:
    return {name: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))}


def driver_environment(machine: Path, sim: Path = SIM) -> dict[str, str]:
    """What a process needs to find the simulated driver. Those with one `machine`, a directory,
    share the memory of its GPUs, and list the rules that they break in it."""
    return _in_front("LD_LIBRARY_PATH", sim) | {
        "COMMPOOL_SIM_MACHINE": str(machine),
        "COMMPOOL_SIM_VIOLATIONS": str(machine / "violations"),
    }


def torch_environment(sim: Path = SIM) -> dict[str, str]:
    """What it needs on top of that for torch to compute there."""
    return {
        # torch's run path comes before LD_LIBRARY_PATH, but not before a library that is loaded.
        **_in_front("LD_PRELOAD", sim / "torch/libcudart.so.13", sim / "libnccl.so.2"),
        **_in_front("PYTHONPATH", sim / "torch"),
        # These would put kernels that are compiled for a GPU in front of aten's.
        "TORCH_DISABLE_NATIVE_JIT": "1",
        "TORCH_DISABLE_NATIVE_AOT": "1",
    }


def violations(machine: Path) -> str:
    path = machine / "violations"
    return path.read_text() if path.exists() else ""


def main(arguments: list[str]) -> int:
    if "--" not in arguments[:-1]:
        print(__doc__.splitlines()[-1], file=sys.stderr)
        return 2
    # Kernels run on whichever thread waits, which is no place to start a pool of threads.
    defaults = {"OMP_NUM_THREADS": "1", "COMMPOOL_POISON": "1"}
    with tempfile.TemporaryDirectory(prefix="commpool-sim-") as directory:
        machine = Path(directory)
        process = subprocess.Popen(
            [BUILD / "bin/commpoolctl", "run", "--device-nodes", SIM / "dev", *arguments],
            env=defaults | os.environ | driver_environment(machine) | torch_environment(),
            close_fds=False,
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda number, _: _pass_on(number, process))
        status = process.wait()
        broken = violations(machine)
    if broken:
        print(f"simulated GPU: the run broke these rules:\n{broken}", end="", file=sys.stderr)
    return (128 - status if status < 0 else status) or (BROKE_A_RULE if broken else 0)


def _pass_on(number: int, process: subprocess.Popen[bytes]) -> None:
    """A terminal sends the signals of its keys to the command itself."""
    if number not in (signal.SIGINT, signal.SIGQUIT) or not sys.stdin.isatty():
        process.send_signal(number)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

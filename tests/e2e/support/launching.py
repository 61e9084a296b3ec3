"""Runs scripts under torchrun, as a user would."""

import sys
from concurrent.futures import ThreadPoolExecutor

from harness import run, simulate

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def with_and_without_auto(daemon, *command):
    """Returns the output and the error output of a stock run, and then of one with the switch."""

    def train(switch):
        env = daemon.env | (simulate.torch_environment() if daemon.sim else {})
        env |= {"COMMPOOL_AUTO": switch, "COMMPOOL_POISON": "1", "HF_HUB_OFFLINE": "1"}
        done = run(*TORCHRUN, *command, env=env | {"GLOO_SOCKET_IFNAME": "lo"})
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, done.stderr

    with ThreadPoolExecutor() as threads:
        return list(threads.map(train, ["0", "details"]))

"""client/examples/rl_loop.py as it stands, with NCCL on both sides and room for only one."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from engine_setup import PRETRAINED, Notes, greedy, small_model

import commpool
from commpool.torch import fetch
from harness import REPO, Daemon, simulate, wait_until

pytestmark = pytest.mark.timeout(1200)

PROMPT, LENGTH = 5, 6
# The prefix cache holds whole blocks, so one must fit in a prompt. Few graphs start sooner.
FLAGS = [
    *("--kv-cache-memory-bytes", "32M", "--max-num-seqs", "8", "--max-num-batched-tokens", "64"),
    *("--block-size", "4", "--cudagraph-capture-sizes", "8", "16"),
]


class Run:
    """The example, and a watcher that keeps each version of its policy and of its samples."""

    def __init__(self, stack, daemon, log, model, steps, *flags):
        self.model, self.steps, self.log = model, steps, log
        self._where = {"dir": daemon.dir, "namespace": log.stem}
        self._over = False
        self._notes = Notes(log.with_suffix(".notes"))
        env = daemon.env | simulate.torch_environment() | self._notes.env
        threads = stack.enter_context(ThreadPoolExecutor())
        self._seen = [threads.submit(self._watch, name) for name in ("policy", "samples")]
        command = [sys.executable, REPO / "client/examples/rl_loop.py", "--model", model]
        self.process = subprocess.Popen(
            [*command, "--steps", str(steps), *FLAGS, *flags],
            env=env | {"COMMPOOL_NAMESPACE": log.stem},
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.callback(self._end)

    def _end(self):
        self._over = True
        self.process.send_signal(signal.SIGINT)
        self.process.wait(60)

    def _watch(self, name):
        seen = {}
        while self.steps not in seen and not self._over:
            with (
                contextlib.suppress(commpool.Timeout),
                fetch(name, newer_than=max(seen, default=-1), timeout=5, **self._where) as version,
            ):
                seen[version.version] = {key: x.clone() for key, x in version.items()}
        return seen

    def engines(self):
        """The pid of the engine that has served each version."""
        return re.findall(r"engine \(pid (\d+)\): version", self.log.read_text())

    def check(self):
        """Returns the greedy tokens of each version, which must be those of transformers."""
        assert self.process.wait(800) == 0, self.log.read_text()[-8000:]
        policies, samples = (each.result(30) for each in self._seen)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype="float32")
        said = []
        for version in range(self.steps + 1):
            model.load_state_dict(policies[version])
            said.append(samples[version]["tokens"][:, 0].tolist())
            for tokens in said[-1]:
                assert tokens[PROMPT:] == greedy(model, tokens[:PROMPT], LENGTH), version
        assert said[0] != said[-1], "an engine that kept its first weights would pass"
        # The example asks for float32. In bfloat16, rounding could choose a trained model's token.
        self._notes.check_defaults(torch.float32)
        return said


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_a_pretrained_model_learns_and_the_engine_serves_each_version(stack, tmp_path):
    # The engine's turn is 1.5 GiB, and the trainer's grows from 1.25 to 2.
    daemon = stack.enter_context(Daemon("--gpu-limit", "2304MiB", "--host-limit", "8GiB", sim=True))
    flags = "--gpu-memory-utilization", str(3 / 32), "--trainer-bytes", "1GiB"
    Run(stack, daemon, tmp_path / "run.log", PRETRAINED, 3, *flags).check()
    wait_until(lambda: not daemon.leases())


def test_two_runs_share_the_gpus_and_one_loses_its_engine_on_the_way(stack, tmp_path):
    daemon = stack.enter_context(Daemon("--gpu-limit", "384MiB", sim=True))
    flags = "--gpu-memory-utilization", str(1 / 64), "--trainer-bytes", "200MiB"
    tokenizer, runs = transformers.ByT5Tokenizer(), []
    for seed in 1, 2:
        folder = tmp_path / str(seed)
        small_model(seed, len(tokenizer)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        log = tmp_path / f"run-{seed}.log"
        runs.append(Run(stack, daemon, log, folder, 3, *flags, "--learning-rate", "0.02"))
    victim = runs[0]
    wait_until(lambda: victim.engines() or victim.process.poll() is not None, 600)
    assert victim.engines(), victim.log.read_text()[-8000:]
    os.kill(int(victim.engines()[0]), signal.SIGKILL)

    first, second = (run.check() for run in runs)
    assert all(ours not in second for ours in first)
    assert [len(set(run.engines())) for run in runs] == [2, 1]
    wait_until(lambda: not daemon.leases())

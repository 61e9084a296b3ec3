"""FSDP2 on gloo, bit for bit as stock, while the daemon is restarted."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

import commpool.torch
from harness import wait_until
from ranks import run_ranks
from training import new_model, outcome, plain_steps

RANKS = 2
STEPS = 6
IRREGULAR_STEP = 4


class Cues:
    """Holds the ranks before each step, and after the last, until the test lets them go on."""

    def __init__(self, dir):
        self._dir = dir

    def wait(self, step):
        (self._dir / f"{step}.{dist.get_rank()}").touch()
        wait_until(
            lambda: any((self._dir / f"go{n}").exists() for n in range(step, STEPS + 1)), 200
        )

    def reached(self, step):
        return all((self._dir / f"{step}.{rank}").exists() for rank in range(RANKS))

    def let_through(self, step):
        (self._dir / f"go{step}").touch()

    def run_until(self, step, job):
        self.let_through(step - 1)
        wait_until(lambda: job.result() if job.done() else self.reached(step), 200)


def train(cues, irregular):
    """Returns the calls that it had made to the daemon before each step, and after the last."""

    def steps(model, before_step=lambda _: None):
        losses = plain_steps(model, STEPS)
        for step in range(STEPS):
            before_step(step)
            if irregular and step == IRREGULAR_STEP:
                # Every unit is gathered at once, which the plan has no room for.
                for gather in [unit.unshard(async_op=True) for unit in (model, *model.blocks)]:
                    gather.wait()
            yield next(losses)
        before_step(STEPS)

    def before_step(step):
        calls.append(pool.stats().daemon_calls)
        cues.wait(step)

    stock, model, calls = outcome(new_model(), steps), new_model(), []
    with commpool.torch.install(model, poison=True) as pool:
        assert outcome(model, lambda model: steps(model, before_step)) == stock
    return calls


def with_ranks(daemon, dir, irregular, direct):
    cues = Cues(dir)
    with ThreadPoolExecutor() as threads:
        job = threads.submit(run_ranks, daemon, RANKS, train, cues, irregular)
        try:
            direct(cues, job)
        finally:
            cues.let_through(STEPS)
    calls = job.result()
    wait_until(lambda: daemon.leases() == [])
    return calls


def test_training_goes_on_without_a_pause_through_a_kill_and_a_restart(daemon, tmp_path):
    def direct(cues, job):
        cues.run_until(1, job)
        leases = daemon.states()
        assert len(leases) == RANKS
        for how, step in (signal.SIGKILL, 2), (signal.SIGTERM, 4):
            with daemon.away(how):
                cues.run_until(step, job)  # A whole step with no daemon.
            cues.run_until(step + 1, job)
            wait_until(lambda: daemon.states() == leases)

    for calls in with_ranks(daemon, tmp_path, False, direct):
        assert len(set(calls[1:])) == 1


def test_first_and_irregular_steps_that_fall_in_the_gap_wait_for_the_daemon(start_daemon, tmp_path):
    daemon = start_daemon("--lease-ttl", "2m")

    def direct(cues, job):
        for step in 0, IRREGULAR_STEP:
            cues.run_until(step, job)
            with daemon.away():
                cues.let_through(step)
                time.sleep(1)  # The gap is what is tested.
                assert not cues.reached(step + 1)

    for calls in with_ranks(daemon, tmp_path, True, direct):
        assert calls[0] < calls[1] == calls[IRREGULAR_STEP] < calls[IRREGULAR_STEP + 1]

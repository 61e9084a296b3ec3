"""FSDP2 on gloo, through a real daemon."""

import gc
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils._python_dispatch import TorchDispatchMode

import commpool.torch
from commpool.torch._core.dlpack import borrow
from harness import BUILD, COMMPOOLCTL, REPO, run, wait_until
from ranks import run_ranks
from training import (
    BUFFERS_IN_A_STEP,
    batches,
    compare_with_stock,
    new_model,
    outcome,
    plain_steps,
)


def bf16_model():
    return new_model(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


@pytest.mark.parametrize("make", [new_model, bf16_model])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_training_equals_stock_bit_for_bit(daemon, size, make):
    for stats in run_ranks(daemon, size, compare_with_stock, make):
        steps = 4 if size > 1 else 0  # One rank runs no collective.
        assert (stats.steps, stats.acquires) == (steps, steps * BUFFERS_IN_A_STEP)
        assert stats.planned_acquires == stats.acquires * 3 // 4
    assert daemon.pool()["leased_bytes"] == 0


def releasing_too_soon():
    empty = commpool.torch.Pool.empty
    commpool.torch.Pool.empty = lambda pool, *a, **k: borrow(empty(pool, *a, **k))
    with pytest.raises(AssertionError):
        compare_with_stock()


def test_the_comparison_catches_a_buffer_that_is_released_too_soon(daemon):
    run_ranks(daemon, 2, releasing_too_soon)


def stats_after_each_step():
    model = new_model()
    pool = commpool.torch.install(model, check=True)
    return [pool.stats() for _ in plain_steps(model, 6)]


def test_a_steady_step_makes_no_daemon_call_and_leaves_the_pool_empty(daemon):
    first, second = run_ranks(daemon, 2, stats_after_each_step)
    assert first == second
    assert first[0].daemon_calls > 0
    assert {stats.daemon_calls for stats in first} == {first[0].daemon_calls}
    assert {(stats.live_bytes, stats.slabs, stats.plans) for stats in first} == {(0, 1, 1)}


def slab_addresses():
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:commpool" in line]
    return [range(int(begin, 16), int(end, 16)) for begin, end in spans]


def is_leased(tensor):
    return any(tensor.data_ptr() in slab for slab in slab_addresses())


def operands_and_gradients():
    operands = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                operands.extend(is_leased(arg) for arg in args if isinstance(arg, torch.Tensor))
            return operator(*args, **kwargs or {})

    model = new_model()
    commpool.torch.install(model)  # The model alone must keep the pool alive.
    gc.collect()
    with Watch():
        for _, tokens in zip(range(2), batches(), strict=False):
            model(tokens).backward()
    return operands, [is_leased(p.grad.to_local()) for p in model.parameters()]


@pytest.mark.oldest
def test_every_collective_operand_is_leased_and_no_gradient_is(daemon):
    for operands, gradients in run_ranks(daemon, 2, operands_and_gradients):
        assert operands == [True] * (2 * 2 * BUFFERS_IN_A_STEP)
        assert set(gradients) == {False}


def training_past(kill_daemon):
    def train(model):
        for step, loss in enumerate(plain_steps(model, 6)):
            if step == 1 and slab_addresses():
                dist.barrier()
                if dist.get_rank() == 0:
                    os.kill(kill_daemon, 9)
            yield loss

    return compare_with_stock(train=train)


def test_training_survives_the_daemons_death(daemon):
    run_ranks(daemon, 2, training_past, daemon.pid)
    assert daemon.process.wait() == -9


def refusals():
    with pytest.raises(commpool.InvalidArgument, match="no FSDP2 unit to hook in Linear"):
        commpool.torch.install(torch.nn.Linear(2, 2))
    model = new_model()
    with pytest.raises(commpool.Unavailable, match="no commpool daemon"):
        commpool.torch.install(model, dir="/tmp/commpool-none")
    pool = commpool.torch.install(model)
    with pytest.raises(commpool.InvalidArgument, match="has done so before"):
        commpool.torch.install(model)
    pool.close()
    assert outcome(model, plain_steps) == outcome(new_model(), plain_steps)
    assert pool.stats().acquires == 0


def test_install_refuses_what_it_cannot_hook_and_leaves_the_model_as_it_was(daemon):
    run_ranks(daemon, 2, refusals)


def test_the_demo_trains_and_leaves_the_pool_at_zero():
    env = os.environ | {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    demo = (sys.executable, REPO / "client/examples/train_fsdp2.py", "--steps", "3")
    done = run(COMMPOOLCTL, "run", "--", *demo, env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("  equal\n") == 3
    assert done.stdout.count(" active ") == 2
    assert "simulated" not in done.stdout.lower()


def test_a_trainer_exits_cleanly_with_buffers_still_alive(daemon):
    script = """
import threading, torch, commpool.torch
pool = commpool.torch.Pool()
kept = [pool.empty(1000).fill_(1), commpool.connect().group("raw").acquire(1 << 20)]
kept += [memoryview(kept[1]), torch.from_dlpack(kept[1]), kept]
def churn():
    while True:
        group.acquire(4096).release()
group = commpool.connect().group("busy")
threading.Thread(target=churn, daemon=True).start()
"""
    done = run(sys.executable, "-c", script, env=daemon.env)
    assert (done.returncode, done.stderr) == (0, "")
    wait_until(lambda: daemon.pool()["leased_bytes"] == 0)

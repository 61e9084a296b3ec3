"""How long an FSDP2 step takes, with the model and the training loop of the example."""

import functools
import os
import pickle
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from layout import Daemon, example
from table import Row, Table, at_most, seconds
from torch.distributed.device_mesh import init_device_mesh
from turns import paired_ratio, seconds_of, take_turns

import commpool.torch

demo, llama = example("train_fsdp2"), example("llama")

# Narrow, so that little arithmetic hides the cost of a buffer.
SHAPE = llama.Shape(vocabulary=512, width=128, hidden=352, layers=3)


def on_ranks(daemon, work, *, gpu):
    """Runs `work(device)` on the ranks of a new process group, and returns rank 0's result.

    With no `daemon` they use the one that this process would.
    """
    environment = {"COMMPOOL_POISON": "0"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    if daemon:
        environment["COMMPOOL_DIR"] = str(daemon.dir)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            _rank,
            (Path(scratch), environment, work),
            demo.RANKS,
            # Forking saves importing torch again, but CUDA does not survive it.
            start_method="spawn" if gpu else "fork",
        )
        return pickle.loads(Path(scratch, "result").read_bytes())


def _rank(rank, scratch, environment, work):
    os.environ.update(environment)
    device = demo.join(rank, scratch / "store")
    torch.use_deterministic_algorithms(False)  # It makes torch.empty fill its memory.
    result = work(device)
    if rank == 0:
        (scratch / "result").write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def _new_model(device):
    torch.manual_seed(0)
    return llama.shard(llama.Llama(SHAPE), mesh=init_device_mesh(device.type, (demo.RANKS,)))


def time_steps(device, rounds, peers):
    """Trains a model through commpool, and one for each peer, a step at a time in turns.

    `peers` maps a name to a function that sets up a model. Returns each model's step times.
    """
    models = {name: _new_model(device) for name in ["commpool", *peers]}
    for name, set_up in peers.items():
        set_up(models[name])

    def time_step(steps):
        dist.barrier()
        torch.get_device_module(device).synchronize()
        # A step ends by reading its loss, which waits for the device.
        return seconds_of(lambda: next(steps))

    rivals = {
        name: functools.partial(time_step, demo.train(model, device, sys.maxsize))
        for name, model in models.items()
    }
    with commpool.torch.install(models["commpool"]) as pool:
        take_turns(rivals, 3)
        before = pool.stats()
        times = take_turns(rivals, rounds)
        after = pool.stats()
        planned = after.planned_acquires - before.planned_acquires
        if not 0 < planned == after.acquires - before.acquires:
            raise RuntimeError(f"the steps did not keep to a plan:\n{pool.report()}")
        if device.type == "cuda" and not after.registered_bytes:
            raise RuntimeError(f"the plan's slab is not registered:\n{pool.report()}")
    slowest = torch.tensor(list(times.values()), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return dict(zip(times, slowest.tolist(), strict=True))


def step_row(measure, ours, peer, theirs, target=None):
    measure = f"{measure}, {len(ours)} pairs"
    medians = statistics.median(ours), peer, statistics.median(theirs)
    return Row(measure, seconds, *medians, target, paired_ratio(ours, theirs))


def _leave_stock(model):
    pass


def step(quick):
    peers = {"stock": _leave_stock, "control": _leave_stock}
    work = functools.partial(time_steps, rounds=2 if quick else 400, peers=peers)
    with Daemon() as daemon:
        times = on_ranks(daemon, work, gpu=False)
    stock = ("stock FSDP2", times["stock"])
    return Table.of(
        [
            step_row("FSDP2 step on gloo", times["commpool"], *stock, at_most(1.02)),
            step_row("Control: a second stock model", times["control"], *stock),
        ]
    )

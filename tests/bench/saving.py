"""The memory of an unchanged FSDP2 or DDP job, with commpool and without. One GPU is enough."""

import argparse
import functools
import os
import time
from unittest import mock

import hollow
import on_simulated_gpus
import torch
import torch.distributed as dist
from hollow import Job
from layout import harness, models
from table import Row, Table, Target, at_most, record_table, size
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from turns import paired_row, take_turns

import commpool.torch
from commpool.torch._core import splits

GIB = 1 << 30
STOCK = "stock FSDP2"
NAMES = {"LLAMA3_8B": "Llama-3-8B", "LLAMA3_70B": "Llama-3-70B", "MOE_16B": "MoE 16B"}
LESS = Target("under 1.00x", lambda row: row.ratio < 1)
HUGE_CARD = {"COMMPOOL_SIM_GPU_BYTES": 400 * GIB}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def peaks(options):
    """With commpool, without it, and what the job needs by itself."""
    stock, needed, _ = hollow.run(Job(**options), with_pool=False)
    return hollow.run(Job(**options), with_pool=True)[0], stock, needed


def smallest_cards():
    """For Llama-3-8B with commpool and without, to the nearest 64 MiB."""

    def smallest(with_pool):
        fails, runs = 24 * 16, 40 * 16
        while runs - fails > 1:
            middle = (fails + runs) // 2
            if hollow.runs_on(middle * GIB // 16, Job(), with_pool):
                runs = middle
            else:
                fails = middle
        return runs * GIB // 16

    return smallest(True), smallest(False)


def host_times(rounds):
    """Llama-3-8B at a 64th of its width, with pieces a 4,096th of their size: the same units are
    split. The clock is the calling thread's own, and stops before the GPU is waited for."""
    shape = models.Shape(128256 // 64, 64, 32, 4, 1, 14336 // 64)

    def step(model):
        tokens = torch.zeros(1, 2, dtype=torch.long, device="cuda")
        torch.cuda.synchronize()
        start = time.thread_time()
        model(tokens).sum().backward()
        model.zero_grad()
        return time.thread_time() - start

    with (
        hollow.rank(with_pool=True) as pool,
        mock.patch.object(splits, "SMALLEST_PIECE", splits.SMALLEST_PIECE // 4096),
        torch.autograd.set_multithreading_enabled(False),
    ):
        made = {name: hollow.sharded(Job(), shape).to_empty(device="cuda") for name in "ab"}
        commpool.torch.install(made["a"], pool=pool)
        rivals = {"commpool": made["a"], STOCK: made["b"]}
        rivals = {name: functools.partial(step, model) for name, model in rivals.items()}
        take_turns(rivals, 4)
        if "in pieces for 4 of 34 units" not in pool.report():
            raise RuntimeError(f"other units are split than at the true size:\n{pool.report()}")
        return take_turns(rivals, rounds)


class _Written(TorchDispatchMode):
    """Counts the bytes of each operator's first result, unless that is a view."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if torch.is_tensor(result) and not func.is_view:
            self.bytes += result.nbytes
        return result


def ddp():
    """With commpool and without: the card's peak in any step, and what a steady step writes."""

    def train(install, width=2048):
        hollow.clear()
        before, peak = hollow.used(), 0
        layers = torch.nn.Sequential(*(torch.nn.Linear(width, width, False) for _ in range(16)))
        pool = install(model := DistributedDataParallel(layers.cuda()))
        for _ in range(3):
            with _Written() as written:
                loss = model(torch.ones(1, width, device="cuda")).sum()
                peak = max(peak, hollow.used() - before)
                loss.backward()
            peak = max(peak, hollow.used() - before)
            model.zero_grad()
        if pool:
            if pool.stats().live_bytes < 256 << 20:
                raise RuntimeError(pool.report())
            pool.close()
        return peak, written.bytes

    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    results = []
    for install in commpool.torch.install, lambda model: None:
        # After a tiny model, neither the libraries nor autograd's thread keep a large segment.
        train(lambda model: None, width=8)
        results.append(train(install))
    dist.destroy_process_group()
    return results


def _model_rows(model, version, figures):
    (ours, stock, needed), name = figures, f"{NAMES[model]}, torch {version}"
    yield Row(f"Communication: {name}", size, ours - needed, STOCK, stock - needed, at_most(0.4))
    yield Row(f"In all: {name}", size, ours, STOCK, stock, LESS)


def _other_rows(call, rounds):
    for name, options in {
        "two micro-batches": {"batches": 2},
        "no resharding": {"reshard": False},
    }.items():
        ours, stock, _ = call("peaks", options)
        yield Row(f"In all: Llama-3-8B, {name}", size, ours, STOCK, stock, LESS)
    ours, stock = call("smallest_cards")
    yield Row("The smallest card for Llama-3-8B", size, ours, STOCK, stock, at_most(1.06))
    measure = f"The host's time to queue a step, {rounds} pairs"
    yield paired_row(call("host_times", rounds), measure, "commpool", STOCK, STOCK, at_most(1.02))
    yield from _ddp_rows(call("ddp"))


def _ddp_rows(figures):
    (peak, written), (stock_peak, stock_written) = figures
    yield Row("In all: DDP", size, peak, "stock DDP", stock_peak, at_most(1.01))
    yield Row("Written in a step of DDP", size, written, "stock DDP", stock_written, at_most(1))


def _simulated(function, *arguments, **options):
    return on_simulated_gpus.call(f"saving:{function}", *arguments, **HUGE_CARD | options)


def saving(quick):
    rows = list(_model_rows("LLAMA3_8B", "2.16", _simulated("peaks", {})))
    if quick:
        return Table.of([*rows, *_ddp_rows(_simulated("ddp"))], on_simulated_gpus.DEVICE)
    for model in list(NAMES)[1:]:
        rows += _model_rows(model, "2.16", _simulated("peaks", {"model": model}))
    for model in NAMES:
        figures = _simulated("peaks", {"model": model}, python=harness.BUILD / "oldest/bin/python")
        rows += _model_rows(model, "2.11", figures)
    ours, stock, _ = _simulated("peaks", {}, **EXPANDABLE)
    rows.append(Row("In all: Llama-3-8B, expandable segments", size, ours, STOCK, stock, LESS))
    return Table.of([*rows, *_other_rows(_simulated, 150)], on_simulated_gpus.DEVICE)


def _on_this_card(small):
    if small:  # The simulated card is far too small for the rest.
        yield paired_row(host_times(2), "The host's time", "commpool", STOCK, STOCK, None)
        return
    version = ".".join(torch.__version__.split(".")[:2])
    for model in "LLAMA3_8B", "MOE_16B":
        yield from _model_rows(model, version, peaks({"model": model}))
    yield from _other_rows(lambda name, *arguments: globals()[name](*arguments), 50)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="for the simulated GPU")
    os.environ["COMMPOOL_POISON"] = "0"
    known = []
    for row in _on_this_card(parser.parse_args().small):
        known.append(row)
        record_table("Memory beside stock PyTorch", known)

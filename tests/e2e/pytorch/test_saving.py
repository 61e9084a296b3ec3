"""What makes FSDP2 take less memory than stock: reductions in pieces, and gradients that take the
place of activations. test_as_stock.py and test_stream_safety.py run every script in pieces too."""

import importlib
import itertools
import re
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import commpool.torch
from commpool.torch._trainers.reduction import ReduceScatter
from harness import REPO, GiB, MiB
from llama import Llama, shard
from loops import in_pieces
from ranks import run_ranks
from scripts_fsdp import in_precision, mesh
from training import TINY, batches, compare_with_stock, new_model, plain_steps


def watch_messages():
    """Returns a list that gets the size of each reduce-scatter's input from now on."""
    sizes, reduce = [], ReduceScatter._reduce

    def watched(self, output, source, *arguments):
        sizes.append(source.nbytes)
        reduce(self, output, source, *arguments)

    ReduceScatter._reduce = watched
    return sizes


def with_one_large_unit():
    """The table has 100 MiB of gradients in float32, and an odd number of rows."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(102401, 256), nn.Linear(256, 256))
    for unit in *model, model:
        fsdp.fully_shard(unit, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def at_the_defaults():
    def gradients(install):
        pool = install(model := with_one_large_unit())
        for _ in range(2):
            model.zero_grad()
            model(torch.arange(dist.get_rank(), 102401, 512).cuda()).square().sum().backward()
        return [p.grad.to_local().cpu() for p in model.parameters()], pool

    stock, sizes, results = gradients(lambda model: None)[0], watch_messages(), {}
    for split in True, False:
        sizes.clear()
        ours, pool = gradients(lambda m, s=split: commpool.torch.install(m, split_reductions=s))
        assert all(map(torch.equal, ours, stock))
        results[split] = sizes[len(sizes) // 2 :], pool.stats(), pool.report()
        pool.close()
    return results, commpool.torch.estimate(with_one_large_unit())


@pytest.mark.oldest
def test_only_the_unit_that_sets_the_peak_is_split_and_one_option_keeps_it_whole(gpus):
    results, estimate = run_ranks(gpus, 2, at_the_defaults)[0]
    (small, *pieces), stats, report = results[True]
    (same, whole), flat_stats, flat_report = results[False]
    assert small == same < MiB
    assert (len(pieces), sum(pieces)) == (3, whole)
    assert min(pieces) >= 32 * MiB
    assert stats.reserved_bytes == estimate.commpool_bytes < 0.7 * flat_stats.reserved_bytes
    assert "in pieces for 1 of 2 units" in report
    assert "whole for 1 of the largest units: split_reductions is off" in flat_report


def with_its_own_input_fn():
    model = new_model()
    stock = torch.distributed.fsdp._fully_shard._fsdp_collectives._default_reduce_scatter_input_fn
    model.set_reduce_scatter_input_fn(lambda *gradients, **how: stock(*gradients, **how))
    return model


def reports():
    said = []
    for model in in_precision(torch.float16, torch.float16), with_its_own_input_fn():
        with in_pieces(), commpool.torch.install(model) as pool:
            list(plain_steps(model, 1))
            said.append(pool.report())
    return said


def test_the_report_says_why_a_large_reduction_stays_whole(gpus):
    in_float16, by_the_script = run_ranks(gpus, 2, reports)[0]
    assert "whole for 4 of the largest units: FSDP2 divides a whole input of" in in_float16
    assert "the script has set an input function" in by_the_script


def tensor_parallel():
    torch.manual_seed(0)
    model, both = Llama(replace(TINY, hidden=40)).cuda(), mesh(dp=2, tp=2)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, both["tp"], plan)
    return shard(model, mesh=both["dp"])


def stepping_in_backward():
    model = new_model()
    for parameter in model.parameters():

        def step(parameter):
            parameter.detach().sub_(parameter.grad, alpha=0.1)
            parameter.grad = None

        parameter.register_post_accumulate_grad_hook(step)
    return model


def in_pieces_as_stock(make):
    sizes = watch_messages()
    with in_pieces():
        compare_with_stock(make)
    assert len(sizes) == 4 * 4 * (TINY.layers + 1), sizes


@pytest.mark.parametrize(("make", "ranks"), [(tensor_parallel, 4), (stepping_in_backward, 2)])
def test_pieces_give_stocks_results(start_gpus, make, ranks):
    run_ranks(start_gpus(COMMPOOL_SIM_SEED=0), ranks, in_pieces_as_stock, make)


def failing_in_backward(model):
    """The gradients of the last block are dropped while their reduction is still queued."""
    list(plain_steps(model, 2))
    hook = model.blocks[1].register_full_backward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(next(batches())).backward()
    hook.remove()
    sizes = [p.grad.to_local().untyped_storage().nbytes() for p in model.blocks[2].parameters()]
    model.zero_grad()
    sevens = [torch.full((size // 4,), 7.0, device="cuda") for size in sizes * 4]
    torch.cuda.current_stream().synchronize()
    model.reset_iter_state()
    torch.cuda.synchronize()
    assert all(each.eq(7).all() for each in sevens)
    yield from plain_steps(model)


def retrying():
    with in_pieces():
        compare_with_stock(train=failing_in_backward)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_backward_pass_that_fails_harms_no_other_tensor_and_can_be_retried(start_gpus, seed):
    run_ranks(start_gpus(COMMPOOL_SIM_SEED=seed), 2, retrying)


def streams_of_gradients():
    def streams(model):
        addresses = [p.grad.to_local().data_ptr() for p in model.parameters()]
        return {
            segment["stream"]
            for segment in torch.cuda.memory_snapshot()
            for address in addresses
            if 0 <= address - segment["address"] < segment["total_size"]
        }

    bf16 = torch.bfloat16
    for model in new_model(), in_precision(bf16, bf16), new_model(mesh=mesh(replicate=1, shard=2)):
        with commpool.torch.install(model):
            for tokens in itertools.islice(batches(), 2):
                model(tokens).backward()
                assert streams(model) == {torch.cuda.current_stream().cuda_stream}


@pytest.mark.oldest
def test_gradients_are_in_the_memory_of_the_stream_that_computes(gpus):
    run_ranks(gpus, 2, streams_of_gradients)


def said_and_measured(options):
    sys.path.append(str(REPO / "tests/bench"))
    hollow = importlib.import_module("hollow")
    job = hollow.Job(**options)
    stock, (ours, _, report) = hollow.run(job, False)[0], hollow.run(job, True)

    def step(forward):
        for _ in range(job.batches):
            forward().backward()

    with torch.device("meta"):
        model = hollow.models.Decoder(hollow.models.LLAMA3_8B)
    estimate = commpool.torch.estimate(model, world_size=8, shard=hollow.models.shard, step=step)
    return stock - ours, report, str(estimate)


@pytest.mark.parametrize("options", [{}, {"batches": 2}], ids=["plain", "accumulating"])
def test_the_first_line_says_what_torchs_allocator_shows(start_gpus, options):
    gpus = start_gpus(COMMPOOL_SIM_GPU_BYTES=80 * GiB, COMMPOOL_POISON=0)
    ((saved, *texts),) = run_ranks(gpus, 1, said_and_measured, options, joined=False)
    for text in texts:
        said = re.match(r"commpool saves about ([\d.]+) GiB on each GPU, against stock FSDP2", text)
        assert float(said[1]) == pytest.approx(saved / GiB, abs=0.2)

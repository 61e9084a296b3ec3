"""Scripts that finish on stock PyTorch finish with commpool, with the same results."""

import functools
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import commpool.torch
import scripts_ddp
import scripts_fsdp
from ranks import run_ranks
from training import batches, new_model

TABLES = {"DDP": scripts_ddp.SCRIPTS, "FSDP2": scripts_fsdp.SCRIPTS}


def cases(but):
    return [(table, name) for table in TABLES for name in TABLES[table] if but not in name]


def with_and_without(table, name):
    pools = []

    def install(model):
        # On the host, `check` is what makes the ranks meet as registration does on a GPU.
        pools.append(commpool.torch.install(model, poison=True, check=True, timeout=20))

    script = TABLES[table][name]
    assert script(lambda model: None) == script(install)
    for pool in pools:
        assert pool.stats().acquires > 0 or ": no: " in pool.report(), "it did nothing, in silence"


@pytest.mark.parametrize(("table", "name"), cases(but="on a GPU"))
def test_on_three_ranks_of_gloo(daemon, table, name):
    run_ranks(daemon, 3, with_and_without, table, name)


@pytest.mark.parametrize(("table", "name"), cases(but="on the host"))
def test_on_two_simulated_gpus(gpus, table, name):
    run_ranks(gpus, 2, with_and_without, table, name)


@pytest.mark.parametrize(
    ("table", "maker", "wrapper"),
    [("DDP", DistributedDataParallel, DistributedDataParallel), ("FSDP2", fully_shard, FSDPModule)],
)
def test_every_option_and_method_has_a_script(table, maker, wrapper):
    public = {*inspect.signature(maker).parameters, *vars(wrapper)}
    tried = {word for name in TABLES[table] for word in name.partition(",")[0].split()}
    # It needs NCCL's device-side interface, which the simulated GPU lacks.
    tried.add("set_symm_mem_for_comm")
    assert {name for name in public if not name.startswith("_")} <= tried


def report_after_joining():
    pools = []
    scripts_ddp.joining(lambda model: pools.append(commpool.torch.install(model)))
    return pools[0].report()


@pytest.mark.oldest
def test_the_report_says_what_was_left_to_stock_ddp(gpus):
    assert "all-reduce: no: under join()" in run_ranks(gpus, 2, report_after_joining)[0]


def calling_a_frozen_model():
    model = new_model(reshard_after_forward=True).requires_grad_(False)
    pool, tokens = commpool.torch.install(model), next(batches())
    return [[model(tokens), pool.stats()][1] for _ in range(4)]


def test_a_frozen_model_settles_without_no_grad(daemon):
    first, *_, last = run_ranks(daemon, 2, calling_a_frozen_model)[0]
    assert (last.steps, last.daemon_calls) == (4, first.daemon_calls)
    assert last.planned_acquires == 3 * first.acquires


def on_the_fake_backend():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model = new_model()
    with pytest.raises(commpool.Unsupported, match="fake backend"):
        commpool.torch.install(model)
    model(next(batches())).backward()


def test_the_fake_backend_is_refused_by_name_and_the_model_left_as_it_was(daemon):
    run_ranks(daemon, 1, on_the_fake_backend, joined=False)


@pytest.mark.parametrize("size", [None, 4])
def test_an_estimate_leaves_no_tensor_without_data_in_a_models_caches(size):
    @functools.lru_cache(size)
    def positions(length):
        return {"of": (torch.arange(length),)}

    class Positional(nn.Linear):
        def forward(self, x):
            return super().forward(x) + positions(4)["of"][0]

    model, x = nn.Sequential(Positional(4, 4)), torch.ones(4)
    commpool.torch.estimate(model, x, world_size=2)
    assert type(model(x)) is torch.Tensor

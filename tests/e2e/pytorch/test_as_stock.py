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
from ranks import run_ranks
from scripts import TABLES, cases_on_gpus, compare
from training import TINY, batches, new_model

HOST_ONLY = [(table, name) for table in TABLES for name in TABLES[table] if "on the host" in name]
# Their ranks differ in what they do, or they divide by the number of ranks: by two, that is exact.
NEED_THREE_RANKS = [
    ("DDP", "join"),
    ("DDP", "join, over all ranks"),
    ("DDP", "join_hook join_device join_process_group, with ZeRO"),
    ("DDP", "forward, on one rank alone"),
    ("DDP", "no_sync"),
    ("DDP", ", plain"),
    ("DDP", "batched_grad_copy"),
    ("FSDP2", "module mesh reshard_after_forward, generating unevenly"),
    ("FSDP2", "set_requires_gradient_sync"),
    ("FSDP2", "set_force_sum_reduction_for_comms"),
]


@pytest.mark.parametrize(("table", "name"), HOST_ONLY + NEED_THREE_RANKS)
def test_on_three_ranks_of_gloo(daemon, table, name):
    run_ranks(daemon, 3, compare, table, name)


@pytest.mark.parametrize(("table", "name", "ranks"), cases_on_gpus(streams=False))
def test_on_simulated_gpus(gpus, table, name, ranks):
    """test_stream_safety.py has the rest."""
    run_ranks(gpus, ranks, compare, table, name)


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


def calling_a_frozen_model():
    model = new_model(reshard_after_forward=True).requires_grad_(False)
    pool, tokens = commpool.torch.install(model), next(batches())
    return [[model(tokens), pool.stats()][1] for _ in range(4)]


def test_a_frozen_model_settles_without_no_grad(daemon):
    first, *_, last = run_ranks(daemon, 2, calling_a_frozen_model)[0]
    assert (last.steps, last.daemon_calls) == (4, first.daemon_calls)
    assert last.planned_acquires == 3 * first.acquires


def without_a_backward_pass(model, tokens):
    model(tokens)


@torch.no_grad()
def block_by_block(model, _tokens):
    x = torch.ones(2, 8, TINY.width)
    for block in model.blocks:
        x = block(x)


def settling(call):
    model = new_model(reshard_after_forward=True)
    pool, tokens = commpool.torch.install(model, check=True), next(batches())
    model(tokens).backward()
    *_, before, _, _, _, after = [[call(model, tokens), pool.stats()][1] for _ in range(16)]
    assert after.daemon_calls == before.daemon_calls
    assert after.planned_acquires - before.planned_acquires == after.acquires - before.acquires > 0


@pytest.mark.parametrize("call", [without_a_backward_pass, block_by_block])
def test_a_loop_that_no_hook_sees_is_planned_all_the_same(daemon, call):
    run_ranks(daemon, 2, settling, call)


def on_the_fake_backend():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model = new_model()
    with pytest.raises(commpool.Unsupported, match="fake backend"):
        commpool.torch.install(model)
    model(next(batches())).backward()


def test_the_fake_backend_is_refused_by_name_and_the_model_left_as_it_was(daemon):
    run_ranks(daemon, 1, on_the_fake_backend, joined=False)


def positions():
    return {"of": (torch.arange(4.0),)}


BY_KEY, IN_ORDER, LAZILY = {}, [], None


def in_a_dict(_):
    return BY_KEY.setdefault(4, positions())


def in_a_list(_):
    IN_ORDER.append(positions())
    return IN_ORDER[0]


def in_a_global(_):
    global LAZILY
    LAZILY = LAZILY or positions()
    return LAZILY


def in_the_class(module):
    if not hasattr(Positional, "kept"):
        Positional.kept = positions()
    return module.kept


class Positional(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.cached(self)["of"][0]


def estimated(cached):
    model, x = nn.Sequential(Positional(4, 4)), torch.ones(4)
    model[0].cached = cached
    commpool.torch.estimate(model, x, world_size=2)
    return model(x)


def by_functools(size):
    cached = functools.lru_cache(size)(positions)
    return lambda _: cached()


@pytest.mark.parametrize(
    "cached", [by_functools(None), by_functools(4), in_a_dict, in_a_list, in_a_global, in_the_class]
)
def test_an_estimate_leaves_no_tensor_without_data_in_a_models_caches(cached):
    assert type(estimated(cached)) is torch.Tensor


def test_a_tensor_without_data_that_cannot_be_found_gives_an_error_and_no_result():
    hidden = {}
    with pytest.raises(AssertionError, match="FakeTensor"):
        estimated(lambda _: hidden.setdefault(4, positions()))

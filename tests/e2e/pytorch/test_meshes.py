"""Models whose collectives span several process groups, all served from one arena.

On simulated GPUs.
"""

import functools
import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import commpool.torch
from harness import COMMPOOLCTL, run
from llama import Llama, shard
from loops import settles, steps
from ranks import run_ranks
from scripts_fsdp import mesh, prefetching_model
from training import BUFFERS_IN_A_STEP, TINY, new_model, outcome, plain_steps


def hsdp_model():
    return new_model(mesh=mesh(replicate=2, shard=2))


def resharding_to_pairs():
    return new_model(reshard_after_forward=2)


def feed_forward(block):
    return [block.gate, block.up, block.down]


def experts_on_their_own_mesh():
    """Each pair of ranks shards feed-forward weights that the other pair does not have."""
    torch.manual_seed(0)
    model, experts = Llama(TINY), mesh(ep=2, experts=2)
    for block in model.blocks:
        for layer in feed_forward(block):
            layer.weight.data *= 1 + experts["ep"].get_local_rank()
            fully_shard(layer, mesh=experts["experts"])
    return shard(model, mesh=mesh(dp=4))


def a_mesh_for_each_parameter():
    torch.manual_seed(0)
    model = Llama(TINY)
    experts = {layer.weight for block in model.blocks for layer in feed_forward(block)}
    pairs = _fsdp_common.FSDPMeshInfo(mesh(ep=2, experts=2)["experts"], shard_mesh_dim=0)

    def place(parameter):
        return _fsdp_common.ShardPlacementResult(Shard(0), pairs) if parameter in experts else None

    return shard(model, mesh=mesh(dp=4), shard_placement_fn=place)


def tensor_parallel_model():
    torch.manual_seed(0)
    model, both = Llama(replace(TINY, hidden=40)), mesh(dp=2, tp=2)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, both["tp"], plan)
    return shard(model, mesh=both["dp"])


def sizes(labels):
    return [int(label.removesuffix("]").rpartition("[")[2]) for label in labels]


@pytest.mark.parametrize(
    ("make", "buffers", "group_sizes"),
    [
        (hsdp_model, BUFFERS_IN_A_STEP, [2]),
        # FSDP2 makes the smaller group anew for each unit.
        (resharding_to_pairs, BUFFERS_IN_A_STEP + 1, [4] + [2] * (TINY.layers + 1)),
        (experts_on_their_own_mesh, BUFFERS_IN_A_STEP + 9 * TINY.layers, [4, 2]),
        pytest.param(
            a_mesh_for_each_parameter,
            BUFFERS_IN_A_STEP + 3 * TINY.layers,
            [4, 2],
            marks=pytest.mark.skipif(
                not hasattr(_fsdp_common, "ShardPlacementResult"), reason="not in this torch"
            ),
        ),
        (tensor_parallel_model, BUFFERS_IN_A_STEP, [2]),
    ],
)
def test_one_slab_serves_all_of_a_models_process_groups(gpus, make, buffers, group_sizes):
    ranks = run_ranks(gpus, 4, settles, steps, make)
    assert len({stats.plan for stats in ranks}) == 1
    for stats in ranks:
        assert (stats.plans, len(stats.plan)) == (1, buffers)
        assert sizes(stats.process_groups) == group_sizes
        assert stats.communicators == stats.registrations == len(group_sizes)


def reducing_on_a_group_of_its_own():
    model = new_model()
    model.set_separate_reduce_scatter_group()
    return model


@pytest.mark.skipif(
    not hasattr(FSDPModule, "set_separate_reduce_scatter_group"), reason="not in this torch"
)
def test_a_separate_reduce_scatter_group_is_served_too(gpus):
    for stats in run_ranks(gpus, 2, settles, steps, reducing_on_a_group_of_its_own):
        assert sizes(stats.process_groups) == [2, 2]


def names_in_stats_and_leases():
    model = experts_on_their_own_mesh()
    with commpool.torch.install(model) as pool:
        list(plain_steps(model, 1))
        dist.barrier()
        leases = json.loads(run(COMMPOOLCTL, "leases", "--json").stdout)["leases"]
        dist.barrier()
        return pool.stats().process_groups, [lease["group"] for lease in leases]


def test_stats_and_leases_name_the_process_groups(gpus):
    for (whole, pair), leases in run_ranks(gpus, 4, names_in_stats_and_leases):
        assert whole.endswith("[4]")
        assert pair == "mesh_experts[2]"
        assert leases == [f"{whole}+{pair}"] * 4


def uninstalling():
    def train(model):
        for step, loss in enumerate(plain_steps(model)):
            if step == 1 and model is ours:
                pool.uninstall()
                uninstalled.append(pool.stats())
            yield loss

    ours, uninstalled = resharding_to_pairs(), []
    pool = commpool.torch.install(ours, poison=True, check=True)
    assert outcome(ours, train) == outcome(resharding_to_pairs(), train)
    assert uninstalled == [pool.stats()]
    return pool.stats()


def test_uninstall_gives_the_memory_back_and_training_goes_on_as_stock(gpus):
    for stats in run_ranks(gpus, 4, uninstalling):
        assert (stats.steps, stats.reserved_bytes) == (2, 0)


def installing_again():
    def train(model):
        for step, loss in enumerate(plain_steps(model)):
            if step == 1 and model is ours:
                pools[0].uninstall()
                pools.append(commpool.torch.install(model, poison=True))
            yield loss

    ours = new_model()
    pools = [commpool.torch.install(ours, poison=True)]
    assert outcome(ours, train) == outcome(new_model(), train)
    return [pool.stats() for pool in pools]


def test_a_model_may_be_installed_again_after_uninstall(gpus):
    for pools in run_ranks(gpus, 2, installing_again):
        assert [(stats.steps, stats.acquires) for stats in pools] == [
            (2, 2 * BUFFERS_IN_A_STEP)
        ] * 2


def without_and_with_async_op(depth):
    makers = [functools.partial(prefetching_model, depth, async_op) for async_op in (False, True)]
    return [settles(steps, make) for make in makers]


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_async_unshard_saves_nothing_at_equal_prefetch_depth(gpus, depth):
    for plain, asynchronous in run_ranks(gpus, 2, without_and_with_async_op, depth):
        assert plain.planned_bytes == asynchronous.planned_bytes
        assert plain.reserved_bytes == asynchronous.reserved_bytes


def test_at_a_forward_peak_async_unshard_saves_only_the_buffer_that_fsdp_keeps(gpus):
    """Without it, FSDP2 holds a unit's gathered buffer until the next unit's turn. That shows
    when the whole model is prefetched at once, and it is live memory, not fragmentation."""
    for plain, asynchronous in run_ranks(gpus, 2, without_and_with_async_op, TINY.layers):
        root, *blocks = [entry.size for entry in plain.plan[: 1 + TINY.layers]]
        assert (plain.planned_bytes, asynchronous.planned_bytes) == (
            root + sum(blocks),
            sum(blocks),
        )

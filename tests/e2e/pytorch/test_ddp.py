"""DistributedDataParallel on simulated GPUs and on gloo, through a real daemon."""

import functools

import pytest
import torch

import commpool.torch
from ranks import run_ranks
from training import batches, compare_with_stock, ddp_model, outcome, plain_steps


def accumulating(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = batches()
    for _ in range(4):
        with model.no_sync():
            model(next(data)).backward()
        loss = model(next(data))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        yield loss


def on_a_side_stream(model):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        losses = list(plain_steps(model))
    torch.cuda.current_stream().wait_stream(side)
    return losses


def skipping_a_block(model):
    blocks = model.module.blocks
    for step, loss in enumerate(plain_steps(model)):
        model.module.blocks = blocks if step % 2 else blocks[:2]
        yield loss
    model.module.blocks = blocks


VARIANTS = {
    "plain": ({}, plain_steps),
    "bucket_views": ({"gradient_as_bucket_view": True}, accumulating),
    "unused_parameters": ({"find_unused_parameters": True}, skipping_a_block),
    "static_graph": ({"static_graph": True}, plain_steps),
    "side_stream": ({}, on_a_side_stream),
}


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", VARIANTS)
def test_ddp_on_gpus_equals_stock_bit_for_bit(start_gpus, name, seed):
    options, train = VARIANTS[name]
    make = functools.partial(ddp_model, **options)
    for stats in run_ranks(start_gpus(COMMPOOL_SIM_SEED=seed), 2, compare_with_stock, make, train):
        assert stats.planned_acquires > 0
        assert (stats.registered_bytes, stats.live_bytes) == (stats.reserved_bytes, 0)


def test_ddp_on_three_hosts_equals_stock_bit_for_bit(daemon):
    for stats in run_ranks(daemon, 3, compare_with_stock, ddp_model, accumulating):
        assert stats.planned_acquires > 0
    assert daemon.pool()["leased_bytes"] == 0


def settling_and_leaving():
    model, stock = ddp_model(), ddp_model()
    pool = commpool.torch.install(model, check=True)
    with pytest.raises(commpool.InvalidArgument, match="cannot hook the DDP model"):
        commpool.torch.install(model)
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    settled = pool.stats()
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    assert pool.stats().daemon_calls == settled.daemon_calls
    assert settled.peak_live_bytes == sum(p.nbytes for p in model.parameters())
    pool.uninstall()
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    assert pool.stats().reserved_bytes == 0


@pytest.mark.oldest
def test_ddp_settles_at_one_copy_of_the_gradients_and_can_be_uninstalled(daemon):
    run_ranks(daemon, 2, settling_and_leaving)

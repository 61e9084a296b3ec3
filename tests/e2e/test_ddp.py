"""DistributedDataParallel on gloo, through a real daemon."""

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


@pytest.mark.parametrize(
    ("size", "options", "train"),
    [
        (2, {}, plain_steps),
        (3, {}, plain_steps),
        (2, {"gradient_as_bucket_view": True}, accumulating),
        (2, {"find_unused_parameters": True}, accumulating),
    ],
)
def test_ddp_equals_stock_bit_for_bit(daemon, size, options, train):
    make = functools.partial(ddp_model, **options)
    for stats in run_ranks(daemon, size, compare_with_stock, make, train):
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


def test_ddp_settles_at_one_copy_of_the_gradients_and_can_be_uninstalled(daemon):
    run_ranks(daemon, 2, settling_and_leaving)

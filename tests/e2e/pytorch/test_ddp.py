"""What DistributedDataParallel holds. Its training scripts are in scripts_ddp.py."""

import gc

import pytest
import torch
import torch.distributed as dist

import commpool.torch
from harness import wait_until
from ranks import run_ranks
from training import batches, ddp_model, outcome, plain_steps

CAN_MOVE = torch.__version__ >= "2.16"


def settling_and_leaving(options):
    model, stock = ddp_model(**options), ddp_model(**options)
    pool = commpool.torch.install(model, check=True)
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    if not CAN_MOVE:
        assert pool.report().startswith("commpool left this model to stock DDP: torch 2.11")
        return
    with pytest.raises(commpool.InvalidArgument, match="cannot hook the DDP model"):
        commpool.torch.install(model)
    settled = pool.stats()
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    assert pool.stats() == settled
    assert settled.peak_live_bytes == sum(p.nbytes for p in model.parameters())
    assert pool.report().startswith("commpool takes no more memory than stock DDP")
    for each in model, stock:  # These gradients must survive the move.
        each(next(batches())).backward()
    pool.uninstall()
    assert pool.stats().reserved_bytes == 0
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)


@pytest.mark.oldest
@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str
)
def test_ddps_own_buckets_move_into_the_pool_and_out_again(daemon, options):
    run_ranks(daemon, 2, settling_and_leaving, options)


def in_too_small_a_pool():
    model, stock = ddp_model(), ddp_model()
    pool = commpool.torch.install(model, check=True)
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    assert pool.stats().reserved_bytes == 0
    return pool.report()


def test_buckets_that_do_not_fit_stay_where_they_were_on_every_rank(start_daemon):
    daemon = start_daemon("--host-limit", "64KiB")  # Room for one rank's.
    for report in run_ranks(daemon, 2, in_too_small_a_pool):
        assert report.startswith("commpool left this model to stock DDP: the pool had no room")


def training_while_suspended():
    model, stock = ddp_model(), ddp_model()
    pool = commpool.torch.install(model)
    for call, inside in (pool.stats, True), (pool.suspend, False), (pool.resume, True):
        call()
        assert outcome(model, plain_steps) == outcome(stock, plain_steps)
        assert bool(pool.stats().live_bytes) == inside
    dist.barrier()
    del model
    wait_until(lambda: gc.collect() >= 0 and pool.stats().live_bytes == 0)


def test_buckets_leave_a_suspended_pool_come_back_and_end_with_their_model(daemon):
    run_ranks(daemon, 2, training_while_suspended)

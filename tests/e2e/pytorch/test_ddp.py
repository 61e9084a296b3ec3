"""What DistributedDataParallel holds. Its training scripts are in scripts_ddp.py."""

import pytest

import commpool.torch
from ranks import run_ranks
from training import ddp_model, outcome, plain_steps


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

"""No stream touches a buffer's memory before its earlier users are done, under any schedule of
FSDP2 or DDP. On the simulated GPU work runs late and in a seeded order, and freed memory is
poisoned, so a missing wait makes the result differ from stock's."""

import pytest
import torch

import commpool.torch
from commpool.torch import _internals
from loops import steps
from ranks import run_ranks
from scripts import cases_on_gpus, compare, repeat
from training import compare_with_stock, new_model


@pytest.mark.parametrize(("table", "name", "ranks"), cases_on_gpus(streams=True))
def test_training_equals_stock_bit_for_bit(start_gpus, table, name, ranks):
    """With seed 0 the least work runs that a wait needs. The others run more, in any order."""
    stock = run_ranks(start_gpus(), ranks, compare, table, name)
    for seed in 0, 1:
        daemon, split = start_gpus(COMMPOOL_SIM_SEED=seed), seed == len(name) % 2
        is_equal = run_ranks(daemon, ranks, repeat, table, name, split) == stock
        assert is_equal, f"with seed {seed}"


def blind_to_streams():
    _internals.groups.current_stream_getter = lambda device: lambda: 0
    with pytest.raises(AssertionError):
        compare_with_stock()


def test_the_comparison_catches_a_pool_that_knows_nothing_of_streams(gpus):
    run_ranks(gpus, 2, blind_to_streams)


def shards_after_training(registration):
    model = new_model()
    with commpool.torch.install(model, registration=registration):
        list(steps(model))
    return torch.cat([p.detach().to_local().flatten() for p in model.parameters()]).cpu().tolist()


def test_symmetric_kernels_on_three_ranks_round_differently_and_no_more(gpus):
    local, windows = (run_ranks(gpus, 3, shards_after_training, r) for r in ("local", "symmetric"))
    assert local != windows
    for ours, theirs in zip(windows, local, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)

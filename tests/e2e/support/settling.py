"""Compares a training loop with stock, and checks that the pool comes to rest under it."""

import itertools

import torch

import commpool.torch
from training import new_model, outcome


def watch(make, train, **options):
    """Asserts that `train` gives stock's losses and parameters, with freed buffers full of NaN.
    Returns the pool's stats at each loss that it yields."""
    stock = outcome(make(), train)
    model = make()
    history = []
    with commpool.torch.install(model, poison=True, **options) as pool:

        def watched(model):
            for loss in train(model):
                history.append(pool.stats())
                yield loss

        assert outcome(model, watched) == stock
    return history


def assert_settled(history, last):
    """The last steps ran from the plan alone, and every step left the pool empty."""
    assert [stats.live_bytes for stats in history] == [0] * len(history)
    for before, after in itertools.pairwise(history[-last - 1 :]):
        assert after.steps > before.steps
        assert after.acquires - before.acquires == after.planned_acquires - before.planned_acquires
        assert after.acquires > before.acquires
        assert (after.daemon_calls, after.plans) == (before.daemon_calls, before.plans)
        assert after.slabs == 1


def settles(train, make=new_model, last=2, **options):
    """Both of the above. The ranks compare every request unless told not to."""
    history = watch(make, train, **{"check": True} | options)
    assert_settled(history, last)
    return history[-1]


def prefetch(model, depth):
    """Has each unit gather the next `depth` ahead of itself. 0 leaves it to FSDP2."""
    blocks = list(model.blocks)
    model.set_modules_to_forward_prefetch(blocks[:depth])
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][:depth])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][:depth])
    return model


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()

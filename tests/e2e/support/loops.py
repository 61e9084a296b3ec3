"""What is checked of a training script: it equals stock, it settles, and it is safe on streams.

A script is given `install`, which may do nothing, and returns what must not differ. Most are a
`Loop`. The tables of them are in scripts_fsdp.py and scripts_ddp.py.
"""

import contextlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch

import commpool.torch
from commpool.torch._core import splits
from training import batches, device, new_model, outcome, plain_steps, sgd


@dataclass(frozen=True)
class Loop:
    """A script that makes a model, installs commpool, and trains. `train` yields once a step."""

    train: Callable = plain_steps
    make: Callable = new_model
    ranks: int = 2
    settles: int = 2  # How many of the last steps must run from the plan alone.
    expect: Callable = lambda stats: True  # Of the pool after the last step.
    streams: bool = False  # It runs again, with the streams' work in other orders.
    oldest: bool = False  # It runs on the oldest torch too.
    registration: str | None = None
    a_pool_each: bool = False  # For a list of models.

    def __call__(self, install):
        model = self.make()
        parts = model if self.a_pool_each else [model]
        pools = [install(part, registration=self.registration) for part in parts]
        histories = {pool: [] for pool in pools if pool}

        def watched(model):
            for loss in self.train(model):
                for pool, history in histories.items():
                    history.append(pool.stats())
                yield loss

        result = outcome(model, watched)
        for history in histories.values():
            self._check(history)
        return result

    def _check(self, history):
        last = history[-1]
        assert self.expect(last) or splits.SMALLEST_PIECE == 1, last
        registers = device().type == "cuda" and self.registration != "none"
        assert last.registered_bytes == registers * last.reserved_bytes
        if not self.settles:
            return
        assert [stats.live_bytes for stats in history] == [0] * len(history)
        for before, after in itertools.pairwise(history[-self.settles - 1 :]):
            assert after.steps > before.steps
            planned = after.planned_acquires - before.planned_acquires
            assert after.acquires - before.acquires == planned > 0
            assert (after.daemon_calls, after.plans) == (before.daemon_calls, before.plans)
            assert after.slabs == 1


@contextlib.contextmanager
def in_pieces():
    """Every reduction on a GPU is split, as only a large model's largest would be."""
    with (
        mock.patch.multiple(splits, SMALLEST_PIECE=1, _ALIGNMENT=4),
        mock.patch.object(splits.Splits, "_room", return_value=0),
    ):
        yield


def pooled(script, **options):
    """Returns the script's outcome, with freed buffers full of NaN, and each pool's last stats."""
    pools = []

    def install(model, **its_own):
        pools.append(commpool.torch.install(model, poison=True, timeout=60, **options, **its_own))
        return pools[-1]

    result, stats = script(install), [pool.stats() for pool in pools]
    for pool in pools:
        said = re.search(": no: |after the first step|left this model to stock", pool.report())
        assert pool.stats().acquires > 0 or said, "it did nothing, in silence"
        pool.close()
    return result, stats


def with_and_without(script):
    """Asserts that commpool changes nothing. Returns what `pooled` does."""
    stock = script(lambda model, **_: None)
    # On the host, `check` is what makes the ranks meet as registration does on a GPU.
    result, stats = pooled(script, check=True)
    assert result == stock
    return result, stats


def settles(train, make=new_model, last=2):
    """For a loop whose test has more to say. Returns the pool's last stats."""
    return with_and_without(Loop(train, make, settles=last))[1][0]


def loaded_batches():
    """Copying a batch to the GPU waits for the stream, which would leave less to go wrong."""
    return itertools.cycle(list(itertools.islice(batches(), 7)))


def steps(model, passes=(1, 1, 1), withheld=(), loss_of=lambda model, tokens: model(tokens)):
    """Takes a step of each number of `passes`. `withheld` are FSDPModule's setters that are false
    for all but a step's last pass."""
    optimizer, data = sgd(model), loaded_batches()
    for count in passes:
        for remaining in reversed(range(count)):
            for setter in withheld:
                getattr(model, setter)(remaining == 0)
            loss = loss_of(model, next(data))
            loss.backward()
        update(optimizer)
        yield loss


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def on_a_side_stream(model):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield from steps(model, (1,) * 4)
    torch.cuda.current_stream().wait_stream(side)


def with_adam(model):
    return plain_steps(model, optimizer=torch.optim.AdamW(model.parameters(), lr=0.01))

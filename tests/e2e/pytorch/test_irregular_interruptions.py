"""What comes between or into training steps: checkpoints, forks and exceptions."""

import functools
import gc
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FSDPModule,
)
from torch.utils.data import DataLoader

import commpool.torch
from commpool.torch import _internals
from commpool.torch._core.dlpack import borrow
from llama import Llama, shard
from loops import settles, update
from ranks import device, run_ranks
from training import TINY, batches, bits, new_model, outcome, plain_steps, sgd


def rolling_back(model, directory):
    """Saves after the second step, and loads after the fourth to take the last two again."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data, losses = list(itertools.islice(batches(), 4)), []
    for index in (0, 1, 2, 3, 2, 3):
        losses.append(model(data[index]))
        losses[-1].backward()
        update(optimizer)
        if len(losses) in (2, 4):
            weights, moments = get_state_dict(model, optimizer)
            state = {"weights": weights, "moments": moments}
        if len(losses) == 2:
            dcp.save(state, checkpoint_id=directory)
        if len(losses) == 4:
            dcp.load(state, checkpoint_id=directory)
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        yield losses[-1]
    assert list(map(bits, losses[4:])) == list(map(bits, losses[2:4]))


def test_a_distributed_checkpoint_may_be_saved_and_loaded(gpus, tmp_path):
    train = functools.partial(rolling_back, directory=tmp_path)
    run_ranks(gpus, 2, settles, train, new_model, 5)


def materialized_after_install():
    reference = new_model()
    with torch.device("meta"):
        model = Llama(TINY)
    shard(model, mesh=init_device_mesh(device().type, (2,)))
    with commpool.torch.install(model, poison=True) as pool:
        model.to_empty(device=device())
        model.load_state_dict(reference.state_dict())
        assert outcome(model, plain_steps) == outcome(reference, plain_steps)
        return pool.stats()


def test_a_model_on_the_meta_device_may_be_filled_after_install(gpus):
    for stats in run_ranks(gpus, 2, materialized_after_install):
        assert stats.planned_acquires == 3 * len(stats.plan) > 0


class Collecting(torch.utils.data.Dataset):
    """A worker drops the buffers that the model it inherited holds."""

    def __init__(self, model):
        self._model = model
        self._samples = torch.cat(list(itertools.islice(batches(), 2)))

    def __len__(self):
        return len(self._samples)

    def __getitem__(self, index):
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                vars(module._get_fsdp_state()._comm_ctx).clear()
        gc.collect(0)
        with open("/proc/self/maps") as maps:
            assert "memfd:commpool" not in maps.read()
        return self._samples[index]


def loading_in_workers(model):
    """Forks while FSDP2 holds the last reduce-scatter's input."""
    optimizer, data = sgd(model), batches()
    loader = DataLoader(Collecting(model), 4, num_workers=2, multiprocessing_context="fork")
    for _ in range(3):
        model.set_is_last_backward(False)
        model(next(data)).backward()
        model.set_is_last_backward(True)
        (tokens,) = loader
        loss = model(tokens)
        loss.backward()
        update(optimizer)
        yield loss


def test_forked_loader_workers_may_drop_the_buffers_that_they_inherit(daemon):
    run_ranks(daemon, 2, settles, loading_in_workers)


def a_worker_collecting_garbage():
    with commpool.torch.Pool(poison=True) as pool:
        gc.disable()
        cycle = [pool.empty(1000).fill_(7)]
        cycle.append(cycle)
        seen = borrow(cycle[0])
        del cycle
        loader = DataLoader(
            [1, 2], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: gc.collect()
        )
        assert next(iter(loader)) > 0
        assert seen.tolist() == [7] * 1000
        assert pool.stats().live_bytes == 4000
        gc.collect()
        assert pool.stats().live_bytes == 0


def test_a_workers_garbage_collection_does_not_free_its_parents_tensor(daemon):
    run_ranks(daemon, 1, a_worker_collecting_garbage)


class Overflow(Exception):
    pass


def fail(*_):
    raise Overflow


def reset(model):
    if hasattr(model, "reset_iter_state"):
        return model.reset_iter_state()
    # Older releases have no way back but to finish the pass by hand.
    model._get_fsdp_state()._root_post_backward_final_callback()
    model.zero_grad()


def retrying(model, failing_step):
    optimizer = sgd(model)
    for step, tokens in enumerate(itertools.islice(batches(), 5)):
        if step == failing_step:
            with model.blocks[1].up.register_full_backward_hook(fail), pytest.raises(Overflow):
                model(tokens).backward()
            reset(model)
        loss = model(tokens)
        loss.backward()
        update(optimizer)
        yield loss


@pytest.mark.parametrize("failing_step", [0, 1], ids=["while_learning", "on_the_plan"])
@pytest.mark.oldest
def test_a_step_may_be_retried_after_an_exception_in_backward(gpus, failing_step):
    run_ranks(gpus, 2, settles, functools.partial(retrying, failing_step=failing_step))


def dropping_a_model_in_mid_gather():
    stock, live_at_wait = type(_internals.fsdp.stock_all_gather), []
    gather = stock.__call__

    def watched(*arguments):
        work = gather(*arguments)

        def wait(timeout):
            live_at_wait.append(pool.stats().live_buffers)
            return work.wait(timeout)

        return SimpleNamespace(wait=wait)

    stock.__call__ = watched
    model = new_model()
    pool = commpool.torch.install(model, poison=True)
    model.unshard(async_op=True)
    del model
    pool.close()
    gc.collect()
    return live_at_wait, pool.stats().reserved_bytes


def test_a_model_dropped_in_mid_gather_keeps_its_buffer_until_the_gather_ends(daemon):
    assert run_ranks(daemon, 2, dropping_a_model_in_mid_gather) == [([1], 0)] * 2

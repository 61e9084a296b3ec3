"""What training scripts do besides one forward and one backward pass, over and over.

On simulated GPUs.
"""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.utils.checkpoint import checkpoint

import commpool.torch
from llama import Llama, shard
from ranks import device, run_ranks
from settling import assert_settled, optimizer_for, settles, update
from training import TINY, batches, new_model, outcome, plain_steps


def unsharded_model():
    torch.manual_seed(0)
    return Llama(TINY), init_device_mesh(device().type, (dist.get_world_size(),))


def accumulating(model, setters, counts=(1, 3, 2, 3, 1, 2)):
    """Calls each of FSDPModule's `setters` with whether this is the step's last pass."""
    optimizer, data = optimizer_for(model), batches()
    for count in counts:
        for remaining in reversed(range(count)):
            for setter in setters:
                getattr(model, setter)(remaining == 0)
            loss = model(next(data))
            loss.backward()
        update(optimizer)
        yield loss


@pytest.mark.parametrize(
    "setters",
    [
        [],
        ["set_requires_gradient_sync"],
        ["set_is_last_backward"],
        ["set_requires_gradient_sync", "set_is_last_backward", "set_reshard_after_backward"],
    ],
    ids=["sync", "no_sync", "last_backward", "no_sync_and_no_reshard"],
)
def test_accumulation_may_change_from_step_to_step(gpus, setters):
    run_ranks(gpus, 2, settles, functools.partial(accumulating, setters=setters), new_model, 3)


def finalizing_by_hand(model):
    model.set_manual_backward_finalization(True)
    optimizer, data = optimizer_for(model), batches()
    for step in range(4):
        for _ in range(2):
            loss = model(next(data))
            loss.backward()
        if step % 2:
            model.finalize_backward(async_op=True).wait()
        else:
            model.finalize_backward()
        update(optimizer)
        yield loss


@pytest.mark.skipif(not hasattr(FSDPModule, "finalize_backward"), reason="not in this torch")
def test_a_backward_pass_that_is_finalized_by_hand_ends_its_step_there(gpus):
    for stats in run_ranks(gpus, 2, settles, finalizing_by_hand):
        assert stats.steps == 4


def evaluating(model, mode, method="__call__"):
    """Evaluates on a different number of batches after each step."""
    data = batches()
    for step, loss in enumerate(plain_steps(model, 5)):
        with mode():
            losses = [getattr(model, method)(next(data)) for _ in range(1 + step)]
        yield torch.stack([loss.detach(), *losses])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_of_any_length_may_come_between_steps(gpus, mode):
    run_ranks(gpus, 2, settles, functools.partial(evaluating, mode=mode))


def model_that_generates():
    model = new_model()
    model.generate = model.forward
    register_fsdp_forward_method(model, "generate")
    return model


@pytest.mark.oldest
def test_evaluation_may_go_through_a_method_other_than_forward(gpus):
    train = functools.partial(evaluating, mode=torch.no_grad, method="generate")
    run_ranks(gpus, 2, settles, train, model_that_generates)


def in_a_container():
    return torch.nn.ModuleList([new_model()])


def evaluating_the_first(models):
    return evaluating(models[0], torch.no_grad)


def test_evaluation_may_go_through_a_member_of_a_container(gpus):
    run_ranks(gpus, 2, settles, evaluating_the_first, in_a_container)


def partly_frozen_model():
    model, mesh = unsharded_model()
    for frozen in (model.embedding, model.blocks[1], model.blocks[2].gate):
        frozen.requires_grad_(False)
    return shard(model, mesh=mesh)


def test_frozen_parameters_are_gathered_and_not_reduced(gpus):
    for stats in run_ranks(gpus, 2, settles, plain_steps, partly_frozen_model):
        gathers, reductions = 2 * TINY.layers + 1, TINY.layers
        assert len(stats.plan) == gathers + reductions


def thawing(model):
    for step, loss in enumerate(plain_steps(model, 5)):
        if step == 1:
            model.requires_grad_(True)
        yield loss


def test_frozen_parameters_may_thaw(gpus):
    run_ranks(gpus, 2, settles, thawing, partly_frozen_model)


def tied_model(as_a_unit):
    model, mesh = unsharded_model()
    model.head.weight = model.embedding.weight
    if as_a_unit:
        fully_shard([model.embedding, model.head], mesh=mesh)
    return shard(model, mesh=mesh)


@pytest.mark.parametrize("as_a_unit", [False, True], ids=["in_the_root", "as_a_unit"])
def test_parameters_may_be_tied(gpus, as_a_unit):
    run_ranks(gpus, 2, settles, plain_steps, functools.partial(tied_model, as_a_unit))


def checkpointed_model(reentrant, around_units):
    model, mesh = unsharded_model()
    if around_units:  # As Hugging Face does it: the unit's hooks run again in the backward pass.
        shard(model, mesh=mesh)
        for block in model.blocks:
            call = block._call_impl
            block._compiled_call_impl = functools.partial(checkpoint, call, use_reentrant=reentrant)
        return model
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block, kind)
    return shard(model, mesh=mesh)


@pytest.mark.parametrize("around_units", [False, True], ids=["inside_units", "around_units"])
@pytest.mark.parametrize("reentrant", [False, True], ids=["saved_hooks", "reentrant"])
def test_activation_checkpointing_leaves_a_step_one_step(gpus, reentrant, around_units):
    make = functools.partial(checkpointed_model, reentrant, around_units)
    for stats in run_ranks(gpus, 2, settles, plain_steps, make):
        assert (stats.steps, stats.plans) == (4, 1)


def keeping_gradients(model):
    optimizer = optimizer_for(model)
    for tokens in itertools.islice(batches(), 4):
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        yield loss


def test_gradients_that_live_for_ever_hold_nothing_in_the_pool(gpus):
    run_ranks(gpus, 2, settles, keeping_gradients)


def clipping(model):
    optimizer = optimizer_for(model)
    for tokens in itertools.islice(batches(), 4):
        model(tokens).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor()
        assert norm > 0.1
        update(optimizer)
        yield norm


def test_gradients_may_be_clipped(gpus):
    run_ranks(gpus, 2, settles, clipping)


def distilling(student, teacher):
    optimizer = optimizer_for(student)
    for tokens in itertools.islice(batches(), 4):
        loss = student(tokens)
        with torch.no_grad():
            target = teacher(tokens.flip(1))
        (loss - target / 2).square().backward()
        update(optimizer)
        yield loss


def competing(first, second):
    """One backward pass runs through both models."""
    optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()], lr=0.01)
    for tokens in itertools.islice(batches(), 4):
        loss = first(tokens) * second(tokens)
        loss.backward()
        update(optimizer)
        yield loss


def two_models(train, share_a_pool):
    def make():
        return torch.nn.ModuleList([new_model(seed=0), new_model(seed=1)])

    if share_a_pool:
        return settles(lambda both: train(*both), make)
    stock = outcome(make(), lambda both: train(*both))
    models = make()
    pools = [commpool.torch.install(model, poison=True, check=True) for model in models]
    history = []

    def watched(both):
        for loss in train(*both):
            history.append([pool.stats() for pool in pools])
            yield loss

    assert outcome(models, watched) == stock
    for stats in zip(*history, strict=True):
        assert_settled(stats, last=2)


@pytest.mark.parametrize("share_a_pool", [False, True], ids=["a_pool_each", "one_pool"])
@pytest.mark.parametrize("train", [distilling, competing])
def test_two_models_may_share_a_process(gpus, train, share_a_pool):
    run_ranks(gpus, 2, two_models, train, share_a_pool)


def offloaded_model():
    return new_model(offload_policy=CPUOffloadPolicy())


def test_parameters_may_be_offloaded(gpus):
    run_ranks(gpus, 2, settles, plain_steps, offloaded_model)

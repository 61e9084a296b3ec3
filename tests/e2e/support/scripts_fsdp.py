"""A script for each option and method of FSDP2, for what training loops do besides one forward and
one backward pass, and for torch's tools around them. See loops.py."""

import functools
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from llama import Llama, shard
from loops import Loop, loaded_batches, on_a_side_stream, steps, update, with_adam
from scripts_tools import TOOLS, each_step_in
from training import TINY, batches, bits, device, new_model, outcome, plain_steps, sgd

case = functools.partial
BF16 = torch.bfloat16


def units(model):
    return [*model.blocks, model]


# So that the stock model and ours share their process groups. Also, DTensor takes equal meshes for
# one, and FSDP2 does not.
@functools.cache
def mesh(**sizes):
    return init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def all_ranks():
    return mesh(dp=dist.get_world_size())


# Models.


def unsharded_model():
    torch.manual_seed(0)
    return Llama(TINY)


def in_precision(*dtypes, **options):
    return new_model(mp_policy=fsdp.MixedPrecisionPolicy(*dtypes), **options)


def hsdp_model(*dtypes):
    return in_precision(*dtypes, mesh=mesh(replicate=2, shard=2))


def prefetching_model(depth, async_op=False):
    """Each unit gathers the next `depth` ahead of itself. 0 leaves it to FSDP2."""
    model = new_model()
    model._set_unshard_async_op(async_op)
    blocks = list(model.blocks)
    model.set_modules_to_forward_prefetch(blocks[:depth])
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][:depth])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][:depth])
    return model


def dividing_by_three():
    model = new_model()
    for unit in units(model):
        unit.set_gradient_divide_factor(3.0)
    return model


def ignoring_a_parameter():
    model = unsharded_model().to(device())
    return shard(model, mesh=all_ranks(), ignored_params={next(model.blocks[0].parameters())})


def model_that_generates():
    model = new_model()
    model.generate = model.forward
    fsdp.register_fsdp_forward_method(model, "generate")
    return model


def partly_frozen_model():
    model = unsharded_model()
    for frozen in (model.embedding, model.blocks[1], model.blocks[2].gate):
        frozen.requires_grad_(False)
    return shard(model, mesh=all_ranks())


def tied_model(as_a_unit):
    model = unsharded_model()
    model.head.weight = model.embedding.weight
    if as_a_unit:
        fsdp.fully_shard([model.embedding, model.head], mesh=all_ranks())
    return shard(model, mesh=all_ranks())


def recomputing_inside_units(reentrant):
    model = unsharded_model()
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    model.blocks = nn.ModuleList(checkpoint_wrapper(block, kind) for block in model.blocks)
    return shard(model, mesh=all_ranks())


def recomputing_around_units(reentrant):
    """As Hugging Face does it: the unit's hooks run again in the backward pass."""
    model = new_model()
    for block in model.blocks:
        block._compiled_call_impl = case(checkpoint, block._call_impl, use_reentrant=reentrant)
    return model


def two_models():
    return nn.ModuleList([new_model(seed=0), new_model(seed=1)])


def sharing_streams():
    fsdp.share_comm_ctx(list(models := two_models()))
    return models


# Loops.


def accumulating(*withheld, **options):
    """The number of passes changes from step to step."""
    return Loop(case(steps, passes=(1, 3, 2, 3, 1, 2), withheld=withheld), settles=3, **options)


def forwards_first(model):
    """As a pipeline stage runs its passes."""
    optimizer, data = sgd(model), loaded_batches()
    for _ in range(3):
        for loss in [model(next(data)) for _ in range(2)]:
            loss.backward()
        update(optimizer)
        yield loss


def finalizing_by_hand(model):
    model.set_manual_backward_finalization(True)
    optimizer, data = sgd(model), batches()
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


def evaluating(model, mode=torch.no_grad, method="__call__"):
    """Evaluates on a different number of batches after each step."""
    data = loaded_batches()
    for step, loss in enumerate(steps(model, (1,) * 5)):
        with mode():
            losses = [getattr(model, method)(next(data)) for _ in range(1 + step)]
        yield torch.stack([loss.detach(), *losses])


def thawing(model):
    for step, loss in enumerate(plain_steps(model, 5)):
        if step == 1:
            model.requires_grad_(True)
        yield loss


def clipping_and_keeping_gradients(model):
    optimizer = sgd(model)
    for tokens in itertools.islice(batches(), 4):
        model(tokens).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor()
        assert norm > 0.1
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        yield norm


def gathering_ahead(model, tokens):
    model.unshard(async_op=True).wait()
    model.blocks[0].unshard(async_op=True)
    return model(tokens)


def distilling(models, tokens):
    student, teacher = models
    loss = student(tokens)
    with torch.no_grad():
        target = teacher(tokens.flip(1))
    return (loss - target / 2).square()


def competing(models, tokens):
    """One backward pass runs through both models."""
    return models[0](tokens) * models[1](tokens)


def of_two(loss_of, make=two_models, **options):
    return Loop(case(steps, passes=(1,) * 4, loss_of=loss_of), make, **options)


def between_steps(call):
    def train(model):
        for loss in plain_steps(model):
            call(model)
            yield loss

    return Loop(train)


def gathering_by_hand(model):
    model.unshard(async_op=True).wait()
    for block in model.blocks:
        block.unshard()
        block.reshard()
    model.reshard()


def prefetching(model):
    model.blocks[0].set_modules_to_forward_prefetch(list(model.blocks[1:]))
    model.blocks[-1].set_modules_to_backward_prefetch(list(model.blocks[:-1]))


def after_the_optimizer(model):
    model.set_post_optim_event(torch.cuda.current_stream().record_event())
    model.get_all_gather_copy_in_stream().synchronize()


def on_streams(make=new_model, train=steps, **options):
    return Loop(train, make, streams=True, **options)


# Scripts that are more than one loop.


def generating_unevenly(install):
    install(model := new_model(reshard_after_forward=False))
    losses = []
    for loss in plain_steps(model, 3):
        with torch.no_grad():
            losses += [loss, *(model(next(batches())) for _ in range(2 + dist.get_rank()))]
    return list(map(bits, losses))


def on_a_whole_mesh(install):
    mesh = all_ranks()
    torch.manual_seed(0)
    model = nn.Linear(6, 6, bias=False)
    model.weight = nn.Parameter(distribute_tensor(model.weight, mesh, [Replicate()]))
    install(fsdp.fully_shard(model, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(shard="dp")))
    for _ in range(3):
        model(distribute_tensor(torch.ones(6, 6), mesh, [Shard(0)])).sum().backward()
    return bits(model.weight.grad)


def calling(install, call, replicated=False):
    """Makes the call on one model before `install`, and on another after its first steps."""
    results = []
    for early in (True, False):
        model = new_model(mesh=mesh(replicate=1, shard=2) if replicated else all_ranks())
        if not early:
            install(model)
            list(plain_steps(model, 2))
        for unit in units(model):
            call(unit)
        if early:
            install(model)
        results.append(outcome(model, lambda model: plain_steps(model, 2)))
    return results


def setting(name, *arguments, **options):
    return case(calling, call=lambda unit: getattr(unit, name)(*arguments), **options)


class Gather(collectives.DefaultAllGather):
    """A script's own."""


class Reduce(collectives.DefaultReduceScatter):
    """A script's own."""


def retrying(install):
    install(model := new_model())
    list(plain_steps(model, 2))
    hook = model.blocks[1].register_forward_hook(lambda *_: 1 / 0)
    try:
        model(next(batches()))
    except ZeroDivisionError:
        model.reset_iter_state()
    hook.remove()
    return outcome(model, plain_steps)


def through_another_method(install):
    install(model := new_model())
    model.score = model.forward
    fsdp.register_fsdp_forward_method(model, "score")
    with torch.no_grad():
        return [bits(model.score(tokens)) for _, tokens in zip(range(3), batches(), strict=False)]


def as_a_pipeline_stage(install):
    torch.manual_seed(0)
    install(model := fsdp.fully_shard(nn.Linear(6, 6), mesh=all_ranks()))
    stage = PipelineStage(model, 0, 1, device(), group=dist.new_subgroups(1)[0])
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.MSELoss())
    for step in range(3):
        batch = torch.full((4, 6), 1.0 + step + dist.get_rank(), device=device())
        schedule.step(batch, target=batch)
    return bits(model.weight.grad)


def tracking_memory(install):
    install(model := new_model())
    list(plain_steps(model, 1))
    return each_step_in(FSDPMemTracker, model)


def under(tool, install):
    install(model := new_model())
    return tool(model)


# By what each tries: the names of options and methods, and then anything else.
SCRIPTS = {
    ", plain": on_streams(oldest=True),
    ", with Adam": Loop(with_adam),
    ", with windows": on_streams(registration="symmetric"),
    ", unregistered": on_streams(registration="none"),
    ", on a side stream": on_streams(train=on_a_side_stream),
    "module mesh reshard_after_forward, generating unevenly": generating_unevenly,
    "reshard_after_forward, the root too": on_streams(case(new_model, reshard_after_forward=True)),
    "reshard_after_forward, never": on_streams(case(new_model, reshard_after_forward=False)),
    "reshard_after_forward, to pairs": on_streams(
        case(new_model, reshard_after_forward=2), ranks=4
    ),
    "mesh, for HSDP": on_streams(hsdp_model, ranks=4),
    "shard_placement_fn": Loop(
        make=case(
            new_model, shard_placement_fn=lambda p: Shard(p.ndim - 1 if p.shape[-1] == 18 else 0)
        )
    ),
    "mp_policy, reducing in fp32": on_streams(case(in_precision, BF16, torch.float32)),
    "mp_policy, reducing in bf16": on_streams(case(in_precision, BF16, BF16)),
    "mp_policy, in fp16": on_streams(case(in_precision, torch.float16, torch.float16)),
    "offload_policy": Loop(make=case(new_model, offload_policy=fsdp.CPUOffloadPolicy())),
    "ignored_params": Loop(make=ignoring_a_parameter),
    "dp_mesh_dims": on_a_whole_mesh,
    "unshard, ahead of the pass": on_streams(train=case(steps, loss_of=gathering_ahead)),
    "unshard reshard, between steps": between_steps(gathering_by_hand),
    "set_modules_to_forward_prefetch": on_streams(case(prefetching_model, 2)),
    "set_modules_to_backward_prefetch, between steps": between_steps(prefetching),
    ", with async unshard": on_streams(case(prefetching_model, 0, async_op=True)),
    ", with async unshard and prefetch": on_streams(
        case(prefetching_model, 2, async_op=True), case(steps, passes=(2, 2, 2)), oldest=True
    ),
    "set_post_optim_event get_all_gather_copy_in_stream": between_steps(after_the_optimizer),
    ", accumulating": accumulating(streams=True),
    "set_is_last_backward": accumulating("set_is_last_backward", streams=True),
    "set_requires_gradient_sync": accumulating("set_requires_gradient_sync", streams=True),
    "set_reshard_after_backward": accumulating("set_reshard_after_backward"),
    ", accumulating with no sync and no resharding": accumulating(
        "set_requires_gradient_sync", "set_is_last_backward", "set_reshard_after_backward"
    ),
    "set_requires_all_reduce": on_streams(
        case(hsdp_model, BF16, torch.float32),
        case(steps, passes=(2, 2, 2), withheld=["set_requires_all_reduce"]),
        ranks=4,
    ),
    ", with all forward passes first": on_streams(train=forwards_first),
    "set_manual_backward_finalization finalize_backward": Loop(
        finalizing_by_hand, expect=lambda stats: stats.steps == 4
    ),
    "reset_iter_state": retrying,
    "set_keep_unsharded_storage": setting("set_keep_unsharded_storage", True),
    "set_reshard_after_forward": setting("set_reshard_after_forward", False),
    "set_unshard_in_backward": setting("set_unshard_in_backward", True),
    "set_unshard_in_current_stream": setting("set_unshard_in_current_stream", True),
    "set_custom_all_gather": setting("set_custom_all_gather", Gather()),
    "set_custom_reduce_scatter": setting("set_custom_reduce_scatter", Reduce()),
    "set_custom_all_reduce": setting("set_custom_all_reduce", None, replicated=True),
    "set_all_reduce_hook": setting("set_all_reduce_hook", torch.Tensor.neg_),
    "set_gradient_divide_factor": setting("set_gradient_divide_factor", 5.0),
    "set_gradient_divide_factor, on streams": on_streams(dividing_by_three, oldest=True),
    "set_reduce_scatter_divide_factor": setting("set_reduce_scatter_divide_factor", 5.0),
    "set_force_sum_reduction_for_comms": setting("set_force_sum_reduction_for_comms", True),
    "set_reduce_scatter_input_fn": setting(
        "set_reduce_scatter_input_fn",
        lambda *grads, **how: collectives._default_reduce_scatter_input_fn(*grads, **how),
    ),
    "set_reduce_scatter_unused_params": setting("set_reduce_scatter_unused_params", True),
    "set_reduce_scatter_max_input_buffers": setting("set_reduce_scatter_max_input_buffers", 3),
    "set_separate_reduce_scatter_group": setting("set_separate_reduce_scatter_group"),
    "set_allocate_memory_from_process_group_for_comm": setting(
        "set_allocate_memory_from_process_group_for_comm", True
    ),
    ", evaluating": on_streams(train=evaluating),
    ", evaluating in inference mode": Loop(case(evaluating, mode=torch.inference_mode)),
    ", evaluating a member of a container": Loop(
        lambda models: evaluating(models[0]), lambda: nn.ModuleList([new_model()])
    ),
    ", evaluating through another method": Loop(
        case(evaluating, method="generate"), model_that_generates, oldest=True
    ),
    ", through a method that is registered after install": through_another_method,
    # Every block is gathered twice and the root once, and the frozen block is not reduced.
    ", partly frozen": Loop(
        make=partly_frozen_model, expect=lambda stats: len(stats.plan) == 3 * TINY.layers + 1
    ),
    ", thawing": Loop(thawing, partly_frozen_model),
    ", tied in the root": Loop(make=case(tied_model, as_a_unit=False)),
    ", tied as a unit": Loop(make=case(tied_model, as_a_unit=True)),
    **{
        f", {make.__name__}, {reentrant=}": Loop(
            make=case(make, reentrant), expect=lambda stats: (stats.steps, stats.plans) == (4, 1)
        )
        for make in (recomputing_inside_units, recomputing_around_units)
        for reentrant in (False, True)
    },
    ", clipping gradients that live for ever": Loop(clipping_and_keeping_gradients),
    ", distilling": of_two(distilling),
    ", distilling with a pool each": of_two(distilling, a_pool_each=True),
    ", competing": of_two(competing, streams=True),
    ", competing with a pool each": of_two(competing, a_pool_each=True),
    ", competing on one set of streams": of_two(competing, sharing_streams, a_pool_each=True),
    ", as a pipeline stage": as_a_pipeline_stage,
    ", under FSDPMemTracker": tracking_memory,
    **{f", under {name}": case(under, tool) for name, tool in TOOLS.items()},
}

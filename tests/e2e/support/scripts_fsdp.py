"""A script for each option and method of FSDP2, and for torch's tools around it.

Each is given `install`, which may do nothing, and returns what must not differ.
"""

import functools
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from llama import Llama, shard
from scripts_tools import TOOLS, each_step_in
from training import TINY, batches, bits, device, new_model, outcome, plain_steps


def units(model):
    return [*model.blocks, model]


def replicated_mesh():
    return init_device_mesh(device().type, (1, dist.get_world_size()), mesh_dim_names=("r", "s"))


def generating_unevenly(install):
    install(model := new_model(reshard_after_forward=False))
    losses = []
    for loss in plain_steps(model, 3):
        with torch.no_grad():
            losses += [loss, *(model(next(batches())) for _ in range(2 + dist.get_rank()))]
    return list(map(bits, losses))


def with_options(install, **options):
    install(model := new_model(**options))
    return outcome(model, plain_steps)


def ignoring_parameters(install):
    torch.manual_seed(0)
    model = Llama(TINY).to(device())
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    install(shard(model, mesh=mesh, ignored_params={next(model.blocks[0].parameters())}))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    return outcome(model, lambda model: plain_steps(model, 4, optimizer))


@functools.cache  # DTensor takes equal meshes for one, and FSDP2 does not.
def named_mesh():
    return init_device_mesh(device().type, (dist.get_world_size(),), mesh_dim_names=("dp",))


def on_a_whole_mesh(install):
    mesh = named_mesh()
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
        model = new_model(**({"mesh": replicated_mesh()} if replicated else {}))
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
    return functools.partial(calling, call=lambda unit: getattr(unit, name)(*arguments), **options)


class Gather(collectives.DefaultAllGather):
    """A script's own."""


class Reduce(collectives.DefaultReduceScatter):
    """A script's own."""


def between_steps(install, call):
    install(model := new_model())

    def train(model):
        for loss in plain_steps(model, 3):
            call(model)
            yield loss

    return outcome(model, train)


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


def inferring(model):
    with torch.inference_mode():
        model(next(batches()))
    model.reshard()


def checkpointing(model):
    with tempfile.TemporaryDirectory() as scratch:
        dist.broadcast_object_list(path := [scratch])
        dcp.save(model.state_dict(), checkpoint_id=path[0])
        dcp.load(state := model.state_dict(), checkpoint_id=path[0])
        model.load_state_dict(state)
        dist.barrier()


def accumulating(install, setter, replicated=False):
    install(model := new_model(**({"mesh": replicated_mesh()} if replicated else {})))
    data = batches()
    for passes in (2, 3, 2):
        for left in reversed(range(passes)):
            getattr(model, setter)(left == 0)
            model(next(data)).backward()
    return [bits(parameter.grad) for parameter in model.parameters()]


def finalizing_by_hand(install):
    install(model := new_model())
    model.set_manual_backward_finalization(True)
    for _, tokens in zip(range(3), batches(), strict=False):
        model(tokens).backward()
        model.finalize_backward(async_op=True).wait()
    return [bits(parameter.grad) for parameter in model.parameters()]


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


def sharing_streams(install):
    models = [new_model(seed) for seed in range(2)]
    fsdp.share_comm_ctx(models)
    for model in models:
        install(model)
    for _, tokens in zip(range(3), batches(), strict=False):
        sum(model(tokens) for model in models).backward()
    return [bits(parameter.grad) for model in models for parameter in model.parameters()]


def recomputing(install):
    torch.manual_seed(0)
    model = Llama(TINY)
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    install(shard(model, mesh=init_device_mesh(device().type, (dist.get_world_size(),))))
    return outcome(model, plain_steps)


def as_a_pipeline_stage(install):
    torch.manual_seed(0)
    mesh = init_device_mesh(device().type, (dist.get_world_size(),))
    install(model := fsdp.fully_shard(nn.Linear(6, 6), mesh=mesh))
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


case = functools.partial

# By what each tries: the names of options and methods, and then anything else.
SCRIPTS = {
    "module mesh reshard_after_forward, generating unevenly": generating_unevenly,
    "shard_placement_fn": case(
        with_options, shard_placement_fn=lambda p: Shard(p.ndim - 1 if p.shape[-1] == 18 else 0)
    ),
    "mp_policy": case(with_options, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16)),
    "offload_policy": case(with_options, offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)),
    "ignored_params": ignoring_parameters,
    "dp_mesh_dims": on_a_whole_mesh,
    "unshard reshard": case(between_steps, call=gathering_by_hand),
    "set_modules_to_forward_prefetch set_modules_to_backward_prefetch": case(
        between_steps, call=prefetching
    ),
    "set_post_optim_event get_all_gather_copy_in_stream, on a GPU": case(
        between_steps, call=after_the_optimizer
    ),
    "set_is_last_backward": case(accumulating, setter="set_is_last_backward"),
    "set_requires_gradient_sync": case(accumulating, setter="set_requires_gradient_sync"),
    "set_reshard_after_backward": case(accumulating, setter="set_reshard_after_backward"),
    "set_requires_all_reduce": case(
        accumulating, setter="set_requires_all_reduce", replicated=True
    ),
    "set_manual_backward_finalization finalize_backward": finalizing_by_hand,
    "reset_iter_state": retrying,
    "set_keep_unsharded_storage": setting("set_keep_unsharded_storage", True),
    "set_reshard_after_forward": setting("set_reshard_after_forward", False),
    "set_unshard_in_backward": setting("set_unshard_in_backward", True),
    "set_unshard_in_current_stream": setting("set_unshard_in_current_stream", True),
    "set_custom_all_gather": setting("set_custom_all_gather", Gather()),
    "set_custom_reduce_scatter": setting("set_custom_reduce_scatter", Reduce()),
    "set_custom_all_reduce": setting("set_custom_all_reduce", None, replicated=True),
    "set_all_reduce_hook": setting("set_all_reduce_hook", torch.Tensor.neg_),
    "set_gradient_divide_factor, on a GPU": setting("set_gradient_divide_factor", 5.0),
    "set_reduce_scatter_divide_factor, on a GPU": setting("set_reduce_scatter_divide_factor", 5.0),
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
    ", through a method other than forward": through_another_method,
    ", with two models on one set of streams": sharing_streams,
    ", with activation checkpointing": recomputing,
    ", with distributed checkpoints": case(between_steps, call=checkpointing),
    ", with inference mode between steps": case(between_steps, call=inferring),
    ", as a pipeline stage": as_a_pipeline_stage,
    ", under FSDPMemTracker": tracking_memory,
    **{f", under {name}": case(under, tool) for name, tool in TOOLS.items()},
}

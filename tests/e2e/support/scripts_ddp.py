"""A script for each option and method of DDP, and for torch's tools around it. See loops.py."""

import copy
import functools
import io

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

from llama import Llama
from loops import Loop, on_a_side_stream, with_adam
from scripts_tools import TOOLS
from training import TINY, batches, bits, ddp_model, device, outcome, plain_steps, sgd


def gradients(model):
    return [bits(p.grad.to_dense() if p.grad.is_sparse else p.grad) for p in model.parameters()]


def joining(install, divide_by_initial_world_size=False):
    install(model := ddp_model())
    list(plain_steps(model, 2))
    with model.join(divide_by_initial_world_size=divide_by_initial_world_size):
        list(plain_steps(model, 1 + 2 * (dist.get_rank() > 0)))
    return outcome(model, plain_steps)


def joining_over_all_ranks(install):
    return joining(install, divide_by_initial_world_size=True)


def evaluating_on_one_rank(install):
    install(model := ddp_model())
    list(plain_steps(model, 1))
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(next(batches()))
    dist.barrier()
    return outcome(model, plain_steps)


def finalizing_by_hand(install):
    install(model := ddp_model())
    model.require_manual_backward_finalization = True
    results = []
    for _, tokens in zip(range(4), batches(), strict=False):
        model.zero_grad()
        model(tokens).backward()
        model.finalize_backward()
        results.append(gradients(model))
    return results


def sparse_gradients(install):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 2))
    install(model := DistributedDataParallel(layers))
    for step in range(3):
        model.zero_grad()
        model(torch.tensor([dist.get_rank(), 7 + step])).sum().backward()
    return gradients(model)


def saving_and_copying(install):
    install(model := ddp_model())
    list(plain_steps(model, 2))
    model.zero_grad()
    torch.save(model, file := io.BytesIO())
    assert b"commpool.torch" not in file.getvalue()
    return outcome(copy.deepcopy(model), plain_steps), outcome(model, plain_steps)


def compiling_the_wrapper(install):
    model = ddp_model()
    install(torch.compile(model, backend="eager"))
    return outcome(model, plain_steps)


def with_its_buckets_in_the_pool(stats):
    gradients = sum(parameter.nbytes for parameter in Llama(TINY).parameters())
    return stats.live_bytes == stats.peak_live_bytes == gradients and stats.slabs == 1


def with_options(train=plain_steps, streams=False, make=ddp_model, **options):
    expect = options.pop("expect", with_its_buckets_in_the_pool)
    return Loop(train, lambda: make(**options), streams=streams, settles=0, expect=expect)


def accumulating(model):
    optimizer, data = sgd(model), batches()
    for _ in range(4):
        with model.no_sync():
            model(next(data)).backward()
        loss = model(next(data))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        yield loss


def skipping_a_block(model):
    blocks = model.module.blocks
    for step, loss in enumerate(plain_steps(model)):
        model.module.blocks = blocks if step % 2 else blocks[:2]
        yield loss
    model.module.blocks = blocks


def on_a_mesh():
    return ddp_model(device_mesh=init_device_mesh(device().type, (dist.get_world_size(),)))


def on_named_devices():
    index = torch.cuda.current_device()
    return ddp_model(device_ids=[index], output_device=index, dim=0)


def in_mixed_precision(install):
    torch.manual_seed(0)
    policy = _MixedPrecision(torch.bfloat16, torch.bfloat16)
    model = DistributedDataParallel(nn.Linear(4, 4).cuda(), mixed_precision=policy)
    install(model)
    torch.cuda.synchronize()  # DDP casts on a stream that does not wait for the parameters.
    loss = model(torch.full((4,), 1.0 + dist.get_rank()).cuda()).sum()
    loss.backward()
    return bits(loss)  # Stock DDP's own gradients are not finite on the simulated GPU.


def delaying(install):
    torch.manual_seed(0)
    module = Llama(TINY).to(device())
    named = list(module.named_parameters())
    model = DistributedDataParallel(
        module,
        device_ids=[torch.cuda.current_device()] if device().type == "cuda" else None,
        delay_all_reduce_named_params=named[-2:],
        param_to_hook_all_reduce=named[0][1],
    )
    install(model)
    model(next(batches())).backward()
    dist.barrier()
    return gradients(model)


def with_buffers(install, **options):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device())
    install(model := DistributedDataParallel(layers, **options))
    for step in range(3):
        model.train(step != 1)
        model(torch.arange(12.0).view(3, 4).to(device()) * dist.get_rank()).sum().backward()
    return gradients(model), bits(layers[1].running_mean), model.will_sync_module_buffers()


def without_sync(install):
    install(model := ddp_model())
    data = batches()
    for step in range(3):
        with model.no_sync():
            for _ in range(step + dist.get_rank()):
                model(next(data)).backward()
        model(next(data)).backward()
    return gradients(model)


def with_a_hook(install, steps_before):
    """`steps_before` is None for a hook that comes before `install`."""
    model = ddp_model()
    if steps_before is not None:
        install(model)
        list(plain_steps(model, steps_before))
    model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    if steps_before is None:
        install(model)
    return outcome(model, plain_steps)


def with_a_builtin_hook(install):
    install(model := ddp_model())
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    return outcome(model, plain_steps)


def with_local_sgd(install):
    install(model := ddp_model())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    return outcome(model, plain_steps)


def joining_with_zero(install):
    install(model := ddp_model())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with Join([model, optimizer]):
        list(plain_steps(model, 2 + dist.get_rank(), optimizer))
    return [bits(parameter) for parameter in model.parameters()]


def failing_in_backward(install):
    install(model := ddp_model())
    list(plain_steps(model, 2))
    next(model.parameters()).register_hook(lambda _: 1 / 0)
    try:
        model(next(batches())).backward()
    except ZeroDivisionError as error:
        return repr(error)
    raise AssertionError("the pass did not fail")


def under(tool, install):
    install(model := ddp_model(bucket_cap_mb=1))  # The compiler takes none smaller.
    return tool(model)


case = functools.partial

# By what each tries: the names of options and methods, and then anything else.
SCRIPTS = {
    ", plain": with_options(with_adam, streams=True),
    ", on a side stream": with_options(on_a_side_stream, streams=True),
    "join": joining,
    "join, over all ranks": joining_over_all_ranks,
    "join_hook join_device join_process_group, with ZeRO": joining_with_zero,
    "forward, on one rank alone": evaluating_on_one_rank,
    "finalize_backward require_manual_backward_finalization should_finalize_after_backward": (
        finalizing_by_hand
    ),
    "batched_grad_copy": with_options(batched_grad_copy=True),
    "gradient_as_bucket_view": with_options(
        accumulating, streams=True, gradient_as_bucket_view=True
    ),
    "gradient_as_bucket_view, on the host": with_options(
        accumulating, gradient_as_bucket_view=True
    ),
    "module bucket_cap_mb check_reduction init_sync": with_options(
        check_reduction=True, init_sync=False
    ),
    "bucket_cap_mb_list": with_options(bucket_cap_mb_list=[1, 2]),
    "lazy_bucket_allocation": with_options(
        lazy_bucket_allocation=True, expect=lambda stats: stats.acquires == 0
    ),
    "static_graph": with_options(streams=True, static_graph=True),
    "find_unused_parameters": with_options(
        skipping_a_block, streams=True, find_unused_parameters=True
    ),
    "skip_all_reduce_unused_params": with_options(
        find_unused_parameters=True, skip_all_reduce_unused_params=True
    ),
    "process_group": with_options(make=lambda: ddp_model(process_group=dist.new_group())),
    "device_mesh": with_options(make=on_a_mesh),
    "device_ids output_device dim to_kwargs scatter gather": with_options(make=on_named_devices),
    "mixed_precision": in_mixed_precision,
    "delay_all_reduce_named_params param_to_hook_all_reduce": delaying,
    "broadcast_buffers will_sync_module_buffers train": with_buffers,
    "forward_sync_buffers": case(with_buffers, forward_sync_buffers=False),
    "no_sync": without_sync,
    "register_comm_hook, before install": case(with_a_hook, steps_before=None),
    "register_comm_hook, after install": case(with_a_hook, steps_before=0),
    "register_comm_hook, after some steps": case(with_a_hook, steps_before=2),
    "register_comm_hook, built in": with_a_builtin_hook,
    "register_comm_hook, for local SGD": with_local_sgd,
    ", with sparse gradients, on the host": sparse_gradients,
    ", saved and copied": saving_and_copying,
    ", inside torch.compile's wrapper": compiling_the_wrapper,
    ", failing in the backward pass": failing_in_backward,
    **{f", under {name}": case(under, tool) for name, tool in TOOLS.items()},
}

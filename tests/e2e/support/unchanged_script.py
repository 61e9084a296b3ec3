"""Trains models of many shapes, one after another. It uses only torch."""

import gc
import time
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cpu")
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", dist.get_rank()))


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).to(device)


def sharded(root=True):
    model = layers()
    for module in *model, *[model] * root:
        fully_shard(module)
    return model


def train(model, teacher=torch.sin):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    with torch.no_grad():
        model(torch.ones(1, 32, device=device))
    for _ in range(4):
        x = torch.randn(4, 32).to(device)
        with torch.no_grad():
            target = teacher(x)
        loss = (model(x) - target.flip(1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(loss.item().hex())
    return weakref.ref(model)


dropped = train(sharded(), teacher=sharded())
deadline = time.monotonic() + 20  # The backward pass's thread may let go of it late.
while dropped() is not None:
    assert time.monotonic() < deadline
    gc.collect()
train(kept := sharded(root=False))
train(DistributedDataParallel(layers()))
hooked = DistributedDataParallel(layers())
hooked.register_comm_hook(None, fp16_compress_hook)
train(hooked)
dist.barrier()
dist.destroy_process_group()
# A thread of gloo lets go of the hook's objects after the wait for it has returned, and torch
# aborts if Python is ending by then. Nothing joins that thread while a model still has the group.
time.sleep(0.5)

"""Trains one model twice, stock and through commpool, for tests to compare."""

import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import commpool.torch
from llama import Llama, Shape, shard

# No length divides by 4, so that FSDP2 pads.
TINY = Shape(vocabulary=67, width=18, hidden=41, layers=3, heads=3, key_heads=1)
# Two gathers and a reduce-scatter for each block; the root stays gathered for the backward pass.
BUFFERS_IN_A_STEP = 3 * TINY.layers + 2


def device():
    """Not that of ranks.py, since the tests of the packages copy this file without that one."""
    return torch.device("cuda" if "nccl" in dist.get_backend_config() else "cpu")


def new_model(seed=0, **options):
    torch.manual_seed(seed)
    options.setdefault("mesh", init_device_mesh(device().type, (dist.get_world_size(),)))
    return shard(Llama(TINY), **options)


def ddp_model(**options):
    torch.manual_seed(0)
    return DistributedDataParallel(Llama(TINY).to(device()), **{"bucket_cap_mb": 0.02} | options)


def batches():
    data = torch.Generator().manual_seed(dist.get_rank())
    while True:
        yield torch.randint(TINY.vocabulary, (2, 9), generator=data).to(device())


def sgd(model):
    """Adam would hide a gradient of the wrong scale, and on DTensors take half of a test's time."""
    return torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)


def plain_steps(model, steps=4, optimizer=None):
    optimizer = optimizer or sgd(model)
    for _, tokens in zip(range(steps), batches(), strict=False):
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def bits(tensor):
    tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).cpu()
    assert tensor.isfinite().all()
    return tensor.detach().flatten().view(torch.uint8).tolist()


def outcome(model, train):
    losses = [bits(loss) for loss in list(train(model))]  # No step waits for the device.
    assert losses
    return losses, [bits(parameter) for parameter in model.parameters()]


def compare_with_stock(make=new_model, train=plain_steps, **options):
    """Asserts equal losses and parameters, with freed buffers full of NaN. Returns the stats."""
    stock = outcome(make(), train)
    model = make()
    with commpool.torch.install(model, poison=True, **options) as pool:
        assert outcome(model, train) == stock
        return pool.stats()


def leave():
    """For a script's end. torch aborts if Python ends while a thread of gloo is still letting go of
    the last collective's tensors, and nothing joins that thread while a mesh has the group."""
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5)

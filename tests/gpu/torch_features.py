"""The checks of torch_checks.py that run on any device. Each is called on both ranks."""

import itertools
import json
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import commpool.torch
from commpool.torch import all_gather_in_place
from commpool.torch._core import splits
from commpool.torch._internals import memory
from llama import Llama, Shape, shard
from train_fsdp2 import RANKS, commpoolctl

SHAPE = Shape(vocabulary=128, width=64, hidden=176, layers=3, heads=2, key_heads=1)
STEPS = 4


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def new_llama(device: torch.device) -> Llama:
    torch.manual_seed(0)
    return Llama(SHAPE).to(device)


def sharded(device: torch.device, **options: Any) -> Llama:
    options.setdefault("mesh", init_device_mesh(device.type, (RANKS,)))
    return shard(new_llama(device), **options)


def train(model: nn.Module, device: torch.device, micro_batches: int = 1) -> list[torch.Tensor]:
    """Returns the losses and this rank's parameters. No step waits for the GPU."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    data = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randint(SHAPE.vocabulary, (STEPS, micro_batches, 2, 17), generator=data)
    results = []
    for step in batches.to(device):
        for tokens in step:
            loss = model(tokens)
            loss.backward()
            results.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
    parameters = [p.detach() for p in model.parameters()]
    return results + [(p.to_local() if isinstance(p, DTensor) else p).clone() for p in parameters]


def assert_equal(ours: list[torch.Tensor], stock: list[torch.Tensor]) -> None:
    assert all(torch.equal(a, b) for a, b in zip(ours, stock, strict=True)), "differs from stock"


def own_leases() -> list[dict[str, Any]]:
    leases = json.loads(commpoolctl("leases", "--json"))["leases"]
    return [x for x in leases if any(holder["pid"] == os.getpid() for holder in x["holders"])]


def compare_with_stock(
    device: torch.device, make: Callable[[], nn.Module], micro_batches: int = 1, **options: Any
) -> tuple[commpool.Stats, list[dict[str, Any]]]:
    """Trains twice, with freed buffers full of NaN. Returns the pool's stats and its leases."""
    stock = train(make(), device, micro_batches)
    model = make()
    with commpool.torch.install(model, poison=True, **options) as pool:
        assert_equal(train(model, device, micro_batches), stock)
        stats, leases = pool.stats(), own_leases()
    if isinstance(model, DistributedDataParallel):
        if not memory.CAN_SWAP:  # This torch's buckets stay where they are.
            return stats, leases
        assert stats.live_bytes == sum(p.nbytes for p in model.parameters()), stats
    else:
        assert (stats.planned_acquires > 0, stats.live_bytes) == (True, 0), stats
    assert (stats.registered_bytes > 0) == (device.type == "cuda"), stats
    assert not own_leases(), "a lease outlived its pool"
    return stats, leases


def one_arena_for_two_process_groups(device: torch.device) -> None:
    experts = DeviceMesh.from_group(dist.new_group(group_desc="experts"), device.type)

    def make() -> Llama:
        model = new_llama(device)
        for block in model.blocks:
            fully_shard(block.up, mesh=experts)
        return shard(model, mesh=init_device_mesh(device.type, (RANKS,)))

    stats, leases = compare_with_stock(device, make)
    assert (stats.slabs, len(leases), len(stats.process_groups)) == (1, 1, 2), stats
    assert f"experts[{RANKS}]" in stats.process_groups, stats
    if device.type == "cuda":
        assert (stats.communicators, stats.registrations) == (2, 2), stats
        assert "experts" in json.dumps(leases), leases


def hsdp_with_accumulation_in_bf16(device: torch.device) -> None:
    """Two ranks leave one replica, but the gradients still take the all-reduce stream."""
    mesh = init_device_mesh(device.type, (1, RANKS), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    compare_with_stock(device, lambda: sharded(device, mesh=mesh, mp_policy=policy), 2)


def uninstall(device: torch.device) -> None:
    stock, model = sharded(device), sharded(device)
    with commpool.torch.install(model, poison=True) as pool:
        assert_equal(train(model, device), train(stock, device))
        acquires = pool.stats().acquires
        pool.uninstall()
        assert_equal(train(model, device), train(stock, device))
        assert pool.stats().acquires == acquires > 0


def gather_with_the_out_variant(whole: torch.Tensor) -> None:
    mine, name = whole.chunk(RANKS)[dist.get_rank()], dist.group.WORLD.group_name
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_gather_into_tensor_out(mine, RANKS, name, out=whole))


def assert_gathers_in_place(device: torch.device, gather: Callable[..., None]) -> None:
    rank, length = dist.get_rank(), 1 << 18
    with commpool.torch.Pool(device=device) as pool:
        pool.reserve(4 * RANKS * length)
        whole = pool.empty(RANKS * length, dtype=torch.float32)
        for step in range(2):
            whole.fill_(-1).chunk(RANKS)[rank].fill_(10 * step + rank)
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
            gather(whole)
            if device.type == "cuda" and step > 0:  # The first may allocate while it compiles.
                extra = torch.cuda.max_memory_allocated() - before
                assert extra == 0, f"torch allocated {extra} bytes more"
            for index, part in enumerate(whole.chunk(RANKS)):
                assert part.eq(10 * step + index).all(), f"rank {index}'s part is wrong"
        assert pool.stats().acquires == 1


def all_gather_out(device: torch.device) -> None:
    assert_gathers_in_place(device, gather_with_the_out_variant)


def all_gather_out_compiled(device: torch.device) -> None:
    # Only on a GPU can a second buffer be seen, so only there is Inductor worth its start-up.
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    gather = torch.compile(lambda x: all_gather_in_place(x), fullgraph=True, backend=backend)
    assert_gathers_in_place(device, gather)


def training_under_a_dispatch_mode(device: torch.device) -> None:
    stock, model = sharded(device), sharded(device)
    with commpool.torch.install(model, poison=True) as pool, PassThrough():
        assert_equal(train(model, device), train(stock, device))
        assert pool.stats().planned_acquires > 0


def async_unshard_has_the_same_footprint(device: torch.device) -> None:
    def footprint(async_op: bool) -> tuple[int, int]:
        def make() -> Llama:
            model = sharded(device)
            model._set_unshard_async_op(async_op)
            # Without the option FSDP2 runs one gather ahead by itself. With it, it must be told.
            if async_op:
                for unit, following in itertools.pairwise([model, *model.blocks]):
                    unit.set_modules_to_forward_prefetch([following])
            return model

        stats, _ = compare_with_stock(device, make)
        return stats.peak_live_bytes, stats.reserved_bytes

    without, with_it = footprint(False), footprint(True)
    assert without == with_it, f"(live, reserved) bytes: {without} without, {with_it} with"


def reductions_in_pieces(device: torch.device) -> None:
    """With two ranks the order of adding cannot matter, so this too equals stock."""
    with (
        mock.patch.object(splits, "SMALLEST_PIECE", 1),
        mock.patch.object(splits.Splits, "_room", return_value=0),
    ):
        compare_with_stock(device, lambda: sharded(device))


def ddp(device: torch.device) -> None:
    def make() -> nn.Module:
        return DistributedDataParallel(new_llama(device), bucket_cap_mb=0.2)

    compare_with_stock(device, make)


CHECKS = [
    one_arena_for_two_process_groups,
    hsdp_with_accumulation_in_bf16,
    uninstall,
    all_gather_out,
    all_gather_out_compiled,
    training_under_a_dispatch_mode,
    async_unshard_has_the_same_footprint,
    reductions_in_pieces,
    ddp,
]

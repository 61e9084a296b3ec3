"""Storages, MemPools, and the NCCL back ends that register a MemPool's segments unasked."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from commpool.torch._internals.groups import pluggable_allocator

# Whether a storage can be given other memory, with all its tensors. Not in torch 2.11.
CAN_SWAP = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

_REGISTERING_BACKENDS = tuple(
    backend
    for name in ("ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
    if (backend := getattr(torch._C._distributed_c10d, name, None))
)


def swap_memory(one: torch.UntypedStorage, other: torch.UntypedStorage) -> None:
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]


def plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor itself, or those inside a wrapper such as a DTensor."""
    if not is_traceable_wrapper_subclass(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), torch.Tensor):
            yield from plain_tensors(inner)


# Cached, because some releases do not keep it alive for as long as its segments.
_allocator = functools.cache(pluggable_allocator)


def new_mem_pool(device: torch.device, allocate: int, free: int) -> torch.cuda.MemPool:
    """One that is never destroyed: see ``retire``."""
    with torch.cuda.device(device):
        pool = torch.cuda.MemPool(_allocator(allocate, free))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    return pool


def retire(device: torch.device, pool: torch.cuda.MemPool) -> None:
    """Let ``empty_cache`` free the pool's segments as they empty. It must not be used again.

    Destroying it would do the same, but only the object can tell a back end to deregister them.
    """
    torch._C._cuda_releasePool(device.index, pool.id)


def segments_of(pool: torch.cuda.MemPool) -> list[tuple[int, int]]:
    """The size of each segment, and how much of it is in use."""
    segments = torch.cuda.memory_snapshot(pool.id, include_traces=False)
    return [(segment["total_size"], segment["active_size"]) for segment in segments]


def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def registers_unasked(backend: Any) -> bool:
    """Whether it registers every MemPool's segments with its communicator."""
    by_setting = os.environ.get("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") == "1"
    return isinstance(backend, _REGISTERING_BACKENDS) or (
        by_setting and hasattr(backend, "register_mem_pool")
    )


@functools.cache
def around_new_groups(around: Callable[[list[object]], AbstractContextManager[None]]) -> None:
    """From now on, make every process group inside ``around(made)``, and add it to that list."""

    def wrap(owner: object, name: str) -> None:
        make = getattr(owner, name)

        @functools.wraps(make)
        def make_inside(*arguments: Any, **options: Any) -> Any:
            made: list[object] = []
            with around(made):
                result = make(*arguments, **options)
                made.append(result[0] if isinstance(result, tuple) else result)
            return result

        setattr(owner, name, make_inside)

    if _REGISTERING_BACKENDS:
        wrap(distributed_c10d, "_new_process_group_helper")
        wrap(dist.ProcessGroup, "split_group")


def live_blocks(device: torch.device, addresses: range) -> list[torch.Tensor]:
    """The bytes of each block in a range that torch has handed out. They keep nothing alive."""
    storages = (
        torch._C._construct_storage_from_data_pointer(block["address"], device, block["size"])
        for segment in torch.cuda.memory_snapshot()
        if segment["address"] in addresses
        for block in segment["blocks"]
        if block["state"] != "inactive"
    )
    return [torch.empty(0, dtype=torch.uint8, device=device).set_(each) for each in storages]


def largest_cached_block(device: torch.device) -> int:
    """The most that torch could allocate on the current stream without asking the driver."""
    here = device.index, torch.cuda.current_stream(device).cuda_stream
    segments = (s for s in torch.cuda.memory_snapshot() if (s["device"], s["stream"]) == here)
    free = (b["size"] for s in segments for b in s["blocks"] if b["state"] == "inactive")
    return max(free, default=0)

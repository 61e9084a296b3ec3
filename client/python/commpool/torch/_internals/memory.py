"""Storages, MemPools, and the NCCL back ends that register a MemPool's segments unasked."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.tensor import DTensor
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


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """It keeps nothing alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
    return bytes_of(storage)


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors have it."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


# torch 2.11 can forbid a storage, but not allow it again.
_allow = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)
CAN_FORBID = _allow is not None


def forbid(storage: torch.UntypedStorage, why: str) -> None:
    """Every use of its memory, by any operator or thread, raises RuntimeError from now on."""
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, why)


def allow(storage: torch.UntypedStorage) -> None:
    if _allow:
        _allow(storage._cdata)


def address_of(storage: torch.UntypedStorage) -> int | None:
    """None while it is forbidden."""
    try:
        return storage.data_ptr()
    except RuntimeError:
        return None


def storage_in(tensor: torch.Tensor, addresses: range) -> torch.UntypedStorage | None:
    """Its storage, if it has one there. It may be any tensor of the process, however odd."""
    with torch._C.DisableTorchFunctionSubclass():
        try:
            storage = tensor.untyped_storage() if tensor.is_cuda else None
        except RuntimeError:  # It is sparse, say.
            return None
    return storage if storage is not None and (address_of(storage) or 0) in addresses else None


@functools.cache
def before_cuda_ipc(check: Callable[[torch.UntypedStorage], None]) -> None:
    """From now on, call ``check`` with each storage that is to be shared with another process."""
    share: Any = torch.UntypedStorage._share_cuda_

    def check_and_share(storage: torch.UntypedStorage, *arguments: Any) -> Any:
        check(storage)
        return share(storage, *arguments)

    torch.UntypedStorage._share_cuda_ = check_and_share  # type: ignore[method-assign,assignment]


@functools.cache
def before_compiled_call(check: Callable[[torch.nn.Module], None]) -> None:
    """From now on, call ``check`` with the module in torch.compile's wrapper, which skips hooks."""
    wrapper = sys.modules["torch._dynamo.eval_frame"].OptimizedModule
    call = wrapper.__call__

    @functools.wraps(call)
    def check_and_call(compiled: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            check(compiled._orig_mod)
        return call(compiled, *arguments, **options)

    wrapper.__call__ = check_and_call


class Reserved(NamedTuple):
    """torch's bytes on a GPU."""

    now: int
    peak: int  # Since the script last reset that.
    ever: int  # All that it has asked the driver for.


def reserved(device: torch.device) -> Reserved:
    """Many times quicker than ``torch.cuda.memory_stats``."""
    if not torch.cuda.is_initialized():
        return Reserved(0, 0, 0)
    figures = torch._C._cuda_memoryStats(device.index or 0)["reserved_bytes"]["all"]
    return Reserved(figures["current"], figures["peak"], figures["allocated"])


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor itself, or those inside a wrapper such as a DTensor."""
    if type(tensor) is DTensor:  # The general way takes several times as long.
        tensor = tensor._local_tensor
    if type(tensor) is torch.Tensor or not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    inside = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [x for each in inside if isinstance(each, torch.Tensor) for x in plain_tensors(each)]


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


def free_blocks(pool: torch.cuda.MemPool) -> list[tuple[int, int]]:
    """The address and size of each part of its segments that no tensor has."""
    segments = torch.cuda.memory_snapshot(pool.id, include_traces=False)
    blocks = (block for segment in segments for block in segment["blocks"])
    return [(block["address"], block["size"]) for block in blocks if block["state"] == "inactive"]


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
    return [
        bytes_at(block["address"], block["size"], device)
        for segment in torch.cuda.memory_snapshot()
        if segment["address"] in addresses
        for block in segment["blocks"]
        if block["state"] != "inactive"
    ]


def largest_cached_block(device: torch.device) -> int:
    """The most that torch could allocate on the current stream without asking the driver."""
    here = device.index, torch.cuda.current_stream(device).cuda_stream
    segments = (s for s in torch.cuda.memory_snapshot() if (s["device"], s["stream"]) == here)
    free = (b["size"] for s in segments for b in s["blocks"] if b["state"] == "inactive")
    return max(free, default=0)


def gpus_in_use() -> list[int]:
    """The GPUs on which this process has a context. Waiting for another would create one."""
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]

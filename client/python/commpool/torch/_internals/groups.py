"""Process groups, streams and allocators."""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch._C import _from_dlpack
from torch.distributed import distributed_c10d

_P = ParamSpec("_P")
_R = TypeVar("_R")

# torch.from_dlpack, without its Python wrapper.
from_dlpack: Callable[[Any], torch.Tensor] = _from_dlpack


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep torch.compile out of a function, without importing the compiler until it is called."""
    return cast(Callable[_P, _R], torch._disable_dynamo(function))


def current_stream_getter(device: torch.device) -> Callable[[], int]:
    """Return a function that gives the raw handle of a GPU's current stream on its thread."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def pluggable_allocator(allocate: int, free: int) -> Any:
    """What CUDAPluggableAllocator makes of two functions, which it can only look up by name."""
    return torch._C._cuda_customAllocator(allocate, free)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def communicator_getter(backend: Any) -> Callable[[], int] | None:
    """A function that gives the current GPU's ncclComm_t, if the backend has one."""
    return getattr(backend, "_comm_ptr", None)


def timeout_of(backend: Any) -> timedelta:
    return cast(timedelta, backend.options._timeout)


def is_destroyed(group: dist.ProcessGroup) -> bool:
    """Whether the group has been destroyed. One that has only been aborted is still listed."""
    return group not in distributed_c10d._world.pg_map


def all_gather_out(output: torch.Tensor, shard: torch.Tensor, size: int, group: str) -> None:
    """Gather with the functional collective that takes its output, and wait for it."""
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_gather_into_tensor_out(shard, size, group, out=output))

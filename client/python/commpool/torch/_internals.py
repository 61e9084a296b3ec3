"""Every use of torch's private names, so that a new release of torch breaks this file or none.

Those that only ``estimate`` needs are in ``_internals_fake``.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

import commpool

_OLDEST, _NEWEST = "2.11", "2.16"


def _unsupported(why: object) -> commpool.Unsupported:
    return commpool.Unsupported(
        f"commpool.torch works with torch {_OLDEST} to {_NEWEST}, built with torch.distributed, "
        f"and not with this torch {torch.__version__}: {why}"
    )


# A newer release is not refused for its number, only for lacking a name that is used here.
if torch.__version__ < f"{_OLDEST}.0.dev0":
    raise _unsupported("it is too old")
try:
    from torch._C import _from_dlpack
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
        DefaultAllGather,
        DefaultReduceScatter,
    )
except ImportError as error:
    raise _unsupported(error) from error

__all__ = ["AllGather", "ReduceScatter"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

# torch.from_dlpack, without its Python wrapper.
from_dlpack: Callable[[Any], torch.Tensor] = _from_dlpack

# FSDP2's own, which call each collective by the name that this release prefers.
stock_all_gather = DefaultAllGather()
stock_reduce_scatter = DefaultReduceScatter()


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep torch.compile out of a function, without importing the compiler until it is called."""
    return cast(Callable[_P, _R], torch._disable_dynamo(function))


def current_stream_getter(device: torch.device) -> Callable[[], int]:
    """Return a function that gives the raw handle of a GPU's current stream on its thread."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def pluggable_allocator(allocate: int, free: int) -> Any:
    """What CUDAPluggableAllocator makes of two functions, which it can only look up by name."""
    return torch._C._cuda_customAllocator(allocate, free)


def nccl_communicator(group: dist.ProcessGroup, device: torch.device) -> int | None:
    """Return the ncclComm_t: 0 before the group's first collective, None if it is not NCCL's."""
    pointer = getattr(group._get_backend(device), "_comm_ptr", None)
    if pointer is None:
        return None
    with torch.cuda.device(device):
        return int(pointer())


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> float:
    """Return how many seconds the group's collectives wait, or else its store."""
    try:
        timeout = cast(Any, group._get_backend(device)).options._timeout
    except (RuntimeError, AttributeError):  # It has no backend for the device, or a foreign one.
        timeout = cast(Any, group.get_group_store()).timeout
    return float(timeout.total_seconds())


def is_destroyed(group: dist.ProcessGroup) -> bool:
    """Whether the group has been destroyed or aborted, and its communicator with it."""
    return group not in dist.distributed_c10d._world.pg_map


class Unit:
    """The parameters that FSDP2 gathers and reduces together."""

    def __init__(self, name: str, parameter_group: Any) -> None:
        self.name = name
        self._group = parameter_group

    @property
    def process_group(self) -> dist.ProcessGroup:
        return cast(dist.ProcessGroup, self._group.mesh_info.shard_process_group)

    @property
    def process_groups(self) -> list[dist.ProcessGroup]:
        """Also the one that it gathers over after resharding to fewer ranks."""
        after_forward = getattr(self._group.post_forward_mesh_info, "shard_process_group", None)
        return [self.process_group, after_forward or self.process_group]

    @property
    def device(self) -> torch.device:
        return cast(torch.device, self._group.device)

    # Not through set_custom_all_gather, which refuses a module with a mesh for each parameter.
    @property
    def comms(self) -> tuple[AllGather, ReduceScatter]:
        return self._group._all_gather_comm, self._group._reduce_scatter_comm

    @comms.setter
    def comms(self, comms: tuple[AllGather, ReduceScatter]) -> None:
        self._group._all_gather_comm, self._group._reduce_scatter_comm = comms

    def has_stock_comms(self) -> bool:
        stock = (type(stock_all_gather), type(stock_reduce_scatter))
        return tuple(map(type, self.comms)) == stock


def _states(model: nn.Module) -> Iterator[tuple[str, Any]]:
    seen = set()  # Modules that were sharded as a list share one.
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule) and id(state := module._get_fsdp_state()) not in seen:
            seen.add(id(state))
            yield name or type(module).__name__, state


def units(model: nn.Module) -> list[Unit]:
    """Return the sharded units of a model and of all its submodules."""
    found = []
    try:
        for name, state in _states(model):
            # A list from torch 2.12 on.
            many = hasattr(state, "_fsdp_param_groups")
            for group in state._fsdp_param_groups if many else [state._fsdp_param_group]:
                if group is not None and hasattr(group.mesh_info, "shard_process_group"):
                    found.append(Unit(name, group))
                    # Fail here, and not silently or in mid-step, if a name has changed.
                    _ = found[-1].comms, state._root_post_backward_final_callback
    except AttributeError as error:
        raise _unsupported(error) from error
    return found


def after_backward(model: nn.Module, callback: Callable[[], None]) -> Callable[[], None]:
    """Call ``callback`` when FSDP2 has finished a backward pass and let go of its buffers.

    Returns a function that undoes this. An autograd callback of our own would not do: under
    reentrant checkpointing it fires at the end of each inner backward pass.
    """
    states = [state for _, state in _states(model)]

    def in_backward(context: Any) -> bool:
        by_hand = getattr(context, "manual_backward_finalization_active", False)
        return bool(context.post_backward_final_callback_queued or by_hand)

    def finish(state: Any) -> None:
        if not any(in_backward(other._state_ctx) for other in states):
            callback()

    def finish_if_last(state: Any) -> None:
        if state._state_ctx.is_last_backward:
            finish(state)

    # FSDP2 queues the first method on whichever state the pass reaches first. The second ends a
    # pass under set_manual_backward_finalization, in the releases that have it.
    return _follow(
        states,
        {
            "_root_post_backward_final_callback": finish_if_last,
            "wait_for_gradient_reduction": finish,
        },
    )


def after_forward_method(model: nn.Module, callback: Callable[[], None]) -> Callable[[], None]:
    """Call ``callback`` after a root's method that was given to ``register_fsdp_forward_method``.

    Such a method runs no module hook. Returns a function that undoes this.
    """

    def finish(state: Any) -> None:
        if state._is_root:
            callback()

    # A plain forward pass does not come here: its hook was bound by fully_shard.
    return _follow([state for _, state in _states(model)], {"_post_forward": finish})


def _follow(states: list[Any], followers: dict[str, Callable[[Any], None]]) -> Callable[[], None]:
    """Have each state call a follower after the method of that name. Returns the undoing."""

    def call(state: Any, name: str, *arguments: Any, **options: Any) -> Any:
        result = getattr(type(state), name)(state, *arguments, **options)
        followers[name](state)
        return result

    followed = [(state, name) for state in states for name in followers if hasattr(state, name)]
    for state, name in followed:
        setattr(state, name, functools.partial(untraced(call), state, name))

    def undo() -> None:
        for state, name in followed:
            delattr(state, name)

    return undo


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of a contiguous tensor that does not keep its memory alive."""
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(storage, 0, (tensor.numel(),), (1,))


def all_gather_out(output: torch.Tensor, shard: torch.Tensor, size: int, group: str) -> None:
    """Gather with the functional collective that takes its output, and wait for it."""
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_gather_into_tensor_out(shard, size, group, out=output))

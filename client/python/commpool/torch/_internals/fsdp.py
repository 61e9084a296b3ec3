"""FSDP2's units and state."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from commpool.torch._internals.groups import untraced
from commpool.torch._internals.version import unsupported

__all__ = ["AllGather", "DefaultAllGather", "DefaultReduceScatter", "ReduceScatter"]


# FSDP2's own, which call each collective by the name that this release prefers.
stock_all_gather = DefaultAllGather()
stock_reduce_scatter = DefaultReduceScatter()

# For any other dtype FSDP2 divides the flat input and then the output, to avoid an overflow.
DIVIDED_BY_NCCL = (torch.float32, torch.bfloat16)

# None in the releases that have no set_reduce_scatter_input_fn.
_stock_input_fn: Any = getattr(_fsdp_collectives, "_default_reduce_scatter_input_fn", None)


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

    @property
    def replicas(self) -> dist.ProcessGroup | None:
        """The group that HSDP all-reduces the reduced shards over."""
        return getattr(self._group.mesh_info, "replicate_process_group", None)

    @property
    def gathered_bytes(self) -> int:
        """The size of its all-gather, unless an extension such as float8 changes that."""

        def shard_bytes(param: Any) -> int:
            wanted, stored = param.mp_policy.param_dtype, param.sharded_param.dtype
            dtype = wanted if wanted and stored.is_floating_point else stored
            return int(param.padded_sharded_param_size.numel() * dtype.itemsize)

        return sum(map(shard_bytes, self._group.fsdp_params)) * self.process_group.size()

    @property
    def gathers_in_backward(self) -> bool:
        return self._group.post_forward_mesh_info is not None

    @property
    def offloads(self) -> bool:
        return any(param.offload_to_cpu for param in self._group.fsdp_params)

    @property
    def has_gradients(self) -> bool:
        return any(param.sharded_param.grad is not None for param in self._group.fsdp_params)

    def gradient_dtype(self, reduced: torch.dtype) -> torch.dtype | None:
        """The dtype in which a reduction's output would become the sharded gradients as it is.

        None if FSDP2 will add it to others, copy it, or do arithmetic on it before it casts it.
        """
        group = self._group
        params = [param for param in group.fsdp_params if param.sharded_param.requires_grad]
        if not group.all_reduce_grads or any(
            param.sharded_param.grad is not None
            or param.offload_to_cpu
            or param.sharded_param._post_accumulate_grad_hooks
            or getattr(param, "needs_nonzero_dim_padding", False)
            for param in params
        ):
            return None
        wanted = {
            getattr(param, "sharded_grad_dtype", param.orig_dtype) or reduced for param in params
        }
        has_arithmetic = (
            reduced not in DIVIDED_BY_NCCL
            or group.force_sum_reduction_for_comms
            or group._all_reduce_hook
            or self.replicas is not None
        )
        if len(wanted) != 1 or (has_arithmetic and reduced not in wanted):
            return None
        return cast(torch.dtype, wanted.pop())

    @property
    def reducing_streams(self) -> list[torch.cuda.Stream]:
        """Those that write a reduction's output."""
        context, own = self._group.comm_ctx, self._group._all_reduce_hook_stream
        return [context.reduce_scatter_stream, own or context.all_reduce_stream]

    def accept_carriers(self) -> Callable[[], None]:
        """Let ``new_carrier`` stand for the flat input of its reductions. Returns the undoing."""
        if _stock_input_fn is None:
            _patch_copy_in()
            return lambda: None

        # What set_reduce_scatter_input_fn sets, for this unit alone.
        def swap(old: object, new: object) -> None:
            if self._group._prepare_reduce_scatter_inputs is old:
                self._group._prepare_reduce_scatter_inputs = new

        swap(_stock_input_fn, _input_fn)
        return functools.partial(swap, _input_fn, _stock_input_fn)

    @property
    def has_own_input_fn(self) -> bool:
        """Whether the script fills the flat input itself."""
        return getattr(self._group, "_prepare_reduce_scatter_inputs", _input_fn) is not _input_fn

    def after_copy_out(self, callback: Callable[[torch.Tensor], None]) -> Callable[[], None]:
        """Call ``callback`` with each gathered buffer, once FSDP2 has queued its last use of it.

        That is the copy into the parameters, on the current stream. Returns the undoing.
        """
        group = self._group

        def wait_for_unshard() -> None:
            result = group._all_gather_result
            type(group).wait_for_unshard(group)
            # From torch 2.16 on the user may give a function for the copy, which may do anything.
            copy_out = getattr(group, "_all_gather_output_fn", None)
            if result and (copy_out is None or is_foreign(copy_out)):
                callback(result.all_gather_output)

        group.wait_for_unshard = untraced(wait_for_unshard)
        return functools.partial(delattr, group, "wait_for_unshard")


def new_carrier(
    dtype: torch.dtype, device: torch.device, take: Callable[[torch.Tensor], object]
) -> torch.Tensor:
    """An empty tensor to give FSDP2 for a flat input. ``take`` then gets each whole gradient.

    FSDP2 holds it, and so ``take``, until the backward pass's stream has waited for the reduction.
    """
    carrier = torch.empty(0, dtype=dtype, device=device)
    vars(carrier)["take_gradient"] = take
    return carrier


def _hand_over(gradients: list[torch.Tensor], flat: torch.Tensor) -> bool:
    if take := vars(flat).get("take_gradient"):
        for gradient in gradients:
            take(gradient)
    return take is not None


def _input_fn(gradients: list[torch.Tensor], **layout: Any) -> Callable[[torch.Tensor], object]:
    copy_in = _stock_input_fn(gradients, **layout)  # It also reorders those sharded by column.
    return lambda flat: _hand_over(gradients, flat) or copy_in(flat)


@functools.cache
def _patch_copy_in() -> None:
    stock = _fsdp_collectives.foreach_reduce_scatter_copy_in

    def copy_in(gradients: list[torch.Tensor], flat: torch.Tensor, ranks: int) -> None:
        if not _hand_over(gradients, flat):
            stock(gradients, flat, ranks)

    vars(_fsdp_collectives).update(foreach_reduce_scatter_copy_in=copy_in)


def state_of(module: nn.Module) -> Any:
    return module._get_fsdp_state() if isinstance(module, FSDPModule) else None


def states_of(model: nn.Module) -> list[Any]:
    """Those of inner units come first, which is the order to shard in."""
    found: dict[Any, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        if (state := state_of(module)) is not None:
            found.pop(state, None)
            found[state] = None

    visit(model)
    return list(found)


def param_groups(state: Any) -> list[Any]:
    """Those that shard their parameters. Replicated ones use no buffers."""
    many = hasattr(state, "_fsdp_param_groups")  # From torch 2.12 on.
    groups = state._fsdp_param_groups if many else [state._fsdp_param_group]
    return [group for group in groups if group and hasattr(group.mesh_info, "shard_process_group")]


def units(model: nn.Module) -> list[Unit]:
    """Return the sharded units of a model and of all its submodules, outermost first."""
    found: dict[Any, Unit] = {}  # Modules that were sharded as a list share their units.
    try:
        for name, module in model.named_modules():
            for group in param_groups(state) if (state := state_of(module)) else []:
                unit = found.setdefault(group, Unit(name or type(module).__name__, group))
                # Fail here, and not silently or in mid-step, if a name has changed.
                _ = unit.comms, state._root_post_backward_final_callback
                _ = group.wait_for_unshard, group._all_gather_result, unit.gathered_bytes
                _ = group._all_reduce_hook, group._all_reduce_hook_stream, group.all_reduce_grads
                _ = group.force_sum_reduction_for_comms, unit.offloads
    except AttributeError as error:
        raise unsupported(error) from error
    return list(found.values())


def after_backward(model: nn.Module, callback: Callable[[], None]) -> Callable[[], None]:
    """Call ``callback`` when FSDP2 has finished a backward pass and let go of its buffers.

    Returns a function that undoes this. An autograd callback of our own would not do: under
    reentrant checkpointing it fires at the end of each inner backward pass.
    """
    states = states_of(model)

    def is_in_pass(context: Any) -> bool:
        by_hand = getattr(context, "manual_backward_finalization_active", False)
        return bool(context.post_backward_final_callback_queued or by_hand)

    def finish(state: Any) -> None:
        if not any(is_in_pass(other._state_ctx) for other in states):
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
    return _follow(states_of(model), {"_post_forward": finish})


def before_root_forward(callback: Callable[[nn.Module], None]) -> None:
    """For good, call ``callback`` with any root that begins a forward pass, before it gathers."""
    begin = FSDPState._root_pre_forward

    def begin_and_call(state: Any, *arguments: Any) -> Any:
        result = begin(state, *arguments)
        if state._is_root:
            callback(state._modules[0])
        return result

    FSDPState._root_pre_forward = untraced(begin_and_call)  # type: ignore[method-assign,arg-type]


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


def is_foreign(hook: Any) -> bool:
    home = getattr(hook, "__module__", None) or ""
    return home.startswith(("torch.distributed.fsdp", "commpool."))

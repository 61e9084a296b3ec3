"""DDP's reducer, and the backward pass."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` last in the backward pass that is running, if one is."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    if in_backward():
        queue(lambda: queue(callback))  # Behind those that are queued later in the pass.


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, or `model` itself."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


Hook = Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]

# What to call when a script registers a hook with a reducer that has one of ours.
_hooked: "weakref.WeakKeyDictionary[Any, Callable[[object, Hook], None]]"
_hooked = weakref.WeakKeyDictionary()


def is_hooked(ddp: Any) -> bool:
    return hasattr(ddp, "reducer") and ddp.reducer in _hooked


def why_not_hookable(ddp: Any) -> str | None:
    if ddp._delay_all_reduce_all_params:
        return "all its parameters are in delay_all_reduce_named_params"
    return "torch.compile runs its reducer" if ddp._use_python_reducer else None


def hook_reducer(ddp: Any, hook: Hook, give_way: Callable[[object, Hook], None]) -> bool:
    """Register a comm hook that stays out of the model's pickles and copies.

    Returns False if the model has one. A reducer takes only one hook in its life, so one that the
    script registers later goes to ``give_way``.
    """
    try:
        dist._register_comm_hook(ddp.reducer, None, hook)
    except RuntimeError:
        return False
    _divert_later_hooks()
    _hooked[ddp.reducer] = give_way
    return True


@functools.cache
def _divert_later_hooks() -> None:
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    register, register_builtin = dist._register_comm_hook, dist._register_builtin_comm_hook
    builtin = {
        dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
        dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
    }

    def divert(reducer: Any, state: object, hook: Hook) -> None:
        if reducer in _hooked:
            _hooked[reducer](state, hook)
        else:
            register(reducer, state, hook)

    def divert_builtin(reducer: Any, kind: Any) -> None:
        if reducer in _hooked:
            divert(reducer, OWN_GROUP, builtin[kind])
        else:
            register_builtin(reducer, kind)

    vars(dist).update(_register_comm_hook=divert, _register_builtin_comm_hook=divert_builtin)


# Stands for the model's process group, as the state of a hook that DDP has built in.
OWN_GROUP = object()


def may_have_joined(ddp: Any) -> bool:
    """Whether the model has been given to a join context. DDP never takes that back."""
    return bool(ddp._join_config.enable)


def averages_over_active_ranks(ddp: Any) -> bool:
    return may_have_joined(ddp) and not ddp._divide_by_initial_world_size

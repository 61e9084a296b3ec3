"""DDP's reducer, and the backward pass."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from commpool.torch._internals.groups import untraced
from commpool.torch._internals.memory import CAN_SWAP


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, or `model` itself."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


# What to call as each forward pass with gradients begins, by reducer.
_followers: "weakref.WeakKeyDictionary[Any, Callable[[bool], None]]" = weakref.WeakKeyDictionary()


def is_followed(ddp: Any) -> bool:
    return hasattr(ddp, "reducer") and ddp.reducer in _followers


def follow(ddp: Any, callback: Callable[[bool], None]) -> Callable[[], object]:
    """Call ``callback`` before each forward pass with gradients. Returns the undoing.

    It is told whether DDP has just made new buckets, which all ranks do together, those that have
    joined too. It stays out of the model's pickles and copies.
    """
    _follow_rebuilds()
    _followers[ddp.reducer] = callback
    reducer = weakref.ref(ddp.reducer)
    return lambda: (alive := reducer()) and _followers.pop(alive, None)


@functools.cache
def _follow_rebuilds() -> None:
    reducers: Any = dist.Reducer
    rebuild = reducers._rebuild_buckets

    @untraced
    def rebuild_and_tell(reducer: Any) -> bool:
        rebuilt: bool = rebuild(reducer)
        if callback := _followers.get(reducer):
            callback(rebuilt)
        return rebuilt

    reducers._rebuild_buckets = rebuild_and_tell


def has_lasting_buckets(ddp: Any) -> bool:
    return _why_no_lasting_buckets(ddp) is None and not is_reducing(ddp)


def why_not_movable(ddp: Any) -> str | None:
    if may_have_joined(ddp):
        return "under join() a rank that has finished reduces zeros that are not in the pool"
    too_old = f"torch {torch.__version__} cannot move DDP's buckets"
    return _why_no_lasting_buckets(ddp) or (None if CAN_SWAP else too_old)


def _why_no_lasting_buckets(ddp: Any) -> str | None:
    if ddp._delay_all_reduce_all_params:
        return "all its parameters are in delay_all_reduce_named_params"
    if ddp._use_python_reducer:
        return "torch.compile runs its reducer"
    if getattr(ddp, "lazy_bucket_allocation", False):
        return "with lazy_bucket_allocation its buckets do not last"
    if any(getattr(module, "sparse", False) is True for module in ddp.modules()):
        return "sparse gradients have no fixed size"
    return None


def may_have_joined(ddp: Any) -> bool:
    """Whether the model has been given to a join context. DDP never takes that back."""
    return bool(ddp._join_config.enable)


def will_rebuild(ddp: Any) -> bool:
    """DDP makes its buckets again once it has seen in which order the gradients come."""
    return (ddp.static_graph or not ddp.find_unused_parameters) and not ddp._has_rebuilt_buckets


def is_reducing(ddp: Any) -> bool:
    """Whether a backward pass has begun to fill the buckets, and has not been finalized."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


class _Operands(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.zeros_like.default:
            return func(*args, **kwargs or {})
        self.found.append(args[0])
        return args[0]


def buckets(ddp: Any) -> list[torch.UntypedStorage]:
    """The reducer shows only zeros of their shapes, so this sees what it makes those like."""
    with _Operands() as operands:
        ddp.reducer._get_zeros_like_grad_buckets()
    return [bucket.untyped_storage() for bucket in operands.found]

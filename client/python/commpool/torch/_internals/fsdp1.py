"""The flat parameters of FullyShardedDataParallel."""

from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils

__all__ = ["FullyShardedDataParallel"]

# It frees these by resizing their storages.
_PASSING = "_full_param_padded", "_full_prec_full_param_padded", "_mp_shard"


def reshard(module: Any) -> None:
    """A root stays gathered after a forward pass that has no backward pass."""
    handle = module._handle
    if handle and handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):
        _runtime_utils._reshard(module, handle, True)


def lasting_tensors(module: Any) -> list[torch.Tensor]:
    flat = module._handle and module._handle.flat_param
    found = (getattr(flat, name, None) for name in ("_local_shard", "_saved_grad_shard", "grad"))
    return [each for each in found if each is not None]


def passing_storages(module: Any) -> set[torch.UntypedStorage]:
    flat = module._handle and module._handle.flat_param
    found = (getattr(flat, name, None) for name in _PASSING)
    return {each.untyped_storage() for each in found if each is not None}

"""Collectives that stay in the tensor they are given, also under ``torch.compile``."""

import torch
import torch.distributed as dist

import commpool
from commpool.torch import _internals
from commpool.torch._core.dlpack import borrow

# An operator that the compiler cannot look into. Left to trace all_gather_into_tensor_out, it
# gathers into a buffer of its own and copies that to the output, or in older releases refuses.
_OPERATOR = "commpool::all_gather_in_place"
torch.library.define(_OPERATOR, "(Tensor(a!) tensor, int rank, int size, str group) -> ()")
torch.library.register_fake(_OPERATOR, lambda tensor, rank, size, group: None)


def _all_gather(tensor: torch.Tensor, rank: int, size: int, group: str) -> None:
    whole = borrow(tensor)
    _internals.groups.all_gather_out(whole, whole.view(size, -1)[rank], size, group)


torch.library.impl(_OPERATOR, "default", _all_gather)


def all_gather_in_place(tensor: torch.Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Gather into a contiguous tensor, in whose ``rank``-th equal part each rank has put its data.

    There is no second buffer, and the backend keeps no reference, so a pool tensor goes back at the
    same point on every rank. On a GPU the current stream waits for the result; the host does not.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if not tensor.is_contiguous() or tensor.numel() % size != 0:
        raise commpool.InvalidArgument(
            f"cannot gather {size} equal parts in a tensor of shape {tuple(tensor.shape)} and "
            f"strides {tensor.stride()}: it must be contiguous, and its length divide by {size}"
        )
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise commpool.InvalidArgument(f"commpool has no pool for device '{tensor.device}'")
    if tensor.numel() > 0:
        name = (group or dist.group.WORLD).group_name  # type: ignore[union-attr]
        torch.ops.commpool.all_gather_in_place(tensor, rank, size, name)

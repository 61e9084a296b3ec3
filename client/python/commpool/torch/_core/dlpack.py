"""Tensors over memory that torch does not own."""

import functools

import torch
from torch.utils.dlpack import to_dlpack

import commpool
from commpool import _native
from commpool.torch._internals.groups import from_dlpack


@functools.cache
def dlpack_type(dtype: torch.dtype) -> int:
    try:
        return _native.dlpack_type(to_dlpack(torch.empty(0, dtype=dtype, device="cpu")))
    except (BufferError, RuntimeError) as error:
        raise commpool.Unsupported(
            f"DLPack cannot describe {dtype}: ask for torch.uint8 and view that"
        ) from error


def borrow(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous host or CUDA tensor that does not keep its memory alive.

    For handing to a collective. A backend's threads drop their references when they please. Were
    those the last, the ranks would release in different orders and come to different layouts.
    """
    if (length := tensor.numel()) == 0:
        return tensor
    kind = dlpack_type(tensor.dtype)
    alias = from_dlpack(_native.export_alias(tensor.data_ptr(), tensor.get_device(), length, kind))
    return alias.view(length)  # FSDPMemTracker fails on an operand that no operator has returned.

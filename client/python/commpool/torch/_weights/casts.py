"""Which dtype each tensor travels in."""

from collections.abc import Callable, Collection

import torch

import commpool

KeepDtype = Collection[str] | Callable[[str], bool] | None
Cast = Callable[[str, torch.dtype], torch.dtype]
"""From a tensor's name and dtype to the dtype that its reader gets."""


def cast_of(dtype: torch.dtype | None, keep: KeepDtype) -> Cast:
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise commpool.InvalidArgument(f"dtype is a floating-point dtype, not {dtype!r:.80}")
    if callable(keep):
        is_kept = keep
    elif keep is None or (isinstance(keep, Collection) and not isinstance(keep, str | bytes)):
        is_kept = frozenset(keep or ()).__contains__
    else:
        raise commpool.InvalidArgument(
            f"keep_dtype is a collection of names, or a function of a name, not {keep!r:.80}"
        )

    def cast(name: str, own: torch.dtype) -> torch.dtype:
        # A float of one byte is quantized. Widened, it would pass for a weight with no scale.
        if dtype is None or not own.is_floating_point or own.itemsize == 1 or is_kept(name):
            return own
        return dtype

    return cast

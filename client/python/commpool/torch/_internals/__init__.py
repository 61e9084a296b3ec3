"""Every use of torch's private names, so that a new release of torch breaks this folder or none."""

import torch

from commpool.torch._internals.version import OLDEST, unsupported

# A newer release is not refused for its number, only for lacking a name that is used here.
if torch.__version__ < f"{OLDEST}.0.dev0":
    raise unsupported("it is too old")
try:
    from commpool.torch._internals import ddp, dispatch, fsdp, fsdp1, groups, memory, rehearsal
except ImportError as error:
    raise unsupported(error) from error

__all__ = ["ddp", "dispatch", "fsdp", "fsdp1", "groups", "memory", "rehearsal"]

"""The one line that a trainer adds."""

import weakref
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commpool
from commpool.torch import _internals
from commpool.torch._core.pool import Pool
from commpool.torch._trainers.ddp import install_ddp
from commpool.torch._trainers.fsdp import install_fsdp

# The pools that COMMPOOL_AUTO has installed.
automatic: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Pool]] = weakref.WeakKeyDictionary()


def install(
    model: nn.Module, *, pool: Pool | None = None, split_reductions: bool = True, **options: Any
) -> Pool:
    """Make a model use registered buffers for its collectives. Call it on every rank.

    ``model`` holds FSDP2 units, which are all hooked, or is a ``DistributedDataParallel``. Steps
    are marked by themselves. ``options`` are those of ``Pool``. The model keeps the pool alive,
    until ``Pool.uninstall`` or ``Pool.close`` gives it back its stock behaviour.

    In place of options, ``pool`` is one to use, with its plan. Its last model is uninstalled.

    On a GPU, FSDP2's largest gradients are reduced in a few pieces, which saves memory. From three
    ranks on, NCCL may then add in another order, which can change a sum's last bit. With
    ``split_reductions=False`` on every rank, each is reduced whole, as stock FSDP2 does.
    """
    if pool is not None and options:
        raise commpool.InvalidArgument(
            f"install() was given a pool, so it takes no options: {', '.join(options)}"
        )
    inner = _internals.ddp.uncompiled(model)
    plain = pool is None and not options and split_reductions
    if inner in automatic and plain and (found := automatic[inner]()):
        return found
    if inner in automatic:
        raise commpool.InvalidArgument(
            "COMMPOOL_AUTO has already given this model a pool: turn it off to choose options"
        )
    if isinstance(inner, DistributedDataParallel):
        return install_ddp(inner, pool, options)
    return install_fsdp(model, pool, options, split_reductions)

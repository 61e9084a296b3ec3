"""COMMPOOL_AUTO=1: installs commpool on each model that a script trains, and reports at the end.

A DDP model gets its pool as it is made, and an FSDP2 model in its first forward pass that can have
a backward pass. All its ranks run a collective at those points anyway.
"""

import contextlib
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commpool
from commpool.torch import _internals
from commpool.torch._core import communicators
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._trainers import fsdp
from commpool.torch._trainers.ddp import install_ddp
from commpool.torch._trainers.install import automatic


class _Reporter(Pool):
    """Leaves its report behind, since a script can drop its model long before it ends."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.models = nn.ModuleList()
        self._number = len(_reports)
        _reports.append("")
        _pools.add(self)

    def mark_step(self) -> None:
        for key in [key for key, pool in _in_first_step.items() if pool is self]:
            del _in_first_step[key]
        super().mark_step()

    def leave_report(self) -> None:
        with contextlib.suppress(commpool.Error):  # It is closed, or this is a forked child.
            if core_of(self).served.is_intact() or not _reports[self._number]:
                _reports[self._number] = self.report()

    def __del__(self) -> None:
        if hasattr(self, "_number") and not sys.is_finalizing():
            self.leave_report()


_pools: weakref.WeakSet[_Reporter] = weakref.WeakSet()
_reports: list[str] = []
_seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# Roots that run in one step share a pool: a pipeline's stages, or layers with no root. These are
# not held weakly, or the garbage collector could make the ranks differ on whether to share.
_in_first_step: dict[tuple[object, torch.device], _Reporter] = {}


def start(rank: int) -> None:
    """Call it whenever there is a new default process group."""
    _hook_torch()
    if rank == 0:
        _print_at_exit(os.getpid())


@functools.cache
def _hook_torch() -> None:
    make = DistributedDataParallel.__init__

    @functools.wraps(make)
    def make_and_install(model: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        make(model, *arguments, **options)
        with _or_left_to_stock(model.module):
            pool = _Reporter(process_group=model.process_group, device=model.device)
            automatic[model] = weakref.ref(install_ddp(model, pool, {}))

    DistributedDataParallel.__init__ = make_and_install  # type: ignore[method-assign,assignment]
    _internals.fsdp.before_root_forward(_install_on_fsdp)
    communicators.last_looks.append(_leave_reports)


def _install_on_fsdp(model: nn.Module) -> None:
    if model in _seen or not torch.is_grad_enabled():
        return
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return
    _seen.add(model)
    with _or_left_to_stock(model):
        units = _internals.fsdp.units(model)
        if not units or fsdp.is_hooked(units):
            return
        fsdp.check_one_device(units)
        options = fsdp.default_options(units)
        group = options["process_group"]
        if all(group is not unit.process_group for unit in units):
            raise commpool.Unsupported(
                "none of its shard groups contains all the others: call install() on it"
            )
        key = group, options["device"]
        pool = _in_first_step.get(key) or _Reporter(**options)
        core_of(pool).unhook()
        automatic[model] = weakref.ref(fsdp.install_fsdp(pool.models.append(model), pool, {}))
        _in_first_step[key] = pool


@contextlib.contextmanager
def _or_left_to_stock(model: nn.Module) -> Iterator[None]:
    """These errors come from how the model is made, so every rank has them."""
    try:
        yield
    except (commpool.Unsupported, commpool.InvalidArgument) as error:
        _reports.append(f"commpool left {type(model).__name__} to stock PyTorch: {error}")


@functools.cache
def _print_at_exit(_pid: int) -> None:
    # Unlike atexit, this also runs in a child that multiprocessing has forked.
    multiprocessing.util.Finalize(None, _print_reports, exitpriority=1)


def _leave_reports() -> None:
    for pool in list(_pools):
        pool.leave_report()


def _print_reports() -> None:
    _leave_reports()
    nothing = "commpool: COMMPOOL_AUTO found no FSDP2 or DDP model to install itself on"
    print("\n".join(filter(None, _reports)) or nothing, file=sys.stderr, flush=True)

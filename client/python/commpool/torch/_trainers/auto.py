"""COMMPOOL_AUTO=1: installs commpool on each model that a script trains, and reports at the end.

In place of 1 it may hold the options of ``install``: ``registration=symmetric,check=on``.

A DDP model gets its pool as it is made, and an FSDP2 model in its first forward pass that can have
a backward pass. All its ranks run a collective at those points anyway.
"""

import contextlib
import functools
import multiprocessing.util
import os
import sys
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commpool
from commpool import _native
from commpool.torch import _internals
from commpool.torch._core import communicators
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._trainers import fsdp
from commpool.torch._trainers.ddp import install_ddp
from commpool.torch._trainers.install import automatic


def _switch(word: str) -> bool:
    if word.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected on or off")
    return word.lower() in ("1", "true", "yes", "on")


def _registration(word: str) -> str:
    if word not in typing.get_args(commpool.Registration):
        raise ValueError(f"expected one of {', '.join(typing.get_args(commpool.Registration))}")
    return word


_OPTIONS: dict[str, Callable[[str], object]] = {
    "registration": _registration,
    "split_reductions": _switch,
    "check": _switch,
    "poison": _switch,
    "timeout": float,
    "name": str,
    "job": str,
    "dir": str,
    "details": _switch,
}


@functools.cache
def _options() -> dict[str, Any]:
    text, options = os.environ.get("COMMPOOL_AUTO", ""), dict[str, Any]()
    with contextlib.suppress(ValueError):
        _switch(text.strip() or "on")
        return options
    for item in filter(str.strip, text.split(",")):
        key, given, value = (part.strip() for part in item.partition("="))
        try:
            if (key := key.replace("-", "_")) not in _OPTIONS:
                raise ValueError(f"the options are {', '.join(_OPTIONS)}")
            options[key] = _OPTIONS[key](value if given else "on")
        except ValueError as error:
            raise commpool.InvalidArgument(
                f"cannot use {item.strip()!r} in --auto or COMMPOOL_AUTO: {error}"
            ) from None
    return options


class _Reporter(Pool):
    """Leaves its report behind, since a script can drop its model long before it ends."""

    def __init__(self, **options: Any) -> None:
        options |= _options()
        self._details = options.pop("details", False)
        self.split = options.pop("split_reductions", True)
        super().__init__(**options)
        self._steps = 0
        self.models = nn.ModuleList()
        self._number = len(_reports)
        _reports.append("")
        _pools.add(self)

    def mark_step(self) -> None:
        for key in [key for key, pool in _in_first_step.items() if pool is self]:
            del _in_first_step[key]
        super().mark_step()
        self._steps += 1
        if self._steps < 4 or self._steps.bit_count() == 1:
            self.leave_report()

    def reserve(self, size: int | str, *, timeout: float | None = None) -> None:
        super().reserve(size, timeout=timeout)
        self.leave_report()

    def leave_report(self) -> None:
        with contextlib.suppress(commpool.Error):  # It is closed, or this is a forked child.
            if core_of(self).served.is_intact() or not _reports[self._number]:
                _reports[self._number] = self.report(details=self._details)
                _prepare_last_words()

    def __del__(self) -> None:
        if hasattr(self, "_number") and not sys.is_finalizing():
            self.leave_report()


_pools: weakref.WeakSet[_Reporter] = weakref.WeakSet()
_reports: list[str] = []
_printers: set[int] = set()  # The processes that have been rank 0.
_seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# Roots that run in one step share a pool: a pipeline's stages, or layers with no root. These are
# not held weakly, or the garbage collector could make the ranks differ on whether to share.
_in_first_step: dict[tuple[object, torch.device], _Reporter] = {}


def start(rank: int) -> None:
    """Call it whenever there is a new default process group."""
    _options()
    _hook_torch()
    if rank == 0 and os.getpid() not in _printers:
        _printers.add(os.getpid())
        # Unlike atexit, this also runs in a child that multiprocessing has forked.
        multiprocessing.util.Finalize(None, _print_reports, exitpriority=1)


@functools.cache
def _hook_torch() -> None:
    make = DistributedDataParallel.__init__

    @functools.wraps(make)
    def make_and_install(model: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        make(model, *arguments, **options)
        with _or_left_to_stock(model.module):
            pool = _Reporter(process_group=model.process_group, device=model.device)
            automatic[model] = weakref.ref(install_ddp(model, pool, {}))
            pool.leave_report()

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
        fsdp.install_fsdp(pool.models.append(model), pool, {}, pool.split)
        automatic[model] = weakref.ref(pool)
        _in_first_step[key] = pool


@contextlib.contextmanager
def _or_left_to_stock(model: nn.Module) -> Iterator[None]:
    """These errors come from how the model is made, so every rank has them."""
    try:
        yield
    except (commpool.Unsupported, commpool.InvalidArgument) as error:
        _reports.append(f"commpool left {type(model).__name__} to stock PyTorch: {error}")
        _prepare_last_words()


def _prepare_last_words() -> None:
    """A handler in Python would not run while a collective blocks, and the job would not end."""
    if os.getpid() in _printers:
        text = "".join(f"{report}\n" for report in _reports if report)
        _native.say_on_sigterm(text.encode(errors="backslashreplace"))


def _leave_reports() -> None:
    for pool in list(_pools):
        pool.leave_report()


def _print_reports() -> None:
    _leave_reports()
    _native.say_on_sigterm(b"")
    nothing = "commpool: COMMPOOL_AUTO found no FSDP2 or DDP model to install itself on"
    print("\n".join(filter(None, _reports)) or nothing, file=sys.stderr, flush=True)

"""Serves FSDP2's collective buffers from a pool."""

import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import commpool
from commpool.torch import _internals
from commpool.torch._dlpack import borrow
from commpool.torch._journal import FirstSteps
from commpool.torch._pool import Pool, label


@functools.cache
def _warn_of_average() -> None:
    if torch.cuda.nccl.version() < (2, 30, 3):
        warnings.warn(
            "commpool: before 2.30.3 NCCL's symmetric kernels can only sum, and FSDP2 averages, so "
            "reduce-scatter does not use the window: call set_force_sum_reduction_for_comms(True) "
            "on each unit",
            RuntimeWarning,
            stacklevel=1,
        )


class _Gathering(dist.Work):
    """Holds an asynchronous gather's buffer until the gather has been waited for.

    The backend has only an alias. A model that is dropped with a prefetch under way, as after an
    exception, would otherwise release or unmap memory that is still being written.
    """

    def __init__(self, work: dist.Work, output: torch.Tensor) -> None:
        super().__init__()
        self._work = work
        self._output: torch.Tensor | None = output
        self._pid = os.getpid()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        try:
            return self._work.wait(timeout)
        finally:
            self._output = None

    def __del__(self) -> None:
        # A forked child has none of the backend's threads, and an exiting process reuses nothing.
        if self._output is not None and not sys.is_finalizing() and os.getpid() == self._pid:
            with contextlib.suppress(RuntimeError):  # A gather that has failed is over too.
                self.wait()


class _AllGather(_internals.AllGather):
    """FSDP2 gathers in place: its input is a slice of the output that it asks for."""

    def __init__(self, pool: Pool, journal: FirstSteps) -> None:
        self._pool = pool
        self._journal = journal

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        tensor = self._pool.empty(size, dtype=dtype)
        if "ag_out" in self._journal.wanted:
            self._journal.watch(tensor, "ag_out")
        return tensor

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> dist.Work | None:
        self._pool._serve(group)
        work = _internals.stock_all_gather(
            borrow(output_tensor), borrow(input_tensor), group, async_op
        )
        return None if work is None else _Gathering(work, output_tensor)


class _ReduceScatter(_internals.ReduceScatter):
    """Keeps gradients out of the pool.

    The output becomes ``param.grad`` and can live for ever, so it is an ordinary tensor. The
    collective reduces in place inside the input, so that both its operands are registered.
    """

    def __init__(self, pool: Pool, journal: FirstSteps, ranks: int) -> None:
        self._pool = pool
        self._journal = journal
        self._ranks = ranks
        self._input_length: int | None = None

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        # FSDP2 asks for the input, then the output, and does not say which. Going by the length
        # keeps this right after an exception between the two.
        length = math.prod(size)
        if length * self._ranks == self._input_length:
            self._input_length = None
            return torch.empty(size, dtype=dtype, device=device)
        tensor = self._pool.empty(size, dtype=dtype)
        if "rs_in" in self._journal.wanted:
            self._journal.watch(tensor, "rs_in")
        self._input_length = length
        return tensor

    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        self._pool._serve(group)
        if self._pool._symmetric and op != dist.ReduceOp.SUM:
            _warn_of_average()
        whole = borrow(input_tensor)
        length = output_tensor.numel()
        shard = whole.narrow(0, group.rank() * length, length)
        _internals.stock_reduce_scatter(shard, whole, group, op)
        output_tensor.copy_(shard)


def _called(model: nn.Module) -> list[nn.Module]:
    """The modules that a trainer calls: the model, or the members of a container of models."""
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        return [module for member in model.children() for module in _called(member)]
    return [model]


def _spanning_group(units: list[_internals.Unit]) -> dist.ProcessGroup | None:
    """The ranks that must agree: the widest shard group if it holds the others, or else all."""
    groups = dict.fromkeys(unit.process_group for unit in units)
    widest = max(groups, key=lambda group: group.size())
    ranks = set(dist.get_process_group_ranks(widest))
    nested = all(ranks.issuperset(dist.get_process_group_ranks(group)) for group in groups)
    return widest if nested else dist.group.WORLD


def install_fsdp(model: nn.Module, given: Pool | None, options: dict[str, Any]) -> Pool:
    units = _internals.units(model)
    if not units:
        raise commpool.InvalidArgument(
            f"found no FSDP2 unit to hook in {type(model).__name__}: call install() after "
            "fully_shard(). FSDP1 has no allocator hook."
        )
    for unit in units:
        if not unit.has_stock_comms():
            raise commpool.InvalidArgument(
                f"cannot hook {unit.name}: it already has custom collectives, from an earlier "
                "install() or from one of FSDPModule's setters"
            )
        if unit.device != units[0].device:
            raise commpool.InvalidArgument(
                f"one pool serves one device, but {units[0].name} is on {units[0].device} and "
                f"{unit.name} on {unit.device}: call install() on each part"
            )
    names = dict.fromkeys(label(group) for unit in units for group in unit.process_groups)
    defaults = {
        "process_group": _spanning_group(units),
        "device": units[0].device,
        "name": "+".join(names).encode()[:256].decode(errors="ignore"),
    }
    pool = given or Pool(**defaults | options)
    if given:
        pool._take_over(units[0].device)
    stream = pool._current_stream or (lambda: id(torch.cpu.current_stream()))
    journal = pool._journal = FirstSteps(lambda: str(stream()))

    for unit in units:
        pool._undo.append(functools.partial(setattr, unit, "comms", unit.comms))
        ranks = unit.process_group.size()
        unit.comms = _AllGather(pool, journal), _ReduceScatter(pool, journal, ranks)

    def mark_step() -> None:
        journal.mark_step()
        pool.mark_step()

    @_internals.untraced
    def after_forward(*_: object) -> None:
        if not torch.is_grad_enabled():
            mark_step()

    for module in _called(model):
        pool._undo.append(module.register_forward_hook(after_forward).remove)
    pool._undo.append(_internals.after_forward_method(model, after_forward))
    pool._undo.append(_internals.after_backward(model, mark_step))
    return pool

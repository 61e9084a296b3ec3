"""Serves FSDP2's collective buffers from a pool."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import commpool
from commpool.torch import _internals
from commpool.torch._core.backends import label
from commpool.torch._core.dlpack import borrow
from commpool.torch._core.journal import FirstSteps
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._core.registration import ALL_GATHER, Collective, Mode, explain, is_ruled_out
from commpool.torch._core.served import LeftOut
from commpool.torch._core.steps import Steps
from commpool.torch._trainers.in_flight import InFlight


@functools.cache
def _warn_of_unused_window(why: str) -> None:
    warnings.warn(
        f"commpool: reduce-scatter does not use the window: {why.removeprefix('no: ')}",
        RuntimeWarning,
        stacklevel=1,
    )


# Both derive from FSDP2's own, since some of its setters refuse to replace any other.


class _AllGather(_internals.fsdp.DefaultAllGather):
    """FSDP2 gathers in place: its input is a slice of the output that it asks for."""

    def __init__(self, pool: Pool, journal: FirstSteps, steps: Steps) -> None:
        self._pool = pool
        self._core = core_of(pool)
        self._steps = steps
        self._journal = journal

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        self._steps.before_buffer(self)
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
        self._core.served.add(group, ALL_GATHER)
        self._core.note_use(output_tensor)
        work = _internals.fsdp.stock_all_gather(
            borrow(output_tensor), borrow(input_tensor), group, async_op
        )
        return None if work is None else InFlight(work, output_tensor, self._core)


class _ReduceScatter(_internals.fsdp.DefaultReduceScatter):
    """Keeps gradients out of the pool.

    The output becomes ``param.grad`` and can live for ever, so it is an ordinary tensor. The
    collective reduces in place inside the input, so that both its operands are registered, unless
    NCCL would not use the registration anyway.
    """

    def __init__(self, pool: Pool, journal: FirstSteps, steps: Steps, ranks: int) -> None:
        self._pool = pool
        self._core = core_of(pool)
        self._steps = steps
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
        self._steps.before_buffer(self)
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
        collective = Collective("reduce-scatter", getattr(op, "op", op).name, input_tensor.dtype)
        self._core.served.add(group, collective)
        whole = borrow(input_tensor)
        self._core.note_use(input_tensor)
        if whole.is_cuda and not self._gains_in_place(collective, group):
            _internals.fsdp.stock_reduce_scatter(output_tensor, whole, group, op)
        else:
            length = output_tensor.numel()
            shard = whole.narrow(0, group.rank() * length, length)
            _internals.fsdp.stock_reduce_scatter(shard, whole, group, op)
            output_tensor.copy_(shard)
        self._core.end_use(input_tensor)

    def _gains_in_place(self, collective: Collective, group: dist.ProcessGroup) -> bool:
        registration = self._core.served.registration(self._core.group, group)
        if not is_ruled_out(collective, registration):
            return registration.mode in (Mode.LOCAL, Mode.SYMMETRIC)
        if registration.mode == Mode.SYMMETRIC:
            _warn_of_unused_window(explain(collective, registration))
        return False


def _hook(unit: _internals.fsdp.Unit, ours: tuple[Any, Any]) -> Callable[[], None]:
    """Replace those of the unit's collectives that are FSDP2's own. Returns the undoing."""
    stock = _internals.fsdp.stock_all_gather, _internals.fsdp.stock_reduce_scatter

    def swap(old: tuple[Any, Any], new: tuple[Any, Any]) -> None:
        gather, reduce = unit.comms
        unit.comms = (
            new[0] if type(gather) is type(old[0]) else gather,
            new[1] if type(reduce) is type(old[1]) else reduce,
        )

    swap(stock, ours)
    return functools.partial(swap, ours, stock)


def _customised(units: list[_internals.fsdp.Unit]) -> Iterator[LeftOut]:
    """The collectives that the script has replaced, before `install` or since."""
    for unit in units:
        for name, comm in zip(("all-gather", "reduce-scatter"), unit.comms, strict=True):
            if not isinstance(comm, _AllGather | _ReduceScatter):
                yield unit.process_group, name, f"the script has set {type(comm).__name__}"


def _spanning_group(units: list[_internals.fsdp.Unit]) -> dist.ProcessGroup | None:
    """The ranks that must agree: the widest shard group if it holds the others, or else all."""
    groups = dict.fromkeys(unit.process_group for unit in units)
    widest = max(groups, key=lambda group: group.size())
    ranks = set(dist.get_process_group_ranks(widest))
    nested = all(ranks.issuperset(dist.get_process_group_ranks(group)) for group in groups)
    return widest if nested else dist.group.WORLD


def is_hooked(units: list[_internals.fsdp.Unit]) -> bool:
    return any(
        isinstance(comm, _AllGather | _ReduceScatter) for unit in units for comm in unit.comms
    )


def check_one_device(units: list[_internals.fsdp.Unit]) -> None:
    for unit in units:
        if unit.device != units[0].device:
            raise commpool.InvalidArgument(
                f"one pool serves one device, but {units[0].name} is on {units[0].device} and "
                f"{unit.name} on {unit.device}: call install() on each part"
            )


def default_options(units: list[_internals.fsdp.Unit]) -> dict[str, Any]:
    names = dict.fromkeys(label(group) for unit in units for group in unit.process_groups)
    return {
        "process_group": _spanning_group(units),
        "device": units[0].device,
        "name": "+".join(names).encode()[:256].decode(errors="ignore"),
    }


def install_fsdp(model: nn.Module, given: Pool | None, options: dict[str, Any]) -> Pool:
    units = _internals.fsdp.units(model)
    if not units:
        raise commpool.InvalidArgument(
            f"found no FSDP2 unit to hook in {type(model).__name__}: call install() after "
            "fully_shard(). FSDP1 has no allocator hook."
        )
    for unit in units:
        if is_hooked([unit]):
            raise commpool.InvalidArgument(f"cannot hook {unit.name}: install() has done so before")
    check_one_device(units)
    pool = given or Pool(**default_options(units) | options)
    core = core_of(pool)
    if given:
        core.take_over(units[0].device)
    stream = core.current_stream or (lambda: id(torch.cpu.current_stream()))
    journal = core.journal = FirstSteps(lambda: str(stream()))

    def mark_step() -> None:
        # The requests are all that the ranks are sure to share. A pass that made none ran no
        # collective, and other ranks may run more such passes or fewer.
        if core.has_new_requests():
            journal.mark_step()
            pool.mark_step()

    steps = Steps(model, mark_step)
    core.undo += steps.undo
    for unit in units:
        ranks = unit.process_group.size()
        ours = _AllGather(pool, journal, steps), _ReduceScatter(pool, journal, steps, ranks)
        core.undo.append(_hook(unit, ours))
        if pool.device.type == "cuda":
            # FSDP2 drops the buffer much later, when its stream has more work that nobody need
            # wait for.
            core.undo.append(unit.after_copy_out(core.end_use))
        if unit.replicas is not None and unit.replicas.size() > 1:
            core.served.leave_out(unit.replicas, "all-reduce", "gradients are not in the pool")

    core.undo.append(core.served.leave_out_as_found(functools.partial(_customised, units)))
    return pool

"""Serves FSDP2's collective buffers from a pool."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import commpool
from commpool.torch import _internals
from commpool.torch._core.backends import label
from commpool.torch._core.dlpack import borrow
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._core.registration import ALL_GATHER
from commpool.torch._core.served import LeftOut
from commpool.torch._trainers.hooks import Hooks
from commpool.torch._trainers.in_flight import InFlight
from commpool.torch._trainers.reduction import ReduceScatter


# It derives from FSDP2's own, since some of its setters refuse to replace any other.
class _AllGather(_internals.fsdp.DefaultAllGather):
    """FSDP2 gathers in place: its input is a slice of the output that it asks for."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._core = hooks.core

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        hooks = self._hooks
        hooks.steps.before_buffer(self)
        tensor = hooks.pool.empty(size, dtype=dtype)
        if "ag_out" in hooks.journal.wanted:
            hooks.journal.offer(tensor, tensor.nbytes, "ag_out")
        if "rs_in" in hooks.journal.wanted:
            hooks.saving.before_gather()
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
            if not isinstance(comm, _AllGather | ReduceScatter):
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
        isinstance(comm, _AllGather | ReduceScatter) for unit in units for comm in unit.comms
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


def install_fsdp(
    model: nn.Module, given: Pool | None, options: dict[str, Any], split: bool
) -> Pool:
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
    hooks = core.account = Hooks(model, units, pool, split)
    core.undo += hooks.steps.undo
    for unit in units:
        core.undo.append(_hook(unit, (_AllGather(hooks), ReduceScatter(hooks, unit))))
        if pool.device.type == "cuda":
            if unit.process_group.size() > 1:  # With one rank, only the stock function is fast.
                core.undo.append(unit.accept_carriers())
            # FSDP2 drops the buffer much later, when its stream has more work that nobody need
            # wait for.
            core.undo.append(unit.after_copy_out(core.end_use))
        if unit.replicas is not None and unit.replicas.size() > 1:
            core.served.leave_out(unit.replicas, "all-reduce", "gradients are not in the pool")

    core.undo.append(core.served.leave_out_as_found(functools.partial(_customised, units)))
    return pool

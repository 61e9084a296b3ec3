"""Gathers a sharded model straight into a version on this rank's GPU, casting it first."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

import commpool
from commpool.torch._engines.dtypes import Narrowing
from commpool.torch._internals.dispatch import copy_each
from commpool.torch._internals.shards import Run
from commpool.torch._weights.memory import Room, aligned
from commpool.torch._weights.version import Layout

Rename = Callable[[dict[str, torch.Tensor]], Iterable[tuple[str, torch.Tensor]]]

_BATCH = 64  # Tensors in one kernel, and in one call of NCCL.


class _Slot(NamedTuple):
    """Bytes of the version's data."""

    start: int
    dtype: torch.dtype


class _Piece(NamedTuple):
    """What this rank has of a member that keeps a wider dtype than the rest of its run."""

    run: int
    elements: slice  # Of the run's local shard.
    slot: _Slot


class Gather:
    """The layout is worked out once, for all the versions of a model.

    Args:
        rename: Gives the engine's names, each with a view of one of the trainer's tensors.

    Raises:
        Unsupported: ``rename`` makes new tensors, or the ranks are in several groups.
    """

    def __init__(self, runs: Sequence[Run], narrowing: Narrowing, rename: Rename) -> None:
        groups = {run.group for run in runs if run.group is not None}
        if len(groups) > 1:
            raise commpool.Unsupported("the model is sharded over several groups")
        self._group = next(iter(groups), None)
        self._slots: list[_Slot] = []
        self._pieces: list[_Piece] = []
        self._end = 0
        places: dict[str, tuple[_Slot, torch.Size]] = {}
        wide = []
        for index, run in enumerate(runs):
            own = run.local.dtype
            dtypes = [narrowing.dtype_of(x.names[0], own, len(x.shape)) for x in run.members]
            dtype = min(dtypes, key=lambda each: each.itemsize)
            slot = self._add(run.length * (run.group.size() if run.group else 1), dtype)
            self._slots.append(slot)
            for member, wanted in zip(run.members, dtypes, strict=True):
                at = _Slot(slot.start + member.offset * dtype.itemsize, dtype)
                places |= dict.fromkeys(member.names, (at, member.shape))
                if wanted != dtype:
                    wide.append((index, run, member))
        self._wide_start = aligned(self._end)
        for index, run, member in wide:
            slot = self._add(member.shape.numel(), run.local.dtype)
            places |= dict.fromkeys(member.names, (slot, member.shape))
            # From the start of the local shard to that of the member. It may be negative.
            lead = member.offset - (run.group.rank() * run.length if run.group else 0)
            first, last = max(lead, 0), min(lead + member.shape.numel(), run.length)
            if first < last:
                at = _Slot(slot.start + (first - lead) * slot.dtype.itemsize, slot.dtype)
                self._pieces.append(_Piece(index, slice(first, last), at))
        self._header = self._header_of(places, rename)
        self.size = len(self._header) + self._end

    @torch.no_grad()
    def write(self, runs: Sequence[Run], room: Room) -> None:
        """Every rank calls this. The work is only queued, on the current stream."""
        room.put(0, self._header, torch.uint8)
        data = room.view(len(self._header), torch.uint8, [self._end])
        rank, ranks = (self._group.rank(), self._group.size()) if self._group else (0, 1)
        copies: dict[object, list[tuple[torch.Tensor, torch.Tensor]]] = {}

        def copy(start: int, dtype: torch.dtype, source: torch.Tensor) -> None:
            if size := source.numel() * dtype.itemsize:
                target = data[start : start + size].view(dtype)
                copies.setdefault((dtype, source.dtype), []).append((target, source))

        gathers = []
        for run, (start, dtype) in zip(runs, self._slots, strict=True):
            size = run.length * dtype.itemsize
            own = start + (rank * size if run.group else 0)
            copy(own, dtype, run.local)
            if run.group and ranks > 1 and size:
                gathers.append((data[start : start + ranks * size], data[own : own + size]))
        wide = data[self._wide_start :].zero_()
        for piece in self._pieces:
            copy(*piece.slot, runs[piece.run].local[piece.elements])
        for pairs in copies.values():
            _in_batches(copy_each, pairs)
        if (group := self._group) and ranks > 1:
            _in_batches(
                lambda *lists: group.allgather_into_tensor_coalesced(*lists).wait(), gathers
            )
            if len(wide):  # One rank has each byte, and the others have 0.
                dist.all_reduce(wide, group=group)

    def _add(self, elements: int, dtype: torch.dtype) -> _Slot:
        start = aligned(self._end)
        self._end = start + elements * dtype.itemsize
        return _Slot(start, dtype)

    def _header_of(
        self, places: dict[str, tuple[_Slot, torch.Size]], rename: Rename
    ) -> torch.Tensor:
        """Renames tensors that have no memory, and sees where the results lie."""
        data = torch.empty(aligned(self._end), dtype=torch.uint8, device="meta")
        tensors = {
            name: data[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, ((start, dtype), shape) in places.items()
        }
        layout = Layout()
        for name, tensor in rename(tensors):
            if tensor.untyped_storage() is not data.untyped_storage() or not tensor.is_contiguous():
                raise commpool.Unsupported(f"{name!r} is not a plain part of a trainer's tensor")
            start = int(tensor.storage_offset()) * tensor.itemsize
            layout.place(name, tensor.dtype, tensor.shape, start)
        return torch.frombuffer(bytearray(layout.header()), dtype=torch.uint8)


def _in_batches(
    call: Callable[[list[torch.Tensor], list[torch.Tensor]], object],
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
) -> None:
    for first in range(0, len(pairs), _BATCH):
        batch = pairs[first : first + _BATCH]
        call([target for target, _ in batch], [source for _, source in batch])

"""Reads the caller's tensors once, and notes what this rank has of each."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from commpool.torch._weights import items, memory
from commpool.torch._weights.casts import Cast
from commpool.torch._weights.heap import Heap
from commpool.torch._weights.shards import Sharding, block_of, sharding_of
from commpool.torch._weights.spool import Spool
from commpool.torch._weights.team import Team
from commpool.torch._weights.version import Layout


@dataclass(slots=True)
class Part:
    """What this rank has of one tensor."""

    name: str
    dtype: torch.dtype  # As it is published.
    shape: torch.Size
    sharding: Sharding | None
    block: tuple[slice, ...] | None
    # The tensor, or its number in the spool. None if another rank writes it.
    data: torch.Tensor | int | None
    twin: int | None  # The index of the last part that was in the same memory.
    start: int = 0


class Contents:
    """The parts of a version. With a spool, each is copied as it comes."""

    def __init__(self, cast: Cast, spool: Spool | None, may_lead: bool) -> None:
        self.parts: list[Part] = []
        self.rewritten: set[int] = set()
        """The parts that differ from their twins: the iterator has used the memory again."""
        self._cast = cast
        self._spool = spool
        self._may_lead = may_lead
        self._last: dict[Hashable, int] = {}
        self._names: set[str] = set()
        self._size = 0
        self._heap = Heap() if spool else None

    def collect(self, pairs: Iterable[object], team: Team) -> None:
        """After a failure it goes on, to meet the other ranks."""
        with team.attempt():
            for item in pairs:
                team.meet(items.tensor_of(item))
                if team.may_stop:
                    break
                if not team.failed:
                    with team.attempt():
                        self._add(*items.checked(item))
                del item  # Or two gathered tensors would be alive at once.

    def entries(self) -> list[tuple[str, torch.dtype, torch.Size, int | None]]:
        """What must be the same on every rank."""
        return [(part.name, part.dtype, part.shape, part.twin) for part in self.parts]

    def lay_out(self, rewritten: set[int]) -> tuple[Layout, dict[int, Part]]:
        """Returns the layout, and by index the parts that have bytes of their own in it."""
        layout, own = Layout(), {}
        for index, part in enumerate(self.parts):
            if part.twin is None or index in rewritten:
                part.start = layout.add(part.name, part.dtype, part.shape)
                own[index] = part
            else:
                layout.tie(part.name, self.parts[part.twin].name)
        return layout, own

    def data_of(self, part: Part) -> torch.Tensor:
        if isinstance(part.data, int) and self._spool:
            return self._spool[part.data]
        assert isinstance(part.data, torch.Tensor)
        return part.data

    def _add(self, name: str, tensor: torch.Tensor, local: torch.Tensor) -> None:
        Layout.check_name(name, self._names)
        self._names.add(name)
        dtype, index = self._cast(name, local.dtype), len(self.parts)
        sharding = sharding_of(tensor) if isinstance(tensor, DTensor) else None
        block = sharding and block_of(sharding, local)
        identity = items.identity(tensor, local), dtype
        part = Part(name, dtype, tensor.shape, sharding, block, local, self._last.get(identity))
        self._last[identity] = index
        if self._spool and self._heap:
            self._heap.note(local)
            with items.casting(name, dtype):
                part.data = self._snapshot(self._spool, part, local)
        self.parts.append(part)

    def _snapshot(self, spool: Spool, part: Part, local: torch.Tensor) -> int | None:
        if part.sharding is None and not self._may_lead:
            return None
        if part.twin is not None:
            earlier = self.parts[part.twin].data
            if isinstance(earlier, int) and spool.has(earlier, local):
                return earlier
            self.rewritten.add(len(self.parts))
        start = memory.aligned(self._size)
        self._size = start + math.prod(part.shape) * part.dtype.itemsize
        if part.sharding is None:
            return spool.keep(local, part.dtype, start)
        return spool.keep(local, part.sharding.early_dtype(local.dtype, part.dtype), None)

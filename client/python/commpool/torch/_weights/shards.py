"""How a DTensor's shards make up the whole: by a gather, or by each rank writing its own."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from commpool.torch._internals.dtensor import cuts_of, settled


class Sharding(NamedTuple):
    """All of a DTensor but its data."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shape: torch.Size
    stride: tuple[int, ...]
    cuts: list[tuple[int, int]] | None

    def early_dtype(self, own: torch.dtype, wanted: torch.dtype) -> torch.dtype:
        """What a shard is cast to before it moves.

        A partial one must be summed first, and not every backend can gather a float of one byte.
        """
        summed = any(placement.is_partial() for placement in self.placements)
        return wanted if 1 < wanted.itemsize <= own.itemsize and not summed else own

    def gather(self, local: torch.Tensor, wanted: torch.dtype) -> torch.Tensor:
        """The whole tensor, on the mesh's device. An offloaded shard goes there first."""
        with torch.no_grad():
            local = local.to(self.early_dtype(local.dtype, wanted)).to(self.mesh.device_type)
            tensor = DTensor.from_local(
                local, self.mesh, self.placements, shape=self.shape, stride=self.stride
            )
            return settled(tensor.full_tensor())


def sharding_of(tensor: DTensor) -> Sharding:
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    return Sharding(mesh, placements, tensor.shape, tensor.stride(), cuts_of(tensor))


def block_of(tensor: Sharding, local: torch.Tensor) -> tuple[slice, ...] | None:
    """Where this rank's shard lies in the whole, if it is one block of it."""
    cuts, mesh = tensor.cuts, tensor.mesh
    coordinate = mesh.get_coordinate()
    if cuts is None or coordinate is None:
        return None
    spans = [range(length) for length in tensor.shape]
    for mesh_dim, dim in cuts:
        step = -(-len(spans[dim]) // mesh.size(mesh_dim))  # As torch.chunk has it.
        spans[dim] = spans[dim][coordinate[mesh_dim] * step :][:step]
    if [*map(len, spans)] != [*local.shape]:
        return None
    return tuple(slice(span.start, span.stop) for span in spans)


class Writers:
    """Knows the leader of each rank: the first of those that write the same copy of a version.

    A copy is written by the ranks of its leader's mesh, which may be one of several replicas.
    """

    def __init__(self, leaders: Mapping[int, int]) -> None:
        self._leaders = leaders
        self._known: dict[object, set[int] | None] = {}

    def of(self, tensor: Sharding) -> set[int] | None:
        """The ranks that write their shards in place. None if a copy would lack some shard."""
        key = tensor.mesh, tensor.placements
        if key not in self._known:
            self._known[key] = self._find(tensor)
        return self._known[key]

    def _find(self, tensor: Sharding) -> set[int] | None:
        mesh = tensor.mesh
        cut = [mesh_dim for mesh_dim, _ in tensor.cuts or ()]
        ranks = mesh.mesh.flatten().tolist()
        copies: dict[int, dict[tuple[int, ...], int]] = {
            rank: {} for rank in ranks if self._leaders[rank] == rank
        }
        for rank, at in zip(ranks, itertools.product(*map(range, mesh.shape)), strict=True):
            if (shards := copies.get(self._leaders[rank])) is not None:
                shards.setdefault(tuple(at[mesh_dim] for mesh_dim in cut), rank)
        count = math.prod(mesh.size(mesh_dim) for mesh_dim in cut)
        if any(len(shards) < count for shards in copies.values()):
            return None
        return {rank for shards in copies.values() for rank in shards.values()}

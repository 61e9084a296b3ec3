"""Which rank writes which rows of a DTensor into a version, so that it needs no gather."""

import itertools
import math
from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from commpool.torch._internals.dtensor import cuts_of


def block_of(tensor: DTensor, local: torch.Tensor) -> tuple[slice, ...] | None:
    """Where this rank's shard lies in the whole, if it is one block of it."""
    cuts, mesh = cuts_of(tensor), tensor.device_mesh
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

    def of(self, tensor: DTensor) -> set[int] | None:
        """The ranks that write their shards in place. None if a copy would lack some shard."""
        key = tensor.device_mesh, tuple(tensor.placements)
        if key not in self._known:
            self._known[key] = self._find(tensor)
        return self._known[key]

    def _find(self, tensor: DTensor) -> set[int] | None:
        mesh = tensor.device_mesh
        cut = [mesh_dim for mesh_dim, _ in cuts_of(tensor) or ()]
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

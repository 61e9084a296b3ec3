"""DTensors, and the results of collectives that are still under way."""

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard


def settled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def cuts_of(tensor: DTensor) -> list[tuple[int, int]] | None:
    """The chunkings that make a shard of the whole, in order: each a mesh dim and a tensor dim.

    None if a shard is not known to be one block of the whole.
    """
    along: dict[int, list[int]] = {}
    for mesh_dim, placement in enumerate(tensor.placements):
        if type(placement) in (Shard, _StridedShard):
            along.setdefault(placement.dim % tensor.ndim, []).append(mesh_dim)  # type: ignore[attr-defined]
        elif type(placement) is not Replicate:
            return None
    cuts = []
    for dim, mesh_dims in along.items():
        # FSDP2 cuts again what tensor parallelism has cut, and says so with a strided shard.
        parts = 1
        for mesh_dim in reversed(mesh_dims):
            if getattr(tensor.placements[mesh_dim], "split_factor", 1) != parts:
                return None
            parts *= tensor.device_mesh.size(mesh_dim)
            cuts.append((mesh_dim, dim))
    return cuts

"""commpool for PyTorch.

pool = commpool.torch.install(model)  # after fully_shard
"""

from commpool.torch._core.collectives import all_gather_in_place
from commpool.torch._core.pool import Pool
from commpool.torch._estimate.estimate import Estimate, estimate
from commpool.torch._trainers.install import install
from commpool.torch._turns.region import Region
from commpool.torch._turns.turn import Turn
from commpool.torch._weights.fetch import Weights, fetch
from commpool.torch._weights.handoff import receive, send
from commpool.torch._weights.publish import publish, unpublish

__all__ = [
    "Estimate",
    "Pool",
    "Region",
    "Turn",
    "Weights",
    "all_gather_in_place",
    "estimate",
    "fetch",
    "install",
    "publish",
    "receive",
    "send",
    "unpublish",
]

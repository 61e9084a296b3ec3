"""commpool for PyTorch.

pool = commpool.torch.install(model)  # after fully_shard
"""

from commpool.torch._collectives import all_gather_in_place
from commpool.torch._estimate import Estimate, estimate
from commpool.torch._handoff import receive, send
from commpool.torch._install import install
from commpool.torch._pool import Pool

__all__ = ["Estimate", "Pool", "all_gather_in_place", "estimate", "install", "receive", "send"]

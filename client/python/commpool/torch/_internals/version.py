"""The releases of torch that commpool.torch works with."""

import torch

import commpool

OLDEST, NEWEST = "2.11", "2.16"


def unsupported(why: object) -> commpool.Unsupported:
    return commpool.Unsupported(
        f"commpool.torch works with torch {OLDEST} to {NEWEST}, built with torch.distributed, "
        f"and not with this torch {torch.__version__}: {why}"
    )

"""Which pool a torch device means."""

import torch
import torch.distributed as dist

import commpool


def resolve_device(
    device: torch.device | str | None, group: dist.ProcessGroup | None = None
) -> torch.device:
    if device is None:
        on_gpu = group is not None and "nccl" in dist.get_backend_config(group)
        device = "cuda" if on_gpu else "cpu"
    try:
        device = torch.device("cpu" if device == "host" else device)
    except RuntimeError as error:
        raise commpool.InvalidArgument(f"unknown device {device!r}: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise commpool.InvalidArgument(f"commpool has no pool for device '{device}'")
    if not torch.cuda.is_available():
        raise commpool.NotFound(f"no device '{device}': torch sees no GPU")
    if device.index is not None:
        return device
    bound = group.bound_device_id if group is not None else None
    if bound is not None and bound.type == "cuda":
        return bound
    return torch.device("cuda", torch.cuda.current_device())

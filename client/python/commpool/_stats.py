"""What a group has done and holds."""

from dataclasses import dataclass, field
from typing import NamedTuple


class PlanEntry(NamedTuple):
    """One buffer of one kind of step. Time counts that step's acquires and releases."""

    kind: int
    offset: int
    size: int
    acquired_at: int
    released_at: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A group's state at one moment, and its counts since it was opened."""

    reserved_bytes: int
    """In all the group's slabs."""
    peak_reserved_bytes: int
    live_bytes: int
    """In buffers that have not been released."""
    peak_live_bytes: int
    registered_bytes: int
    """In slabs that NCCL has registered with at least one communicator."""
    planned_bytes: int
    """What the plan spans, or 0 if there is none."""
    live_buffers: int
    pinned_buffers: int
    """Of the live buffers, those that only a CUDA graph still holds."""
    segment_bytes: int
    """Leased for a ``torch.cuda.MemPool``, on top of the reserved bytes."""
    suspended_bytes: int
    """What ``resume`` will wait for."""
    slabs: int
    deposited_slabs: int
    """Of the slabs, those that this process created for the daemon."""
    communicators: int
    local_ranks: int
    """How many of the group's ranks share this one's daemon."""
    acquires: int
    planned_acquires: int
    steps: int
    plans: int
    departures: int
    """Steps that left the plan, and buffers that no reserved slab held."""
    daemon_calls: int
    """Not counting heartbeats."""
    registrations: int
    """One for each slab and communicator."""
    exchanges: int
    plan: tuple[PlanEntry, ...] = field(repr=False)
    process_groups: tuple[str, ...]
    """Those that a ``commpool.torch.Pool`` serves, each as ``description[size]``."""


def format_bytes(size: float) -> str:
    """Write a size as the daemon does: ``512 B``, ``2.4 GiB``."""
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1023.95:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} TiB"

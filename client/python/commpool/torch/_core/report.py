"""The text of ``Pool.report``."""

from collections.abc import Iterable

import commpool
from commpool._stats import format_bytes
from commpool.torch._core import baselines
from commpool.torch._core.journal import Journal


def memory(stats: commpool.Stats, journal: Journal | None) -> list[str]:
    ratio = f" ({stats.reserved_bytes / stats.peak_live_bytes:.2f}x)" if stats.acquires else ""
    lines = [
        f"  reserved      {format_bytes(stats.reserved_bytes)} for a live peak of "
        f"{format_bytes(stats.peak_live_bytes)}{ratio}; "
        f"{format_bytes(stats.peak_reserved_bytes)} at most"
    ]
    if journal is not None and journal.events:
        trace = journal.trace()
        lines.append(
            f"  instead       stock FSDP2 {format_bytes(baselines.stock_bytes(trace))}, "
            f"a registered MemPool {format_bytes(baselines.mem_pool_bytes(trace))} "
            "(by a model of torch's CUDA allocator)"
        )
    lines.append(
        f"  plan          {stats.planned_acquires} of {stats.acquires} buffers in "
        f"{stats.steps} steps; plans {stats.plans}, departures {stats.departures}, "
        f"daemon calls {stats.daemon_calls}"
    )
    return lines


def registration(stats: commpool.Stats, collectives: Iterable[str]) -> list[str]:
    uses = list(collectives)
    if stats.registered_bytes:
        origin = ", deposited by this process" if stats.deposited_slabs else ""
        state = f"{format_bytes(stats.registered_bytes)}{origin}; "
        state += f"communicators {stats.communicators}"
    elif uses:
        state = "none"
    else:
        state = "not yet: it follows the first step that runs an NCCL collective"
    headings = ["NCCL uses it", *[""] * len(uses)]
    return [
        f"  registration  {state}",
        *(f"  {heading:14}{use}" for heading, use in zip(headings, uses, strict=False)),
    ]

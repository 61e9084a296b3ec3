"""The text of ``Pool.report``."""

from collections.abc import Iterable
from typing import Protocol

import commpool
from commpool._stats import format_bytes


class Account(Protocol):
    """What a model's hooks have to say."""

    def headline(self, pool_bytes: int) -> str: ...
    def lines(self, details: bool) -> list[str]: ...


def saved(size: int, stock: str) -> str:
    """The first line, for a GPU."""
    if size == 0:
        return f"commpool takes as much memory as {stock}."
    if size < 0:
        return f"commpool takes about {format_bytes(-size)} more on each GPU than {stock}."
    return f"commpool saves about {format_bytes(size)} on each GPU, against {stock}."


def section(heading: str, lines: Iterable[str]) -> list[str]:
    return [f"  {'' if number else heading:14}{line}" for number, line in enumerate(lines)]


def plan(stats: commpool.Stats) -> list[str]:
    ratio = f" ({stats.reserved_bytes / stats.peak_live_bytes:.2f}x)" if stats.acquires else ""
    return [
        f"  reserved      {format_bytes(stats.reserved_bytes)} for a live peak of "
        f"{format_bytes(stats.peak_live_bytes)}{ratio}; "
        f"{format_bytes(stats.peak_reserved_bytes)} at most",
        f"  plan          {stats.planned_acquires} of {stats.acquires} buffers in "
        f"{stats.steps} steps; plans {stats.plans}, departures {stats.departures}, "
        f"daemon calls {stats.daemon_calls}",
    ]


def registration(stats: commpool.Stats, collectives: Iterable[str], details: bool) -> list[str]:
    uses = list(collectives)
    if stats.registered_bytes:
        state = format_bytes(stats.registered_bytes)
        if details:
            origin = ", deposited by this process" if stats.deposited_slabs else ""
            state += f"{origin}; communicators {stats.communicators}"
    elif uses:
        state = "none"
    else:
        state = "not yet: it follows the first step that runs an NCCL collective"
    return [*section("registration", [state]), *section("NCCL uses it", uses)]

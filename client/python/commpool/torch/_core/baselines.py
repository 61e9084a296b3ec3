"""What torch itself would reserve for a trace, by a model of its CUDA caching allocator.

The rules are those of c10/cuda/CUDACachingAllocator.cpp with no limit on splitting, and no shortage
that would make it give segments back. Expandable segments are taken to waste nothing.
"""

import bisect
import collections
import os
import re
from collections.abc import Iterable

from commpool.trace import Event, Trace

_MIB = 1 << 20
_BLOCK = 512  # kMinBlockSize
_SMALL = _MIB  # kSmallSize
_SMALL_SEGMENT = 2 * _MIB  # kSmallBuffer
_MEDIUM = 10 * _MIB  # kMinLargeAlloc
_MEDIUM_SEGMENT = 20 * _MIB  # kLargeBuffer
_LARGE_UNIT = 2 * _MIB  # kRoundLarge


def mem_pool_bytes(trace: Trace) -> int:
    """For a MemPool that holds the same buffers as commpool, and shares with nothing else."""
    return _reserved_bytes(trace.pooled())


def stock_bytes(trace: Trace) -> int:
    """For stock FSDP2, which registers nothing.

    Only streams that do nothing but gather count. The others' memory also serves activations.
    """
    events = list(trace.pooled())
    shared = {event.stream for event in events if event.op == "alloc" and event.kind != "ag_out"}
    own = {event.id for event in events if event.op == "alloc" and event.stream not in shared}
    return _stock_bytes([event for event in events if event.op != "step" and event.id in own])


def side_by_side_bytes(sizes: Iterable[int]) -> int:
    """For tensors that are all alive at once, on a stream of their own."""
    return _stock_bytes([Event("alloc", number, size) for number, size in enumerate(sizes)])


def largest(trace: Trace, kind: str) -> int:
    return max((event.bytes for event in trace.events if event.kind == kind), default=0)


def _stock_bytes(events: list[Event]) -> int:
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if re.search(r"expandable_segments\s*:\s*True", settings):
        return _round_up(Trace(tuple(events)).peak_live_bytes, _MEDIUM_SEGMENT)
    return _reserved_bytes(events)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class _Cache:
    """The small or the large blocks of one stream: best fit, in segments that never go back."""

    def __init__(self) -> None:
        self.reserved = 0
        self._free: list[tuple[int, int, int]] = []  # Size, segment and offset, in order.

    def take(self, size: int) -> tuple[int, int, int]:
        best = bisect.bisect_left(self._free, (size,))
        if best < len(self._free):
            room, segment, offset = self._free.pop(best)
        else:
            large = _MEDIUM_SEGMENT if size < _MEDIUM else _round_up(size, _LARGE_UNIT)
            room, segment, offset = _SMALL_SEGMENT if size <= _SMALL else large, self.reserved, 0
            self.reserved += room
        if room - size <= (0 if size <= _SMALL else _SMALL):
            return room, segment, offset
        bisect.insort(self._free, (room - size, segment, offset + size))
        return size, segment, offset

    def give(self, size: int, segment: int, offset: int) -> None:
        for block in [block for block in self._free if block[1] == segment]:
            length, _, start = block
            if start + length == offset or start == offset + size:
                self._free.remove(block)
                size, offset = size + length, min(start, offset)
        bisect.insort(self._free, (size, segment, offset))


def _reserved_bytes(events: Iterable[Event]) -> int:
    caches: dict[tuple[str, bool], _Cache] = collections.defaultdict(_Cache)
    live = {}
    for event in events:
        if event.op == "alloc" and event.bytes:
            size = _round_up(event.bytes, _BLOCK)
            cache = caches[event.stream, size <= _SMALL]
            live[event.id] = cache, cache.take(size)
        elif event.op == "free" and event.id in live:
            cache, block = live.pop(event.id)
            cache.give(*block)
    return sum(cache.reserved for cache in caches.values())

"""Sends what torch allocates in a block to a region, through MemPools."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool import _native
from commpool.torch._core import backends
from commpool.torch._internals import memory

# Each thread's open blocks on each device, outermost first.
_open: dict[tuple[int, torch.device], list["Blocks"]] = collections.defaultdict(list)
# Those that have MemPools. torch remembers their segments even if the region has been dropped.
_all: set["Blocks"] = set()


class Blocks:
    """One region's MemPools.

    torch never frees a segment of a MemPool that can still be used. So a pool serves later blocks
    only while it has room to offer them, and is then retired.

    torch's NCCL back end registers each segment with each communicator, and NCCL would go on using
    the old memory after a resume. So they are deregistered as soon as possible: when a block ends,
    when a process group is made, and once more before a suspend.
    """

    def __init__(self, region: commpool.Region, device: torch.device) -> None:
        self._region = region
        self._device = device
        self._current: dict[int, torch.cuda.MemPool] = {}  # By thread.
        self._retired: list[torch.cuda.MemPool] = []
        self._routes: dict[int, Any] = {}  # By thread: the use_mem_pool that is in force.

    def is_open(self) -> bool:
        return any(self in stack for stack in list(_open.values()))

    def enter(self) -> None:
        thread = threading.get_ident()
        if thread not in self._current:
            functions = _native.region_allocator(self._region._handle)
            self._current[thread] = memory.new_mem_pool(self._device, *functions)
            memory.around_new_groups(_while_making_a_group)
            _all.add(self)
        # Releases differ in which of two pools wins, and none lets one be entered twice.
        if stack := _open[thread, self._device]:
            stack[-1]._stop(thread)
        stack.append(self)
        self._start(thread)

    def exit(self) -> None:
        thread = threading.get_ident()
        stack = _open[thread, self._device]
        if not stack or stack[-1] is not self:
            raise commpool.FailedPrecondition(
                "a region's block must end on the thread that began it, and inner blocks first"
            )
        stack.pop()._stop(thread)
        if stack:
            stack[-1]._start(thread)

    def _start(self, thread: int) -> None:
        self._routes[thread] = torch.cuda.use_mem_pool(self._current[thread], self._device)
        self._routes[thread].__enter__()

    def _stop(self, thread: int) -> None:
        self._routes.pop(thread).__exit__(None, None, None)

    def trim(self, *, for_good: bool = False) -> None:
        """Have torch give the region its empty segments. ``for_good`` retires every pool."""
        if self not in _all or self.is_open() or torch.cuda.is_current_stream_capturing():
            return
        for thread, pool in list(self._current.items()):
            segments = memory.segments_of(pool)
            size, used = sum(size for size, _ in segments), sum(used for _, used in segments)
            spent = size and 8 * used >= 7 * size
            if for_good or spent or any(not used for _, used in segments):
                memory.retire(self._device, self._current.pop(thread))
                self._retired.append(pool)
        left = {pool: memory.segments_of(pool) for pool in self._retired}
        self._retired = [pool for pool, segments in left.items() if segments]
        if any(not used for segments in left.values() for _, used in segments):
            torch.cuda.empty_cache()
        if not self._retired and not self._current:
            _all.discard(self)

    def deregister(self, groups: Iterable[object] | None = None) -> None:
        """From every process group's communicator, or those of ``groups``."""
        if self not in _all:
            return
        found = list(self._registering(memory.all_groups() if groups is None else groups))
        if found:
            torch.cuda.synchronize(self._device)
        for backend in found:
            for pool in [*self._current.values(), *self._retired]:
                # It deregisters only a pool that it was asked to register.
                with contextlib.suppress(dist.DistBackendError):  # It has no communicator yet.
                    backend.register_mem_pool(pool)
                    backend.deregister_mem_pool(pool)

    def _registering(self, groups: Iterable[object]) -> Iterator[Any]:
        for group in groups:
            if not isinstance(group, dist.ProcessGroup):  # This rank is not in it.
                continue
            try:
                backend = backends.backend(group, self._device)
            except RuntimeError:  # It has none for GPUs.
                continue
            here = group.bound_device_id in (None, self._device)
            if (
                here
                and memory.registers_unasked(backend)
                and not backends.has_failed(group, self._device)
            ):
                yield backend


def segment_bytes(device: torch.device) -> int:
    """How much of what torch counts as reserved on a GPU is in regions."""
    return sum(b._region.stats().segment_bytes for b in list(_all) if b._device == device)


@contextlib.contextmanager
def _while_making_a_group(made: list[object]) -> Iterator[None]:
    """NCCL refuses to register addresses with nothing behind them, which would fail the group."""
    with contextlib.ExitStack() as covers:
        for blocks in list(_all):
            if blocks._region.suspended:
                covers.callback(_native.region_cover, blocks._region._handle, False)
                _native.region_cover(blocks._region._handle, True)
        yield
        for blocks in list(_all):
            blocks.deregister(made)

"""Sends what torch allocates in a block to a region, through MemPools."""

import array
import collections
import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool import _native
from commpool._wrapper import handle_of
from commpool.torch._core import backends, graphs
from commpool.torch._internals import memory
from commpool.torch._turns import sweeper

# Asking torch for its segments takes at most this part of the time, and is not done more often.
_SHARE_OF_LOOKING, _LOOK_SECONDS = 0.002, 0.3

# Each thread's open blocks on each device, outermost first.
_open: dict[tuple[int, torch.device], list["Blocks"]] = collections.defaultdict(list)
# Those that have MemPools. torch remembers their segments even if the region has been dropped.
_all: set["Blocks"] = set()
# Guards their lists of pools, which the sweeper changes too.
_lock = threading.RLock()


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
        self._abandoned = False
        self._trimmed_at = self._deregistered_at = 0  # The bytes in its segments, at those times.
        self._next_look = 0.0
        if device.type == "cuda":
            sweeper.watch(self)

    def is_open(self) -> bool:
        return any(self in stack for stack in list(_open.values()))

    def enter(self, *, may_compute: bool) -> None:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise commpool.Unsupported(
                f"a region cannot take tensors from torch's {backend} allocator: take `backend` "
                "out of PYTORCH_CUDA_ALLOC_CONF, or make them with the region's empty()"
            )
        with _lock:
            self._enter(threading.get_ident(), may_compute)

    def _enter(self, thread: int, may_compute: bool) -> None:
        if may_compute and not any(_open.values()):
            torch.cuda.empty_cache()  # Inside a block torch cannot free it to make room.
        if thread not in self._current:
            functions = _native.region_allocator(handle_of(self._region))
            self._current[thread] = memory.new_mem_pool(self._device, *functions)
            memory.around_new_groups(_while_making_a_group)
            _all.add(self)
        # Releases differ in which of two pools wins, and none lets one be entered twice.
        if stack := _open[thread, self._device]:
            stack[-1]._stop(thread)
        try:
            if may_compute:
                _make_workspaces(
                    threading.current_thread(), torch.cuda.current_stream(self._device)
                )
            stack.append(self)
        finally:
            if stack:
                stack[-1]._start(thread)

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

    def abandon(self) -> None:
        """There will be no more blocks, and nobody to call ``trim``, so the sweeper does."""
        self._abandoned = True

    def tidy(self) -> None:
        """After a block. A trim looks at every segment, so it waits until there are some more."""
        size = self._region.stats().segment_bytes
        if size != self._deregistered_at:
            self.deregister(pools=list(self._current.values()))
        if size > self._trimmed_at + self._trimmed_at // 8:
            self.trim()
        self._deregistered_at = self._region.stats().segment_bytes

    def prepare_to_suspend(self) -> None:
        if self not in _all:
            return
        self.trim()
        self.deregister()
        with _lock:
            free = [block for pool in self._pools() for block in memory.free_blocks(pool)]
        spans = array.array("Q", (number for block in free for number in block))
        _native.region_skip(handle_of(self._region), spans.tobytes())

    def _pools(self) -> list[torch.cuda.MemPool]:
        return [*self._current.values(), *self._retired]

    def trim(self) -> None:
        """Have torch give the region its empty segments, and the region give back its chunks."""
        if self._device.type != "cuda":
            return
        with graphs.none_beginning() as capturing:
            # Either waits for the whole GPU, which would break another thread's capture.
            if capturing or torch.cuda.is_current_stream_capturing():
                return
            with _lock:
                if self in _all and not self.is_open():
                    self._trim()
                    self._trimmed_at = self._region.stats().segment_bytes
            if self._region.stats().unused_bytes:
                _native.region_trim(handle_of(self._region))

    def sweep(self) -> bool:
        """Returns whether there will never be more to do."""
        if self._region.stats().unused_bytes or self._has_empty_segments():
            with graphs.none_beginning() as capturing:
                if capturing:
                    return False
                torch.cuda.set_device(self._device)
                torch.cuda.synchronize()  # Here it keeps no other thread from allocating.
            self.trim()
        if self._abandoned:
            self._region.close()
        return self._abandoned and self not in _all and not self._region.stats().size_bytes

    def _has_empty_segments(self) -> bool:
        """torch only caches a segment when its last tensor dies, and tells nobody."""
        if self not in _all or self.is_open() or time.monotonic() < self._next_look:
            return False
        start = time.thread_time()
        with _lock:
            used = [used for pool in self._pools() for _, used in memory.segments_of(pool)]
        now = time.monotonic()
        self._next_look = now + max((time.thread_time() - start) / _SHARE_OF_LOOKING, _LOOK_SECONDS)
        return not all(used) or (self._abandoned and (bool(self._current) or not used))

    def _trim(self) -> None:
        for thread, pool in list(self._current.items()):
            segments = memory.segments_of(pool)
            size, used = sum(size for size, _ in segments), sum(used for _, used in segments)
            spent = size and 8 * used >= 7 * size
            if self._abandoned or spent or any(not used for _, used in segments):
                memory.retire(self._device, self._current.pop(thread))
                self._retired.append(pool)
        left = {pool: memory.segments_of(pool) for pool in self._retired}
        self._retired = [pool for pool, segments in left.items() if segments]
        if any(not used for segments in left.values() for _, used in segments):
            torch.cuda.empty_cache()
            self._retired = [pool for pool in self._retired if memory.segments_of(pool)]
        if not self._retired and not self._current:
            _all.discard(self)

    def deregister(
        self, groups: Iterable[object] | None = None, pools: list[torch.cuda.MemPool] | None = None
    ) -> None:
        """All its pools from every process group's communicator, unless only some are named."""
        if self not in _all:
            return
        found = list(self._registering(memory.all_groups() if groups is None else groups))
        if found:
            torch.cuda.synchronize(self._device)
        for backend in found:
            for pool in self._pools() if pools is None else pools:
                # It deregisters only a pool that it was asked to register, and raises if it has no
                # communicator yet.
                with _lock, contextlib.suppress(dist.DistBackendError):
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


@functools.lru_cache(maxsize=256)
def _make_workspaces(_thread: threading.Thread, stream: torch.cuda.Stream) -> None:
    """torch makes a workspace for cuBLAS, and one for cuBLASLt, at the first product on each thread
    and stream, and keeps them. In a region they would be gone for every later product."""
    square = torch.zeros(16, 16, dtype=torch.float16, device=stream.device)
    torch.addmm(square[0], square, square @ square)


@contextlib.contextmanager
def _outside_this_threads_blocks() -> Iterator[None]:
    """A graph's memory is in a pool of its own. What torch makes at its first capture, and keeps
    for all later ones, must not be in a region either."""
    thread = threading.get_ident()
    innermost = [
        stack[-1] for (owner, _), stack in list(_open.items()) if owner == thread and stack
    ]
    if innermost:
        warnings.warn(
            "commpool: a CUDA graph's memory stays outside the region of the block that it is "
            "captured in, and is not freed by a suspend",
            RuntimeWarning,
            stacklevel=6,
        )
    with contextlib.ExitStack() as afterwards:
        for blocks in innermost:
            blocks._stop(thread)
            afterwards.callback(blocks._start, thread)
        yield


graphs.around_capture.append(_outside_this_threads_blocks)


@contextlib.contextmanager
def _while_making_a_group(made: list[object]) -> Iterator[None]:
    """NCCL refuses to register addresses with nothing behind them, which would fail the group."""
    with _lock, contextlib.ExitStack() as covers:
        for blocks in list(_all):
            if blocks._region.suspended:
                covers.callback(_native.region_cover, handle_of(blocks._region), False)
                _native.region_cover(handle_of(blocks._region), True)
        yield
        for blocks in list(_all):
            blocks.deregister(made)

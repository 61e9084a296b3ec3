"""Taking turns with a GPU."""

import contextlib
import functools
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

import commpool
from commpool._claim import HELD
from commpool._sizes import Size, to_bytes
from commpool._stats import format_bytes
from commpool._turn import Taken, is_held, release_turn, resize_turn, take_turn
from commpool.torch._core.full import as_torch_would, empty_cache
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._core.sessions import Directory
from commpool.torch._internals import memory
from commpool.torch._turns import blocks
from commpool.torch._turns.region import Region, as_part, default_device, shared_session
from commpool.torch._turns.size import WHOLE_POOL, AutoSize, bytes_of, peak_between

# A process is warned if what it keeps without a lease is above a tenth of its turn, within these.
_LEAST_WORTH_A_WARNING, _MOST_WITHOUT_A_WARNING = 32 << 20, 512 << 20


def _claimed(gpu: torch.device) -> int:
    return sum(size for where, size in list(HELD.values()) if where == str(gpu))


class Turn:
    """All the memory that a job needs in order to run, taken and released as a whole.

    Making a turn changes nothing. Its parts can still be suspended and resumed one by one. With a
    ``Pool`` among them, or a ``process_group``, every rank makes the turn and calls ``take`` and
    ``release`` at the same point, and all get it or none does.

    Args:
        parts: Regions and pools.
        size: All the room that it needs, its parts included: bytes, ``"60GiB"``, or ``"70%"`` of
            the card. With ``"auto"`` it has the whole pool at first, and then its measured peak.
        extra: In place of ``size``, the room for what torch allocates besides the parts.
        lazy: A release copies nothing. The regions' bytes stay until another process of commpool's
            needs the room, and only as many leave as that lacks.
        priority: A higher one goes earlier in the queue. It never takes memory that is in use.
        process_group: The ranks that take the turn together. By default those of the first pool.
        device: Where ``size`` or ``extra`` is. By default on the parts' first GPU.
        job: The job's label in commpoolctl. By default $COMMPOOL_JOB.
        dir: The daemon's directory. By default that of the first part.
    """

    def __init__(
        self,
        *parts: Region | Pool,
        size: Size = 0,
        extra: Size = 0,
        lazy: bool = False,
        priority: int = 0,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        job: str | None = None,
        dir: Directory = None,
    ) -> None:
        for part in parts:
            if not isinstance(part, Region | Pool):
                raise commpool.InvalidArgument(
                    f"a turn is made of regions and pools, not of {type(part).__name__}"
                )
        devices = sorted((part.device for part in parts), key=lambda each: each.type == "cpu")
        self.device = default_device(device or next(iter(devices), None))
        self._gpus = {each for each in (self.device, *devices) if each.type == "cuda"}
        self._extra = to_bytes(extra)
        self._size = bytes_of(size, self.device)
        self._lends_at_first = lazy
        self._auto = AutoSize() if self._size == WHOLE_POOL else None
        self._at_take = memory.Reserved(0, 0, 0)
        self._regions = [as_part(part) for part in parts if isinstance(part, Region)]
        self._pools = [core_of(part) for part in parts if isinstance(part, Pool)]
        if parts and not dir:
            dir = (self._pools if isinstance(parts[0], Pool) else self._regions)[0].dir
        self._own_pool = None
        if process_group is not None:  # It holds nothing, and is only where the ranks meet.
            own = Pool(process_group, self.device, registration="none", job=job, dir=dir)
            self._own_pool = core_of(own)
            self._pools.insert(0, self._own_pool)
        self._session = shared_session(dir)
        self._turn = self._session.turn(
            *(part.home.region for part in self._regions),
            *(pool.group for pool in self._pools),
            extra=self._extra,
            size=self._size,
            lazy=lazy,
            device=self.device,
            priority=priority,
            job=job,
        )

    def take(self, timeout: float | None = None) -> Taken["Turn"]:
        """Wait up to ``timeout`` seconds for room, resume the parts and claim the extra room.

        If it raises, the parts are as they were. As a context manager it releases the turn on the
        way out. After an exception it does not wait for the other ranks, so a pool of several ranks
        keeps its memory until the next ``release``. A block inside another leaves the turn held.
        The timeout may be ``math.inf``.
        """
        for pool in self._pools:
            pool.prepare_to_resume(None)
        around = functools.partial(self._arrive, timeout=timeout)
        release = functools.partial(self._release, timeout=timeout)
        return take_turn(self._turn, self, around, release, timeout)

    def _arrive(self, take: Callable[[], None], timeout: float | None) -> None:
        was_held = is_held(self._turn)
        lends = self._lends_at_first and bool(timeout)
        lent = [part for part in self._regions if lends and not part.home.region.suspended]
        with contextlib.ExitStack() as all_regions:
            for part in self._regions:
                all_regions.enter_context(part.leaving() if part in lent else part.arriving())
            if lends:
                empty_cache()
            try:
                with as_torch_would(self.device):
                    take()
            except BaseException:
                for part in lent:
                    with contextlib.suppress(commpool.Error):  # Another has the room.
                        part.home.region.resume()
                raise
        self._lends_at_first = False
        if self._size and not was_held and self.device.type == "cuda":
            self._at_take = memory.reserved(self.device)
            if self._auto:
                self._auto.begin(self._bytes_of_parts(self.device))

    def release(self, timeout: float | None = None) -> None:
        """Suspend every part, empty torch's cache, and give up the extra room.

        It waits up to ``timeout`` seconds for room on the host. If any rank finds none, nothing
        changes on any. It warns if torch then still has much of the GPU that nothing has leased.
        """
        self._release(False, timeout)

    def _release(self, alone: bool, timeout: float | None) -> None:
        for pool in self._pools:
            if not alone or pool.place[1] == 1:
                pool.prepare_to_suspend()
        measures = self._size and is_held(self._turn)
        outside = self._peak_outside() if measures else 0
        with contextlib.ExitStack() as all_regions:
            for part in self._regions:
                all_regions.enter_context(part.leaving())
            empty_cache()
            release_turn(self._turn, alone, timeout)
        if measures:
            self._note_peak(self._bytes_of_parts(self.device), outside, failed=alone)
        for gpu in self._gpus:
            self._warn_of_unleased_memory(gpu)

    def _bytes_of_parts(self, device: torch.device) -> int:
        regions = (part.home.region.nbytes for part in self._regions if part.home.device == device)
        pools = (pool.group.stats() for pool in self._pools if pool.device == device)
        return sum(regions) + sum(each.reserved_bytes + each.suspended_bytes for each in pools)

    def _peak_outside(self) -> int:
        """Of what torch has had in this turn outside any region, and under no claim."""
        if self.device.type != "cuda":
            return 0
        peak = peak_between(self._at_take, memory.reserved(self.device))
        return max(peak - blocks.segment_bytes(self.device) - _claimed(self.device), 0)

    def _note_peak(self, parts: int, outside: int, failed: bool) -> None:
        peak = parts + outside
        if self._auto:
            resize_turn(self._turn, self._auto.after(parts, outside, failed))
        elif peak > self._size + max(self._size // 100, 2 << 20):
            warnings.warn(
                f"commpool: this turn has a size of {format_bytes(self._size)}, but used "
                f"{format_bytes(peak)} of {self.device} at its peak. Another process may then find "
                'the GPU full. Raise its size, or pass size="auto".',
                RuntimeWarning,
                stacklevel=4,
            )

    def _warn_of_unleased_memory(self, gpu: torch.device) -> None:
        held = memory.reserved(gpu).now - blocks.segment_bytes(gpu)
        if held <= _LEAST_WORTH_A_WARNING:
            return
        leased, turn = _claimed(gpu), self._extra + self._bytes_of_parts(gpu)
        if held - leased > min(max(turn // 10, _LEAST_WORTH_A_WARNING), _MOST_WITHOUT_A_WARNING):
            warnings.warn(
                f"commpool: the turn is released, but torch still holds {format_bytes(held)} of "
                f"{gpu} outside any region, and this process has leased {format_bytes(leased)} for "
                "that. The next process may find the GPU full. Drop those tensors, adopt them into "
                "a region, or hold a claim for them.",
                RuntimeWarning,
                stacklevel=4,
            )

    @property
    def wanted(self) -> bool:
        """Whether another process is waiting for room that this one has, or an operator wants it.

        Each rank answers for its own device, so agree on it before acting on it.
        """
        return self._turn.wanted

    def close(self) -> None:
        """End its wait, and give up the extra room. The parts stay as they are."""
        self._turn.close()
        if self._own_pool is not None:
            self._own_pool.close(deregister=False)

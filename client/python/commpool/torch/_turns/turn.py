"""Taking turns with a GPU."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist

import commpool
from commpool._claim import HELD
from commpool._sizes import Size, to_bytes
from commpool._stats import format_bytes
from commpool._turn import Taken, release_turn
from commpool.torch._core.full import as_torch_would, empty_cache
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._core.sessions import Directory
from commpool.torch._turns import blocks
from commpool.torch._turns.region import Region, as_part, default_device, shared_session

# A process is warned if what it keeps without a lease is above a tenth of its turn, within these.
_LEAST_WORTH_A_WARNING, _MOST_WITHOUT_A_WARNING = 32 << 20, 512 << 20


class Turn:
    """All the memory that a job needs in order to run, taken and released as a whole.

    Making a turn changes nothing. Its parts can still be suspended and resumed one by one. With a
    ``Pool`` among them, or a ``process_group``, every rank makes the turn and calls ``take`` and
    ``release`` at the same point, and all get it or none does.

    Args:
        parts: Regions and pools.
        extra: Room to claim while the turn is held, for what torch allocates besides.
        priority: A higher one goes earlier in the queue. It never takes memory that is in use.
        process_group: The ranks that take the turn together. By default those of the first pool.
        device: Where ``extra`` is. By default on the first GPU among the parts' devices.
        job: The job's label in commpoolctl. By default $COMMPOOL_JOB.
        dir: The daemon's directory. By default that of the first part.
    """

    def __init__(
        self,
        *parts: Region | Pool,
        extra: Size = 0,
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
            *(part.region for part in self._regions),
            *(pool.group for pool in self._pools),
            extra=self._extra,
            device=self.device,
            priority=priority,
            job=job,
        )

    def take(self, timeout: float | None = None) -> Taken["Turn"]:
        """Wait up to ``timeout`` seconds for room, resume the parts and claim the extra room.

        If it raises, the parts are as they were. As a context manager it releases the turn on the
        way out. After an exception it does not wait for the other ranks, so a pool of several ranks
        keeps its memory until the next ``release``.
        """
        for pool in self._pools:
            pool.prepare_to_resume(None)
        with self._switching(), as_torch_would(self.device):
            self._turn.take(timeout)
        return Taken(self, functools.partial(self._release, timeout=timeout))

    def release(self, timeout: float | None = None) -> None:
        """Suspend every part, empty torch's cache, and give up the extra room.

        It waits up to ``timeout`` seconds for room on the host. If any rank finds none, nothing
        changes on any. It warns if torch then still has much of the GPU that nothing has leased.
        """
        self._release(False, timeout)

    def _release(self, alone: bool, timeout: float | None) -> None:
        for region in self._regions:
            region.prepare_to_suspend()
        for pool in self._pools:
            if not alone or pool.place[1] == 1:
                pool.prepare_to_suspend()
        empty_cache()
        with self._switching():
            release_turn(self._turn, alone, timeout)
        for gpu in self._gpus:
            self._warn_of_unleased_memory(gpu)

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        with contextlib.ExitStack() as all_regions:
            for region in self._regions:
                all_regions.enter_context(region.switching())
            yield

    def _warn_of_unleased_memory(self, gpu: torch.device) -> None:
        held = torch.cuda.memory_reserved(gpu) - blocks.segment_bytes(gpu)
        leased = sum(size for where, size in list(HELD.values()) if where == str(gpu))
        turn = self._extra + sum(r.region.nbytes for r in self._regions if r.device == gpu)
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
        """Whether another process is waiting for room that this one has.

        Each rank answers for its own device, so agree on it before acting on it.
        """
        return self._turn.wanted

    def close(self) -> None:
        """End its wait, and give up the extra room. The parts stay as they are."""
        self._turn.close()
        if self._own_pool is not None:
            self._own_pool.close(deregister=False)

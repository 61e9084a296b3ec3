"""An inference engine's GPU memory, as regions and one turn."""

import os

import torch
import torch.distributed as dist

import commpool
from commpool._stats import format_bytes
from commpool.torch._engines.integrity import Integrity
from commpool.torch._engines.parameters import Parameters
from commpool.torch._engines.turn import EngineTurn, wait_for_those_leaving
from commpool.torch._internals.memory import live_blocks
from commpool.torch._turns.region import Region

_STEP = 0.01  # Of the card.


class EngineMemory:
    """Begins with the turn, since an engine measures the free memory as it starts.

    The first stage of waking takes the whole turn. If it took room for the weights alone, two
    engines could each hold theirs, and wait for ever for room for a cache. The exception
    is ``wake_the_weights``, whose room is only lent while it waits for the rest.

    Args:
        fraction: Of the card. With ``extra`` bytes more, it is the size of the turn.
        ranks: Those that get the turn together. All of them make each call.
        may_shrink: Nobody chose the fraction, so it is lowered to what the pool allows.
        lazy: The other side is commpool's too, so only what that lacks room for has to leave.
    """

    def __init__(
        self,
        engine: str,
        device: torch.device,
        fraction: float,
        ranks: dist.ProcessGroup,
        extra: int = 0,
        may_shrink: bool = False,
        lazy: bool = False,
    ) -> None:
        job = os.environ.get("COMMPOOL_JOB") or engine
        self.fraction = fraction
        self.integrity = Integrity(ranks)
        self.weights = Region("weights", device, job=job)
        self.runtime = Region("runtime", device, job=job)
        self.cache = Region("kv_cache", device, keep=False, job=job)
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._ranks, self._job = ranks, job
        self._for_a_load: EngineTurn | None = None
        card = torch.cuda.get_device_properties(device).total_memory
        while True:
            size = int(self.fraction * card) + extra
            self._turn = EngineTurn(
                self.weights, self.runtime, self.cache, size=size, ranks=ranks, job=job, lazy=lazy
            )
            try:
                self._turn.take()
                break
            except commpool.OutOfMemory as error:
                self._turn.close()
                if not may_shrink or self.fraction <= _STEP:
                    raise commpool.OutOfMemory(
                        f"{engine} is set to use {self.fraction:g} of {device}, and needs "
                        f"{format_bytes(size)}. Lower that, or raise the pool's limit: {error}"
                    ) from None
                self.fraction = round(self.fraction - _STEP, 2)
        wait_for_those_leaving(device, job)

    @property
    def awake(self) -> bool:
        """Whether the weights are on the GPU."""
        return self._turn.held or bool(self._for_a_load and self._for_a_load.held)

    def wake(self) -> None:
        """Wait for the turn. If it raises, every rank is asleep."""
        if not self._turn.held:
            self._end_the_load()
            self._turn.take()
            self._put_back()
            self.integrity.watch()
            torch.cuda.synchronize(self.weights.device)

    def wake_the_weights(self, scratch: int, timeout: float) -> None:
        """Leaves the cache's room to a version on the GPU. ``scratch`` is what a loader needs."""
        if not self.awake:
            self._for_a_load = self._for_a_load or EngineTurn(
                self.weights,
                self.runtime,
                extra=scratch,
                ranks=self._ranks,
                job=self._job,
                lazy=True,
            )
            self._for_a_load.take(timeout)
            self._put_back()

    def _end_the_load(self) -> None:
        if self._for_a_load and self._for_a_load.held:
            self.integrity.look_away()
            self._for_a_load.release()

    def _put_back(self) -> None:
        for block, copy in self._saved:
            block.copy_(copy)
        self._saved = []

    def sleep(self, drop: Parameters | None = None) -> None:
        """Release the turn. ``drop`` will be loaded again, and so need not be copied."""
        if self.awake:
            self.integrity.look_away()
        if drop and not self.weights.suspended:
            # The rest of the region is buffers, tables, adapters and any draft model.
            addresses = {each.untyped_storage().data_ptr() for each in drop.values()}
            torch.cuda.synchronize(self.weights.device)
            stats = self.weights.stats()
            span = range(stats.base, stats.base + stats.address_bytes)
            blocks = live_blocks(self.weights.device, span)
            self._saved = [
                (each, each.cpu()) for each in blocks if each.data_ptr() not in addresses
            ]
            self.weights.suspend(keep=False)
            self.integrity.lose(drop, "they were dropped when the engine went to sleep")
        try:
            self._end_the_load()
            self._turn.release()
        finally:
            if self.awake:
                self.integrity.watch()

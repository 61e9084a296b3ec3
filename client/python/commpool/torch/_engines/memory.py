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
    engines could each hold theirs, and wait for ever for room for a cache.

    Args:
        fraction: Of the card. With ``extra`` bytes more, it is the size of the turn.
        ranks: Those that get the turn together. All of them make each call.
        may_shrink: Nobody chose the fraction, so it is lowered to what the pool allows.
    """

    def __init__(
        self,
        engine: str,
        device: torch.device,
        fraction: float,
        ranks: dist.ProcessGroup,
        extra: int = 0,
        may_shrink: bool = False,
    ) -> None:
        job = os.environ.get("COMMPOOL_JOB") or engine
        self.fraction = fraction
        self.integrity = Integrity(ranks)
        self.weights = Region("weights", device, job=job)
        self.runtime = Region("runtime", device, job=job)
        self.cache = Region("kv_cache", device, keep=False, job=job)
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        card = torch.cuda.get_device_properties(device).total_memory
        while True:
            size = int(self.fraction * card) + extra
            self._turn = EngineTurn(
                self.weights, self.runtime, self.cache, size=size, ranks=ranks, job=job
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
        return self._turn.held

    def wake(self) -> None:
        """Wait for the turn. If it raises, every rank is still asleep."""
        if self.awake:
            return
        self._turn.take()
        for block, copy in self._saved:
            block.copy_(copy)
        self._saved = []
        self.integrity.watch()
        torch.cuda.synchronize(self.weights.device)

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
            self._turn.release()
        finally:
            if self.awake:
                self.integrity.watch()

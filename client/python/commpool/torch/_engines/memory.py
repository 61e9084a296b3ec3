"""An inference engine's GPU memory, as regions and one turn."""

import os
from collections.abc import Collection

import torch
import torch.distributed as dist

import commpool
from commpool._stats import format_bytes
from commpool.torch._engines.turn import EngineTurn
from commpool.torch._internals.memory import live_blocks
from commpool.torch._turns.region import Region


class EngineMemory:
    """Begins with the turn, since an engine measures the free memory as it starts.

    The first stage of waking takes the whole turn. If it took room for the weights alone, two
    engines could each hold theirs, and wait for ever for room for a cache.

    Args:
        fraction: Of the card. With ``extra`` bytes more, it is the size of the turn.
        ranks: Those that get the turn together. All of them make each call.
    """

    def __init__(
        self,
        engine: str,
        device: torch.device,
        fraction: float,
        ranks: dist.ProcessGroup,
        extra: int = 0,
    ) -> None:
        job = os.environ.get("COMMPOOL_JOB") or engine
        size = int(fraction * torch.cuda.get_device_properties(device).total_memory) + extra
        self.weights = Region("weights", device, job=job)
        self.runtime = Region("runtime", device, job=job)
        self.cache = Region("kv_cache", device, keep=False, job=job)
        self._turn = EngineTurn(
            self.weights, self.runtime, self.cache, size=size, ranks=ranks, job=job
        )
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            self.wake()
        except commpool.OutOfMemory as error:
            raise commpool.OutOfMemory(
                f"{engine} is set to use {fraction:g} of {device}, and needs {format_bytes(size)}. "
                f"Lower that, or raise the pool's limit: {error}"
            ) from None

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
        torch.cuda.synchronize(self.weights.device)

    def sleep(self, drop: Collection[int] = ()) -> None:
        """Release the turn. ``drop`` has the addresses of storages that will be loaded again."""
        if drop and not self.weights.suspended:
            # The rest of the region is little: buffers, tables and the like.
            torch.cuda.synchronize(self.weights.device)
            stats = self.weights.stats()
            addresses = range(stats.base, stats.base + stats.address_bytes)
            blocks = live_blocks(self.weights.device, addresses)
            self._saved = [(block, block.cpu()) for block in blocks if block.data_ptr() not in drop]
            self.weights.suspend(keep=False)
        self._turn.release()


def parameter_addresses(model: torch.nn.Module) -> set[int]:
    return {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

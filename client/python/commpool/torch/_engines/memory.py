"""An inference engine's GPU memory, as regions and one turn."""

import math
import os
from collections.abc import Collection

import torch
import torch.distributed as dist

import commpool
from commpool._stats import format_bytes
from commpool.torch._internals.memory import live_blocks
from commpool.torch._turns.region import Region
from commpool.torch._turns.turn import Turn

_DEFAULT_TIMEOUT = 1800.0  # The other side's turn may be a whole training step.


def turn_timeout() -> float:
    text = os.environ.get("COMMPOOL_TURN_TIMEOUT") or _DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise commpool.InvalidArgument(
            f"COMMPOOL_TURN_TIMEOUT is a number of seconds, not {text!r}"
        )
    return seconds


class EngineMemory:
    """Begins with the turn, since an engine measures the free memory as it starts.

    The first stage of waking takes the whole turn. If it took room for the weights alone, two
    engines could each hold theirs, and wait for ever for room for a cache.

    Args:
        fraction: Of the card, which is the size of the turn unless the regions outgrow it.
        ranks: Those that get the turn together. All of them make each call.
    """

    def __init__(
        self, engine: str, device: torch.device, fraction: float, ranks: dist.ProcessGroup
    ) -> None:
        self._job = os.environ.get("COMMPOOL_JOB") or engine
        self._ranks = ranks if ranks.size() > 1 else None
        self._share = int(fraction * torch.cuda.get_device_properties(device).total_memory)
        self.weights = Region("weights", device, job=self._job)
        self.runtime = Region("runtime", device, job=self._job)
        self.cache = Region("kv_cache", device, keep=False, job=self._job)
        self._regions = self.weights, self.runtime, self.cache
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._turn = self._new_turn()
        self._has_slept = False
        self.awake = False
        try:
            self.wake()
        except commpool.OutOfMemory as error:
            raise commpool.OutOfMemory(
                f"{engine} is set to use {fraction:g} of {device}, or {format_bytes(self._share)}. "
                f"Give it less, or the pool more: {error}"
            ) from None

    def wake(self) -> None:
        """Wait for the turn. If it raises, every rank is still asleep."""
        if self.awake:
            return
        self._turn.take(turn_timeout())
        for block, copy in self._saved:
            block.copy_(copy)
        self._saved = []
        torch.cuda.synchronize(self.weights.device)
        self.awake = True

    def sleep(self, drop: Collection[int] = ()) -> None:
        """Release the turn. ``drop`` has the addresses of storages that will be loaded again."""
        if drop and not self.weights.suspended:
            # The rest of the region is little: buffers, tables and the like.
            torch.cuda.synchronize(self.weights.device)
            blocks = live_blocks(self.weights.device, self.weights._addresses)
            self._saved = [(block, block.cpu()) for block in blocks if block.data_ptr() not in drop]
            self.weights.suspend(keep=False)
        try:
            self._turn.release(turn_timeout())
        finally:
            self.awake = not any(region.suspended for region in self._regions)
        if not self._has_slept:  # The regions have grown into the first turn's extra room.
            self._has_slept = True
            self._turn.close()
            self._turn = self._new_turn()

    def _new_turn(self) -> Turn:
        extra = max(self._share - sum(region.nbytes for region in self._regions), 0)
        return Turn(*self._regions, extra=extra, process_group=self._ranks, job=self._job)

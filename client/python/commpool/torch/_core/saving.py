"""How much memory an FSDP2 model takes with commpool, beside what it would take without.

torch never gives one stream's cached memory to another. Stock FSDP2 has three such caches: for its
gathers, for the sharded gradients, and for all that the model computes. With commpool the pool
takes the place of the first, and the gradients move into the third, which may grow for them.
"""

import torch

from commpool.torch import _internals
from commpool.torch._core import baselines
from commpool.trace import Trace


class Saving:
    """Follows the first steps. A rehearsal has no device, and takes activations to be large."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._gradients: dict[_internals.fsdp.Unit, int] = {}  # The bytes that have moved.
        self._held = 0  # Of those, the most that a forward pass has found alive.
        self._state: int | None = None  # What else was allocated as this step began.
        # What torch had reserved beyond that state: before any gradient, and after the last step.
        self._for_activations = self._for_all = 0
        self._largest_gap = 0  # A flat input that fits here would have cost stock FSDP2 nothing.

    def before_gather(self) -> None:
        if _internals.ddp.in_backward() or (self._state is not None and self._device):
            return
        held = sum(size for unit, size in self._gradients.items() if unit.has_gradients)
        self._held = max(self._held, held)
        if self._device:
            self._state = torch.cuda.memory_allocated(self._device) - held

    def before_gradients(self, unit: _internals.fsdp.Unit, size: int) -> None:
        """Call it before a unit's sharded gradients are allocated on the model's stream."""
        if self._device and not self._gradients:
            self._for_activations = self._reserved()
            self._largest_gap = _internals.memory.largest_cached_block(self._device)
        self._gradients[unit] = size

    def end_step(self) -> None:
        if self._state is not None and self._gradients:
            self._for_all = self._reserved()
        self._state = None

    def _reserved(self) -> int:
        return torch.cuda.memory_reserved(self._device) - (self._state or 0) if self._device else 0

    def by_gradients(self, trace: Trace) -> int:
        """What torch reserves less for gradients, flat inputs and all that the model computes.

        ``trace`` has the buffers that stock FSDP2 would have asked for.
        """
        moved = sum(self._gradients.values())
        growth = self._held
        if self._device:
            flat, ours = baselines.largest(trace, "rs_in"), self._for_all
            stock = min(self._for_activations, ours) + (flat if flat > self._largest_gap else 0)
            growth = ours - max(stock, ours - moved)
        return baselines.side_by_side_bytes(self._gradients.values()) - growth

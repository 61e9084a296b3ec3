"""What the hooks on one FSDP2 model's units share, and their part of the report."""

import weakref
from typing import Any

import torch
from torch import nn

from commpool._stats import format_bytes
from commpool.torch import _internals
from commpool.torch._core import baselines, report
from commpool.torch._core.journal import FirstSteps
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._core.saving import Saving
from commpool.torch._core.splits import Splits
from commpool.torch._core.steps import Steps


class Hooks:
    def __init__(
        self, model: nn.Module, units: list[_internals.fsdp.Unit], pool: Pool, split: bool
    ) -> None:
        self.pool = pool
        self.core = core_of(pool)
        self._on_gpu = pool.device.type == "cuda"
        stream = self.core.current_stream or (lambda: id(torch.cpu.current_stream()))
        self.journal = FirstSteps(lambda: str(stream()))
        """The buffers that stock FSDP2 would have asked for."""
        self.saving = Saving(pool.device if self._on_gpu else None)
        self.splits = Splits(units, split)
        self.guards: list[weakref.finalize[Any, Any]] = []
        """Needless once a backward pass has ended, since FSDP2 has then waited for its streams."""
        self.steps = Steps(model, self._end_step, self._end_backward)

    def _end_backward(self) -> None:
        while self.guards:
            self.guards.pop().detach()

    def _end_step(self) -> None:
        # The requests are all that the ranks are sure to share. A pass that made none ran no
        # collective, and other ranks may run more such passes or fewer.
        if self.core.has_new_requests():
            self.saving.end_step()
            self.journal.mark_step()
            self.pool.mark_step()

    def headline(self, pool_bytes: int) -> str:
        if not self._on_gpu:
            return "commpool saves no memory on the host: it only puts the buffers on a lease."
        if not self.journal.events:
            return "commpool has seen no collective of this model yet."
        trace = self.journal.trace()
        by_pool = baselines.stock_bytes(trace) - pool_bytes
        return report.saved(by_pool + self.saving.by_gradients(trace), "stock FSDP2")

    def lines(self, details: bool) -> list[str]:
        lines = report.section("reductions", self.splits.describe())
        if details and self.journal.events:
            trace = self.journal.trace()
            lines.append(
                f"  instead       stock FSDP2 {format_bytes(baselines.stock_bytes(trace))}, "
                f"a registered MemPool {format_bytes(baselines.mem_pool_bytes(trace))} "
                "(for the pool's buffers, by a model of torch's CUDA allocator)"
            )
        return lines

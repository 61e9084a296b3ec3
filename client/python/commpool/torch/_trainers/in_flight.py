"""Keeps a pool tensor from reuse while a collective that was given an alias of it may run."""

import contextlib
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from commpool.torch._core.pool_core import PoolCore


def _is_captured(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class InFlight(dist.Work):
    """Holds an asynchronous collective's buffer until the collective has been waited for.

    It runs on a stream or thread of the backend's own. A model that is dropped with one under way,
    as after an exception, would otherwise release or unmap memory that is still being written.
    """

    def __init__(self, work: dist.Work, buffer: torch.Tensor, core: PoolCore) -> None:
        super().__init__()
        self._work = work
        self._buffer: torch.Tensor | None = buffer
        self._core = core
        self._captured = _is_captured(buffer)
        self._pid = os.getpid()

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        buffer, self._buffer = self._buffer, None
        try:
            return self._work.wait(timeout)
        finally:
            if buffer is not None:
                self._core.note_use(buffer)

    def __del__(self) -> None:
        # A forked child has none of the backend's threads, and an exiting process reuses nothing.
        if self._buffer is None or sys.is_finalizing() or os.getpid() != self._pid:
            return
        # CUDA refuses a wait across the edge of a capture, which begins and ends with none open.
        if self._captured == _is_captured(self._buffer):
            with contextlib.suppress(RuntimeError):  # A collective that has failed is over too.
                self.wait()

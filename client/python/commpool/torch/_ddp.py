"""Serves DistributedDataParallel's all-reduces from a pool."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import commpool
from commpool.torch import _internals
from commpool.torch._dlpack import borrow
from commpool.torch._in_flight import InFlight
from commpool.torch._pool import Pool
from commpool.torch._registration import Collective


class _Staging:
    """DDP allocates its buckets itself, so each is copied into the pool and reduced there.

    DDP reads the results at the end of the backward pass. They are released just after, at
    the same point on every rank, or before the next forward pass if that one was cut short.
    """

    def __init__(self, pool: Pool, group: dist.ProcessGroup) -> None:
        self._pool: Pool | None = pool
        self._group = group
        self._buckets: dict[int, InFlight] = {}

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients = staged = operand = bucket.buffer()
        if self._pool is not None:
            self._pool._served.add(self._group, Collective("all-reduce", "SUM", gradients.dtype))
            staged = self._pool.empty(gradients.shape, dtype=gradients.dtype)
            operand = borrow(staged)
        # Stock DDP multiplies by the reciprocal too, which can differ from dividing in one bit.
        torch.mul(gradients, 1 / self._group.size(), out=operand)
        work = dist.all_reduce(operand, group=self._group, async_op=True)
        if self._pool is not None:
            self._buckets[bucket.index()] = InFlight(work, staged, self._pool)
            if bucket.is_last():
                _internals.at_end_of_backward(self.end_step)
        result: torch.futures.Future[torch.Tensor] = work.get_future().then(
            lambda done: done.value()[0]
        )
        return result

    @_internals.untraced
    def end_step(self, *_: object) -> None:
        if self._buckets and self._pool is not None:
            self._buckets.clear()
            self._pool.mark_step()

    def stop(self) -> None:
        """DDP cannot drop a hook, so from now on this one reduces in place, as DDP itself does."""
        self._buckets.clear()
        self._pool = None


def _hook(staging: _Staging, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    return staging.reduce(bucket)


def install_ddp(
    model: DistributedDataParallel, given: Pool | None, options: dict[str, Any]
) -> Pool:
    defaults: dict[str, Any] = {"process_group": model.process_group, "device": model.device}
    pool = given or Pool(**defaults | options)
    if given:
        pool._take_over(model.device)
        pool._served.add(model.process_group)
    staging = _Staging(pool, model.process_group)
    try:
        model.register_comm_hook(staging, _hook)
    except RuntimeError as error:
        if not given:
            pool.close()
        raise commpool.InvalidArgument(f"cannot hook the DDP model: {error}") from None
    pool._end_step = staging.end_step
    pool._undo += [staging.stop, model.register_forward_pre_hook(staging.end_step).remove]
    return pool

"""Serves DistributedDataParallel's all-reduces from a pool."""

import weakref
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

    DDP reads the results at the end of the backward pass, and the step ends just after. If the
    script finalizes the pass by hand, or it is cut short, the step ends as the next pass begins.
    Either way every rank is inside a backward pass that reduces.
    """

    def __init__(self, pool: Pool, model: DistributedDataParallel) -> None:
        self._pool: Pool | None = pool
        self._model = weakref.proxy(model)  # The model's reducer holds this object.
        self._group: dist.ProcessGroup = model.process_group
        self._buckets: dict[int, InFlight] = {}

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients = bucket.buffer()
        if self._pool is None:
            work = self._average(gradients, gradients)
        elif why := self._why_not_staged(gradients):
            self._pool._served.leave_out(self._group, "all-reduce", why)
            work = self._average(gradients, gradients)
        else:
            work = self._stage(self._pool, bucket)
        result: torch.futures.Future[torch.Tensor] = work.get_future().then(
            lambda done: done.value()[0]
        )
        return result

    def _why_not_staged(self, gradients: torch.Tensor) -> str | None:
        if _internals.may_have_joined(self._model):
            return "under join() a rank that has finished takes no steps"
        return "sparse gradients have no fixed size" if gradients.is_sparse else None

    def _stage(self, pool: Pool, bucket: dist.GradBucket) -> dist.Work:
        if bucket.index() in self._buckets:
            self.end_step()
        gradients = bucket.buffer()
        pool._served.add(self._group, Collective("all-reduce", "SUM", gradients.dtype))
        staged = pool.empty(gradients.shape, dtype=gradients.dtype)
        work = self._average(gradients, borrow(staged))
        self._buckets[bucket.index()] = InFlight(work, staged, pool)
        by_hand = getattr(self._model, "require_manual_backward_finalization", False)
        if bucket.is_last() and not by_hand:
            _internals.at_end_of_backward(self.end_step)
        return work

    def _average(self, gradients: torch.Tensor, operand: torch.Tensor) -> dist.Work:
        """With stock DDP's arithmetic: dividing and multiplying can differ in one bit."""
        ranks = self._group.size()
        if _internals.averages_over_active_ranks(self._model):
            active = torch.tensor([int(_internals.in_backward())], device=gradients.device)
            dist.all_reduce(active, group=self._group)
            ranks = int(active)
        if gradients.is_sparse:
            operand.div_(ranks)
        elif getattr(self._model, "batched_grad_copy", False):
            torch.div(gradients, ranks, out=operand)
        else:
            torch.mul(gradients, 1 / ranks, out=operand)
        work: dist.Work = dist.all_reduce(operand, group=self._group, async_op=True)
        return work

    def end_step(self) -> None:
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
    staging = _Staging(pool, model)
    try:
        _internals.hook_reducer(model, staging, _hook)
    except RuntimeError as error:
        if not given:
            pool.close()
        raise commpool.InvalidArgument(f"cannot hook the DDP model: {error}") from None
    pool._end_step = staging.end_step
    pool._undo.append(staging.stop)
    return pool

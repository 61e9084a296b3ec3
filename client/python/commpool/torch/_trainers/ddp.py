"""Serves DistributedDataParallel's all-reduces from a pool."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import commpool
from commpool.torch import _internals
from commpool.torch._core.dlpack import borrow
from commpool.torch._core.pool import Pool, core_of
from commpool.torch._core.registration import Collective
from commpool.torch._trainers.in_flight import InFlight

Future = torch.futures.Future[torch.Tensor]

_HAS_A_HOOK = "the script has a communication hook of its own"


class _Staging:
    """DDP allocates its buckets itself, so each is copied into the pool and reduced there.

    DDP reads the results at the end of the backward pass, and the step ends just after. If the
    script finalizes the pass by hand, or it is cut short, the step ends as the next pass begins.
    Either way every rank is inside a backward pass that reduces.
    """

    def __init__(self, pool: Pool, model: DistributedDataParallel) -> None:
        self._pool: Pool | None = pool
        self._model = weakref.proxy(model)  # The model's reducer holds this object.
        self._buckets: dict[int, InFlight] = {}
        self._scripts_hook: Callable[[dist.GradBucket], Future] | None = None

    @property
    def _group(self) -> dist.ProcessGroup:
        group: dist.ProcessGroup = self._model.process_group
        return group

    def give_way(self, state: object, hook: _internals.ddp.Hook) -> None:
        if self._scripts_hook is not None:
            raise RuntimeError("a DDP model takes only one communication hook")
        state = self._group if state is _internals.ddp.OWN_GROUP else state
        self._scripts_hook = functools.partial(hook, state)
        if self._pool is not None:
            core_of(self._pool).served.leave_out(self._group, "all-reduce", _HAS_A_HOOK)

    def reduce(self, _state: object, bucket: dist.GradBucket) -> Future:
        if self._scripts_hook is not None:
            return self._scripts_hook(bucket)
        gradients = bucket.buffer()
        if self._pool is None:
            work = self._average(gradients, gradients)
        elif why := self._why_not_staged(gradients):
            core_of(self._pool).served.leave_out(self._group, "all-reduce", why)
            work = self._average(gradients, gradients)
        else:
            work = self._stage(self._pool, bucket)
        result: Future = work.get_future().then(lambda done: done.value()[0])
        return result

    def _why_not_staged(self, gradients: torch.Tensor) -> str | None:
        if _internals.ddp.may_have_joined(self._model):
            return "under join() a rank that has finished takes no steps"
        return "sparse gradients have no fixed size" if gradients.is_sparse else None

    def _stage(self, pool: Pool, bucket: dist.GradBucket) -> dist.Work:
        if bucket.index() in self._buckets:
            self.end_step()
        gradients = bucket.buffer()
        core_of(pool).served.add(self._group, Collective("all-reduce", "SUM", gradients.dtype))
        staged = pool.empty(gradients.shape, dtype=gradients.dtype)
        work = self._average(gradients, borrow(staged))
        self._buckets[bucket.index()] = InFlight(work, staged, core_of(pool))
        by_hand = getattr(self._model, "require_manual_backward_finalization", False)
        if bucket.is_last() and not by_hand:
            _internals.ddp.at_end_of_backward(self.end_step)
        return work

    def _average(self, gradients: torch.Tensor, operand: torch.Tensor) -> dist.Work:
        """With stock DDP's arithmetic: dividing and multiplying can differ in one bit."""
        ranks = self._group.size()
        if _internals.ddp.averages_over_active_ranks(self._model):
            active = torch.tensor([int(_internals.ddp.in_backward())], device=gradients.device)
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


def _why_left_to_stock(model: DistributedDataParallel) -> str | None:
    # It divides a gradient that is already in its bucket, and multiplies one that it copies there.
    # A hook cannot tell which was which.
    if model.gradient_as_bucket_view and model.process_group.size().bit_count() > 1:
        return (
            "with gradient_as_bucket_view, a hook rounds as DDP does only if the number of ranks "
            "is a power of two"
        )
    return _internals.ddp.why_not_hookable(model)


def install_ddp(
    model: DistributedDataParallel, given: Pool | None, options: dict[str, Any]
) -> Pool:
    if _internals.ddp.is_hooked(model):
        raise commpool.InvalidArgument("cannot hook the DDP model: install() has done so before")
    defaults: dict[str, Any] = {"process_group": model.process_group, "device": model.device}
    pool = given or Pool(**defaults | options)
    core = core_of(pool)
    if given:
        core.take_over(model.device)
        core.served.add(model.process_group)
    staging = _Staging(pool, model)
    why = _why_left_to_stock(model)
    if why or not _internals.ddp.hook_reducer(model, staging.reduce, staging.give_way):
        core.served.leave_out(model.process_group, "all-reduce", why or _HAS_A_HOOK)
    core.end_step = staging.end_step
    core.undo.append(staging.stop)
    return pool

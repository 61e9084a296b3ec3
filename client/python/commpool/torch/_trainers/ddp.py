"""Moves DistributedDataParallel's own buckets into a pool. DDP then runs as it always does."""

import weakref
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import commpool
from commpool.torch import _internals
from commpool.torch._core import graphs
from commpool.torch._core.full import empty_cache
from commpool.torch._core.pool import POOLED, Pool, core_of
from commpool.torch._core.registration import Collective

_ALIGNMENT = 512  # Of a pool's buffers.


def _move(storage: torch.UntypedStorage, to: torch.Tensor) -> None:
    """Every tensor of the storage follows it."""
    if storage.nbytes() > 0:
        to.copy_(_internals.memory.bytes_of(storage))
    _internals.memory.swap_memory(storage, to.untyped_storage())


class _Buckets:
    """The model's reducer keeps this alive, so it holds the model and the buckets weakly."""

    def __init__(self, pool: Pool, model: DistributedDataParallel) -> None:
        self._pool = pool
        self._core = core_of(pool)
        self._model = weakref.ref(model)
        self._inside: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._size = 0  # Of the buckets that the pool has reserved room for.
        self._captured_at: int | None = None  # The pool's count of unpins, at the last capture.
        self.why_not = _internals.ddp.why_not_movable(model)

    def before_forward(self, rebuilt: bool) -> None:
        if self._core.current_stream and torch.cuda.is_current_stream_capturing():
            self._captured_at = self._core.unpins
        elif (model := self._model()) is None or self._is_in_a_graph(model):
            return
        elif _internals.ddp.may_have_joined(model):  # NCCL wants all ranks registered, or none.
            self.why_not = _internals.ddp.why_not_movable(model)
            self.leave()
            if self._size:
                self._size = 0
                self._pool.trim()
        elif rebuilt:
            self.leave()
            self.enter(model, reserve=True)
        elif self._size and not self._inside:  # The pool has been suspended since.
            self.enter(model, reserve=False)

    def enter(self, model: DistributedDataParallel, reserve: bool) -> None:
        """With ``reserve`` it is collective."""
        if not reserve and not self._pool.stats().reserved_bytes:
            return
        sizes = {bucket: bucket.nbytes() for bucket in _internals.ddp.buckets(model)}
        for dtype in dict.fromkeys(p.dtype for p in model.parameters() if p.requires_grad):
            self._core.served.add(model.process_group, Collective("all-reduce", "SUM", dtype))
        # Between passes the buckets hold nothing, unless the gradients are views of them.
        gradients = {p.grad.untyped_storage() for p in model.parameters() if p.grad is not None}
        try:
            for bucket in sizes.keys() - gradients:
                if bucket.resizable():  # Not if a region has adopted it.
                    bucket.resize_(0)
            if reserve:
                self._reserve(list(sizes.values()))
            for bucket, size in sizes.items():
                _move(bucket, self._pool.empty(size, dtype=torch.uint8))
                self._inside.add(bucket)
                POOLED.add(bucket)
        except commpool.OutOfMemory as error:
            self._size, self.why_not = 0, f"the pool had no room for its buckets: {error}"
        finally:
            for bucket, size in sizes.items():
                if bucket.nbytes() != size:
                    bucket.resize_(size)
        empty_cache()

    def _reserve(self, sizes: list[int]) -> None:
        empty_cache()
        self._pool.trim()
        self._size, self.why_not = sum(sizes), None
        self._pool.reserve(sum(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), timeout=0)

    def leave(self) -> None:
        """Give the buckets torch's memory again, unless something may be using their addresses."""
        model = self._model()
        if model and (_internals.ddp.is_reducing(model) or self._is_in_a_graph(model)):
            return
        while self._inside:
            bucket = self._inside.pop()
            POOLED.discard(bucket)
            _move(bucket, torch.empty(bucket.nbytes(), dtype=torch.uint8, device=bucket.device))

    def _is_in_a_graph(self, model: DistributedDataParallel) -> bool:
        """An optimizer's graph has the addresses of gradients that are views of the buckets."""
        in_gradients = model.gradient_as_bucket_view and not self._core.unpins
        return bool(graphs.captured) and (self._captured_at == self._core.unpins or in_gradients)

    def headline(self, pool_bytes: int) -> str:
        if self.why_not:
            return f"commpool left this model to stock DDP: {self.why_not}."
        if not self._size:
            return "commpool will move DDP's buckets into the pool after the first step."
        return "commpool takes no more memory than stock DDP: DDP's own buckets are in the pool."

    def lines(self, details: bool) -> list[str]:
        return []


def install_ddp(
    model: DistributedDataParallel, given: Pool | None, options: dict[str, Any]
) -> Pool:
    if _internals.ddp.is_followed(model):
        raise commpool.InvalidArgument("cannot hook the DDP model: install() has done so before")
    defaults: dict[str, Any] = {"process_group": model.process_group, "device": model.device}
    pool = given or Pool(**defaults | options)
    core = core_of(pool)
    if given:
        core.take_over(model.device)
        core.served.add(model.process_group)
    buckets = core.account = _Buckets(pool, model)
    if buckets.why_not:
        core.served.leave_out(model.process_group, "all-reduce", buckets.why_not)
        return pool
    if pool.device.type == "cuda":
        graphs.follow()
    core.vacate = buckets.leave
    core.undo += [buckets.leave, _internals.ddp.follow(model, buckets.before_forward)]
    if not _internals.ddp.will_rebuild(model) and not _internals.ddp.is_reducing(model):
        buckets.enter(model, reserve=True)
    return pool

"""Tensors in leased memory."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

import commpool
from commpool import _native
from commpool._stats import format_bytes
from commpool._wrapper import handle_of
from commpool.torch import _internals
from commpool.torch._core import report
from commpool.torch._core.backends import label
from commpool.torch._core.device import resolve_device
from commpool.torch._core.dlpack import dlpack_type
from commpool.torch._core.full import as_torch_would
from commpool.torch._core.pool_core import PoolCore
from commpool.torch._internals.groups import from_dlpack

# Storages of a model's own that have been moved into a pool, where a region must leave them.
POOLED: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Pool:
    """Allocates registered tensors for a process group's collectives. Create it on every rank.

    Args:
        process_group: The ranks that use the pool alike. By default all of them, or this process
            alone if torch.distributed is not initialised.
        device: Under NCCL, by default the GPU that the group is bound to, or else the current one.
            Otherwise the host.
        check: Compare every request between the ranks, and raise ``RankMismatch`` at the first
            that differs. It costs a round trip to the store each time.
        registration: ``"local"`` (the default on a GPU), ``"symmetric"`` or ``"none"``.
        poison: Fill freed memory with NaN, so that a use after free shows. By default only if
            $COMMPOOL_POISON is 1.
        name: Its label in commpoolctl. By default the process group's description.
        job: The job's label in commpoolctl. By default $COMMPOOL_JOB.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
        timeout: The longest wait for a rank or a stream, in seconds. By default the group's.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        check: bool = False,
        *,
        registration: commpool.Registration | None = None,
        poison: bool | None = None,
        name: str | None = None,
        job: str | None = None,
        dir: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        if process_group is None and dist.is_initialized():
            process_group = dist.group.WORLD
        if process_group is not None and "fake" in dist.get_backend_config(process_group):
            raise commpool.Unsupported(
                "the ranks of torch's fake backend do not exist, so a pool cannot use them. For "
                "a dry run, call commpool.torch.estimate instead."
            )
        self.device = resolve_device(device, process_group)
        self.name = name or (label(process_group) if process_group else "torch")
        self._core = PoolCore(
            self.name,
            self.device,
            process_group,
            dir,
            timeout,
            registration,
            job=job,
            check=check,
            poison=os.environ.get("COMMPOOL_POISON") == "1" if poison is None else poison,
        )
        self._group = self._core.group
        self._handle = handle_of(self._group)
        self._current_stream = self._core.current_stream

    def empty(
        self, *shape: int | Sequence[int], dtype: torch.dtype | None = None, timeout: float = 0.0
    ) -> torch.Tensor:
        """Like ``torch.empty``. The memory is freed when the tensor's storage is.

        If the daemon's pool is full and this one holds nothing, wait ``timeout`` seconds for room.
        ``Tensor.record_stream`` does nothing on this memory: use ``Pool.record_stream``.
        """
        dtype = dtype or torch.get_default_dtype()
        try:
            capsule = self._handle.export_tensor(
                shape, dlpack_type(dtype), self._current_stream, timeout
            )
        except commpool.OutOfMemory:
            with as_torch_would(self.device):
                raise
        if capsule is None:
            return torch.empty(*shape, dtype=dtype, device=self.device)  # type: ignore[arg-type]
        return from_dlpack(capsule)

    def record_stream(self, tensor: torch.Tensor, stream: torch.cuda.Stream | torch.Stream) -> None:
        """Like ``Tensor.record_stream``: once the tensor is freed, reuse waits for ``stream``.

        The streams that are current when the tensor is made and when it dies need no recording.
        """
        if not tensor.is_cuda:
            return
        if not hasattr(stream, "cuda_stream"):
            stream = torch.cuda.Stream(
                stream_id=stream.stream_id,
                device_index=stream.device_index,
                device_type=stream.device_type,
            )
        address = tensor.untyped_storage().data_ptr()
        if not _native.record_tensor_stream(address, stream.cuda_stream):
            tensor.record_stream(stream)

    def reserve(self, size: int | str, *, timeout: float | None = None) -> None:
        """Allocate and register ``size`` bytes now, for tensors that have no plan. Collective."""
        self._core.add_communicators(create=True)
        with as_torch_would(self.device):
            self._group.reserve(size, timeout=timeout)

    def mark_step(self) -> None:
        """End a step. Its tensors are packed into one registered slab from then on. Collective.

        A tensor that is still alive stays where it is. If later steps replace it, as they do a
        variable's, it joins the plan in memory of its own.
        """
        if self._current_stream and torch.cuda.is_current_stream_capturing():
            return
        self._core.add_communicators(create=False)
        with as_torch_would(self.device):
            self._group.mark_step()

    def trim(self) -> None:
        """Free every slab that has no live tensor, and forget the plan. Collective."""
        self._core.add_communicators(create=False)
        self._group.trim()

    def suspend(self) -> None:
        """Free all the pool's memory, so that another process can have its turn. Collective.

        The plan is kept. Raises ``FailedPrecondition``, which names it, if a tensor is still alive.
        Suspend first, and destroy the process group after.
        """
        self._core.prepare_to_suspend()
        self._group.suspend()

    def resume(
        self, timeout: float | None = None, *, process_group: dist.ProcessGroup | None = None
    ) -> None:
        """Wait up to ``timeout`` seconds for room, then lease and register again. Collective.

        If it raises, the pool is still suspended on every rank. If the pool's process group has
        been destroyed, it moves to ``process_group``, or to the default one if it had all ranks.
        A model cannot move: make it again, and pass this pool to ``install``.
        """
        self._core.prepare_to_resume(process_group)
        with as_torch_would(self.device):
            self._group.resume(timeout)

    def claim(
        self,
        size: int | str,
        timeout: float | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
    ) -> commpool.Claim:
        """Wait for room for ``size`` bytes that this rank allocates itself. Collective.

        Every rank gets its claim or none does, so two jobs cannot each hold a part. A suspended
        pool resumes in the same wait, as by ``resume``.
        """
        self._core.prepare_to_resume(process_group)
        with as_torch_would(self.device):
            return self._group.claim(size, timeout)

    def unpin(self) -> None:
        """Free the tensors made while CUDA graphs were captured. Call it on every rank.

        The graphs must not be replayed again, and their last replays be on the current stream.
        """
        self._group.unpin(self._current_stream() if self._current_stream else 0)
        self._core.unpins += 1

    @functools.cached_property
    def mem_allocator(self) -> Any:
        """An allocator for ``torch.cuda.MemPool`` whose segments are leased from the daemon.

        commpool does not register them: pass the MemPool to the backend's ``register_mem_pool``.
        Keep this Pool open for as long as the MemPool may grow.
        """
        return _internals.groups.pluggable_allocator(*_native.group_allocator(self._handle))

    def uninstall(self) -> None:
        """Restore the model's stock behaviour, and free the memory. Collective."""
        self._core.unhook()
        if self._core.registers and self._core.served.lost():
            self.close()
        else:
            self.trim()

    def stats(self) -> commpool.Stats:
        """Return what the pool holds and has done, with its plan."""
        names = tuple(map(label, self._core.served))
        return dataclasses.replace(self._group.stats(), process_groups=names)

    def report(self, *, details: bool = False) -> str:
        """Say in a few lines what the pool saves, what it holds and what is registered.

        After ``install``, the first line compares all the memory that the job takes with what stock
        PyTorch would take, going by the first steps. For each collective it says whether NCCL can
        use the registration, and if not, why not. ``details`` adds how well the plan works.
        """
        stats, account = self.stats(), self._core.account
        held = f"{self.name} holds {format_bytes(stats.reserved_bytes)} on {self.device}"
        if account:
            headline = account.headline(stats.reserved_bytes + stats.suspended_bytes)
            lines = [headline, *report.section("pool", [held]), *account.lines(details)]
        else:
            lines = [f"commpool {held}."]
        if details:
            lines += report.plan(stats)
        if self._core.registers:
            lines += report.registration(stats, self._core.served.explain(self._group), details)
        else:
            why = "" if self.device.type == "cuda" else ": NCCL does not use host pools"
            lines.append(f"  registration  none{why}")
            lines += [f"  in the pool   {line}" for line in self._core.served.left_out()]
        return "\n".join(lines)

    def close(self) -> None:
        """Unhook the model if there is one, deregister and free the memory. Collective.

        Tensors that are still alive stay valid. It is safe to exit without closing.
        """
        self._core.close(deregister=self._core.served.is_intact())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._core.close(deregister=kind is None and self._core.served.is_intact())


def core_of(pool: Pool) -> PoolCore:
    """For hooks and turns, which need more of a pool than its users do."""
    return pool._core

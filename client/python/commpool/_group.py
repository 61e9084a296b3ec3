"""Groups: one rank's slabs on one device."""

import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Self

from commpool import _native
from commpool._claim import Claim
from commpool._native import Buffer
from commpool._sizes import Size
from commpool._stats import PlanEntry, Stats
from commpool._wrapper import Wrapper

Exchange = Callable[[int, bytes, float], Sequence[bytes | None]]
"""An all-gather between the ranks: ``exchange(round, mine, timeout)`` returns each rank's bytes for
that round, or None for a rank that did not come within ``timeout`` seconds."""


class Group(Wrapper[_native.Group]):
    """Hands out buffers from leased slabs. Made by ``Session.group``. Thread-safe.

    Ranks that make the same calls get the same offsets. A collective method is called by every rank
    at the same point, and raises on all of them or on none.
    """

    def __init__(
        self, handle: _native.Group, device: str, on_claim: Callable[[Claim], object]
    ) -> None:
        super().__init__(handle, device)
        self._on_claim = on_claim
        self._buffers: dict[int, weakref.ref[Buffer]] = {}

    def acquire(self, size: Size, *, timeout: float | None = None, stream: int = 0) -> Buffer:
        """Return ``size`` bytes, aligned to 512, with undefined contents.

        If the pool is full and the group holds nothing, wait up to ``timeout`` seconds for room.
        Ranks with an exchange wait only together, and only for their first buffer.
        On a GPU, ``stream`` (a raw handle) is made to wait for the memory's earlier users.
        """
        buffer = _native.group_acquire(self._handle, self, size, stream, timeout or 0.0)
        buffers, key = self._buffers, id(buffer)
        buffers[key] = weakref.ref(buffer, lambda _: buffers.pop(key, None))
        return buffer

    def reserve(self, size: Size, *, timeout: float | None = None) -> None:
        """Lease and register one more slab to cut buffers from, in place of a plan. Collective."""
        _native.group_reserve(self._handle, size, timeout or 0.0)

    def add_communicator(self, communicator: int, name: str = "") -> None:
        """Register slabs with this ``ncclComm_t`` from the next ``reserve`` or ``mark_step`` on."""
        _native.group_add_communicator(self._handle, communicator, name)

    def mark_step(self) -> None:
        """End a step. Its buffers are packed into one slab for the steps to come. Collective.

        A buffer that is still live stays where it is. It joins the plan if later steps replace it.
        """
        _native.group_mark_step(self._handle)

    def trim(self) -> None:
        """Give back every slab that has no live buffer, and forget the plan. Collective."""
        _native.group_trim(self._handle)

    def suspend(self) -> None:
        """Give back every slab, and keep the plan. Collective.

        Raises ``FailedPrecondition``, which names it, if a buffer or a view of one is still live.
        """
        _native.group_suspend(self._handle)

    def resume(self, timeout: float | None = None) -> None:
        """Wait for room for the slabs that it had, then lease and register them. Collective.

        If it raises, the group is still suspended on every rank, and holds nothing.
        """
        _native.group_resume(self._handle, timeout or 0.0)

    def claim(self, size: Size, timeout: float | None = None) -> Claim:
        """Like ``Session.claim``, but every rank gets its room or none does. Collective.

        A suspended group waits for its slabs' room too, and resumes. The claim lasts until it is
        released or the session is closed.
        """
        claim = Claim(_native.group_claim(self._handle, size, timeout or 0.0), size, self._device)
        self._on_claim(claim)
        return claim

    def rebind(self, exchange: Exchange | None = None, *, exchange_communicator: int = 0) -> None:
        """Replace the exchange and forget every communicator, after those have been made again.

        Collective, over the new exchange. Add the new communicators next.
        """
        _native.group_rebind(self._handle, exchange, exchange_communicator)

    def unpin(self, stream: int = 0) -> None:
        """Free the buffers of CUDA graphs. Their last launches must be on ``stream``."""
        _native.group_unpin(self._handle, stream)

    def stats(self) -> Stats:
        """Return what the group holds and has done, with its plan."""
        plan = tuple(
            map(PlanEntry._make, struct.iter_unpack("5Q", _native.group_plan(self._handle)))
        )
        return Stats(**_native.group_stats(self._handle), plan=plan, process_groups=())

    def close(self) -> None:
        """Release every buffer, deregister the slabs and give them back. Collective.

        A view that is still alive stays valid, and its slab goes back when it dies.
        """
        self._release_buffers()
        _native.group_close(self._handle)

    def abandon(self) -> None:
        """Close without calling NCCL or the other ranks: for after an abort or a dead peer."""
        self._release_buffers()
        _native.group_abandon(self._handle)

    def _release_buffers(self) -> None:
        for reference in self._buffers.copy().values():
            if (buffer := reference()) is not None:
                buffer.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the other ranks are not at this point, and would be waited for in vain.
        if kind is None:
            self.close()
        else:
            self.abandon()


def dry_run(granularity: Size = 2 << 20) -> Group:
    """Return a group that places buffers as a real one would, but has no daemon and no memory.

    ``granularity`` is the pool's: 2 MiB on a GPU, the page size on the host.
    """
    return Group(_native.group_open_dry_run(granularity), "cpu", lambda _: None)

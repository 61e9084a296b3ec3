"""Tensors whose memory can go away and come back."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Self

import torch

import commpool
from commpool import _native
from commpool._session import region_to_trim
from commpool.torch._core import graphs, sessions
from commpool.torch._core.device import resolve_device
from commpool.torch._core.full import as_torch_would, empty_cache
from commpool.torch._core.sessions import Directory
from commpool.torch._turns.adoption import Adoption
from commpool.torch._turns.frozen import Checksums
from commpool.torch._turns.home import Home


def shared_session(dir: Directory) -> commpool.Session:
    """Regions of one session share the host slabs that it has pinned."""
    job = os.environ.get("COMMPOOL_JOB")  # A session reads it only as it connects.
    return sessions.get(sessions.key_of(dir, ("regions", job)))


def default_device(device: torch.device | str | None) -> torch.device:
    return resolve_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


class Region:
    """Tensors whose memory can be offloaded, and restored later at the same addresses.

    Tensors come into it in three ways: from a ``with region:`` block, from ``empty``, and by
    ``adopt``. If a call raises, no data is lost, and you can retry it.

    Args:
        name: Its label in commpoolctl.
        device: By default the current GPU, or the host if there is none.
        keep: Whether its bytes survive a suspend. If not, it comes back as zeros.
        frozen: Its tensors seldom change, as in a reference model. Their copies then stay on the
            host, and a suspend copies out only the chunks that have changed.
        job: The job's label in commpoolctl. By default $COMMPOOL_JOB.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """

    def __init__(
        self,
        name: str,
        device: torch.device | str | None = None,
        keep: bool = True,
        *,
        frozen: bool = False,
        job: str | None = None,
        dir: Directory = None,
    ) -> None:
        self.name = name
        self.device = default_device(device)
        self._part = Part(name, self.device, keep, frozen, job, dir)
        self._home = self._part.home
        self._region = self._home.region

    def __enter__(self) -> Self:
        """Until the block ends, what this thread allocates on the region's GPU is the region's.

        Blocks nest, and a region can be entered many times.
        """
        if not self._home.on_gpu:
            raise commpool.Unsupported(
                "`with region:` works only on a GPU. On the host, use empty() or adopt()"
            )
        self._part.check("enter")
        self._home.guard.note_block()
        self._home.blocks.enter(may_compute=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._home.blocks.exit()
        self._home.blocks.tidy()

    def empty(
        self, *shape: int | Sequence[int], dtype: torch.dtype | None = None, timeout: float = 0.0
    ) -> torch.Tensor:
        """Like ``torch.empty``. If the region must grow, wait ``timeout`` seconds for room.

        The tensor can be used on any stream, and cannot be resized.
        """
        return self._home.empty(shape, dtype or torch.get_default_dtype(), timeout)

    def adopt(self, *things: object, timeout: float = 0.0) -> None:
        """Move the tensors of modules and optimizers, or tensors themselves, into the region.

        They move a few at a time, and references, ties and views stay valid. An optimizer's
        state follows when it is made, and anything else that is new, such as gradients, at the next
        suspend. Tensors of theirs that are on another device or in another region stay there.
        A thing that is wholly on the host goes straight into a GPU's region, as by ``Module.to``.

        It refuses, and moves nothing, if something may have a tensor's address: a CUDA graph, a
        NumPy array or another process.
        """
        self._part.check("adopt into")
        self._part.adoption.adopt(things, timeout)

    def suspend(self, keep: bool | None = None, *, timeout: float | None = None) -> None:
        """Offload the tensors and free their memory. Using them raises until ``resume``.

        ``keep`` overrides the region's own setting, this once. What a GPU's region keeps is copied
        to the host pool, where it waits up to ``timeout`` seconds for room. A host region's
        memory stays where it is. The ranks of an adopted FSDP2 model suspend at the same point.
        A second call does nothing.
        """
        with self._part.leaving():
            self._region.suspend(keep, timeout=timeout)

    def resume(self, timeout: float | None = None) -> None:
        """Wait up to ``timeout`` seconds for room, and put the bytes back at the same addresses.

        If it raises, the region is still suspended. Does nothing to one that is not.
        """
        with self._part.arriving(), as_torch_would(self.device):
            self._region.resume(timeout)

    @property
    def nbytes(self) -> int:
        """What it leases while it is not suspended: a whole number of chunks."""
        return self.stats().size_bytes

    @property
    def suspended(self) -> bool:
        return self._region.suspended

    def stats(self) -> commpool.RegionStats:
        """Return what it holds, once the memory that has emptied has gone back."""
        self._home.blocks.trim()
        return self._region.stats()

    def close(self) -> None:
        """Close the region, which also ends any wait of another thread on it.

        Tensors that are still alive stay valid, and their chunks go back with them. If it is
        suspended, its host copies go, and its tensors can never be used again.
        """
        self._part.closed = True
        self._region.close()
        self._part.adoption.stop_following()
        self._home.blocks.abandon()
        self._home.blocks.trim()


class Part:
    """What a region has in common with the turns that it is a part of."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        keep: bool,
        frozen: bool,
        job: str | None,
        dir: Directory,
    ) -> None:
        self.dir = dir
        self.closed = False
        self._session = shared_session(dir)
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.init()
            # A captured collective would register its buffers by itself, and keep the old memory.
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
            _native.set_full_device_handler(empty_cache)
            graphs.follow()
        region = region_to_trim(self._session, name, str(device), keep, frozen, job)
        self.home = Home(name, region, device)
        self.adoption = Adoption(self.home)
        self._checksums = Checksums(region, device) if frozen and on_gpu else None
        weakref.finalize(self.home, self.home.blocks.abandon)

    def check(self, call: str) -> None:
        name = self.home.name
        if self.closed or self.home.guard.is_up:
            state = "closed" if self.closed else "suspended: resume it first"
            raise commpool.FailedPrecondition(f"cannot {call} region {name}, which is {state}")
        if self.home.is_capturing():
            raise commpool.Unsupported(f"cannot {call} region {name} while capturing a graph")

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Around a call that may suspend it. The guard is up before the first byte goes."""
        home = self.home
        if home.guard.is_up:  # Another call has suspended it, or is doing so.
            yield
            return
        self.check("suspend")
        if home.blocks.is_open():
            raise commpool.FailedPrecondition(f"cannot suspend region {home.name} inside its block")
        self.adoption.take_latecomers()
        home.blocks.prepare_to_suspend()
        if self._checksums:
            self._checksums.forget_stale_copies()
        with self._until_resident():
            home.guard.put_up(list(self.adoption.things))
            yield

    def arriving(self) -> contextlib.AbstractContextManager[None]:
        """Around a call that may resume it."""
        return self._until_resident() if self.home.region.suspended else contextlib.nullcontext()

    @contextlib.contextmanager
    def _until_resident(self) -> Iterator[None]:
        try:
            yield
        finally:
            if not self.home.region.suspended and self.home.guard.is_up:
                if self._checksums:
                    self._checksums.remember()
                self.home.guard.take_down()


def as_part(region: Region) -> Part:
    return region._part

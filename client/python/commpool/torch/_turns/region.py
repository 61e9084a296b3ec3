"""Tensors whose memory can go away and come back."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch

import commpool
from commpool import _native
from commpool._wrapper import handle_of
from commpool.torch._core import sessions
from commpool.torch._core.device import resolve_device
from commpool.torch._core.dlpack import dlpack_type
from commpool.torch._core.full import as_torch_would, empty_cache
from commpool.torch._core.sessions import Directory
from commpool.torch._internals import groups, memory
from commpool.torch._turns import adoption
from commpool.torch._turns.blocks import Blocks

_regions: weakref.WeakSet["Region"] = weakref.WeakSet()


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
        frozen: A tensor does not change after its first suspend, as in a reference model. It is
            then copied out only once, and its copy stays on the host. A later write is lost.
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
        self._dir = dir
        self._session = shared_session(dir)
        self._on_gpu = self.device.type == "cuda"
        if self._on_gpu:
            torch.cuda.init()
            # A captured collective would register its buffers by itself, and keep the old memory.
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
            _native.set_full_device_handler(empty_cache)
        self._region = self._session.region(name, self.device, keep=keep, frozen=frozen, job=job)
        self._current_stream = groups.current_stream_getter(self.device) if self._on_gpu else None
        stats = self._region.stats()
        self._addresses = range(stats.base, stats.base + stats.address_bytes)
        self._blocks = Blocks(self._region, self.device)
        weakref.finalize(self, self._blocks.abandon)
        self._adopted = adoption.Adopted(name, self.device)
        self._closed = False
        _regions.add(self)

    def __enter__(self) -> Self:
        """Until the block ends, what this thread allocates on the region's GPU is the region's.

        Blocks nest, and a region can be entered many times.
        """
        if not self._on_gpu:
            raise commpool.Unsupported(
                "`with region:` works only on a GPU. On the host, use empty() or adopt()"
            )
        self._check("enter")
        self._blocks.trim()
        self._blocks.enter(may_compute=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.exit()
        self._blocks.trim()
        self._blocks.deregister()

    def empty(
        self, *shape: int | Sequence[int], dtype: torch.dtype | None = None, timeout: float = 0.0
    ) -> torch.Tensor:
        """Like ``torch.empty``. If the region must grow, wait ``timeout`` seconds for room.

        The tensor can be used on any stream, and cannot be resized.
        """
        dtype = dtype or torch.get_default_dtype()
        arguments = shape, dlpack_type(dtype), self._current_stream, timeout
        with as_torch_would(self.device):
            capsule = _native.region_tensor(handle_of(self._region), str(self.device), *arguments)
        if capsule is None:
            return torch.empty(*shape, dtype=dtype, device=self.device)  # type: ignore[arg-type]
        return groups.from_dlpack(capsule)

    def adopt(self, *things: object, timeout: float = 0.0) -> None:
        """Move the tensors of modules and optimizers, or tensors themselves, into the region.

        They move one at a time, and references, ties and views stay valid. An optimizer's
        state follows when it is made, and anything else that is new, such as gradients, at the next
        suspend. Tensors of theirs that are on another device or in another region stay there.

        Adopt before capturing a CUDA graph or making a NumPy view: those keep the old address.
        """
        self._check("adopt into")
        found = {thing: adoption.tensors_of(thing) for thing in adoption.flatten(things)}
        for thing, tensors in found.items():
            self._check_adoptable(thing, tensors)
        for thing in found:
            self._adopted.add(thing, self._move_in_if_possible)
        self._move_in([tensor for tensors in found.values() for tensor in tensors], timeout)

    def _check_adoptable(self, thing: adoption.Adoptable, tensors: list[torch.Tensor]) -> None:
        what = f"region {self.name} cannot adopt this {type(thing).__name__}"
        if tensors and all(tensor.device != self.device for tensor in tensors):
            raise commpool.InvalidArgument(
                f"{what}: it is on {tensors[0].device}, and the region on {self.device}"
            )
        for tensor in tensors if isinstance(thing, torch.Tensor) else ():
            if why := self._why_not_movable(tensor):
                raise commpool.InvalidArgument(f"{what}: {why}")

    def _why_not_movable(self, tensor: torch.Tensor) -> str | None:
        if tensor.device != self.device:
            return f"a part of it is on {tensor.device}"
        if tensor.layout != torch.strided:
            return f"its layout is {tensor.layout}"
        if not self._on_gpu and tensor.is_shared():
            return "its memory is shared with other processes"
        address = tensor.untyped_storage().data_ptr()
        owners = (each for each in list(_regions) if address in each._addresses)
        owner = next(owners, self)
        return None if owner is self else f"it is in region {owner.name}"

    def _move_in(self, tensors: list[torch.Tensor], timeout: float = 0.0) -> None:
        storages = (t.untyped_storage() for t in tensors if not self._why_not_movable(t))
        outside = [s for s in storages if s.nbytes() and s.data_ptr() not in self._addresses]
        if not outside:
            return
        if self._on_gpu:
            torch.cuda.synchronize(self.device)
        # In the order of their addresses, so that each of torch's segments can go as it empties.
        chunk_bytes = self._region.stats().chunk_bytes
        cached = chunk_bytes
        for storage in sorted(outside, key=lambda storage: storage.data_ptr()):
            if storage.data_ptr() in self._addresses:  # Several tensors share it.
                continue
            if self._on_gpu and cached >= chunk_bytes:
                torch.cuda.empty_cache()
                cached = 0
            self._move(storage, timeout)
            cached += storage.nbytes()
        if self._on_gpu:
            torch.cuda.empty_cache()

    def _move(self, storage: torch.UntypedStorage, timeout: float) -> None:
        if memory.CAN_SWAP:
            other = self.empty(storage.nbytes(), dtype=torch.uint8, timeout=timeout)
            other.untyped_storage().copy_(storage)
            memory.swap_memory(storage, other.untyped_storage())
        elif not self._on_gpu:
            raise commpool.Unsupported(
                f"torch {torch.__version__} cannot move a host tensor's storage: upgrade it, or "
                "make the tensors with empty()"
            )
        elif storage.resizable():
            self._blocks.enter(may_compute=False)
            try:
                with torch.cuda.device(self.device):
                    storage.resize_(storage.nbytes())  # It allocates anew, and copies.
            finally:
                self._blocks.exit()
        if self._on_gpu:  # Before the old memory is freed, which may be for another stream.
            torch.cuda.current_stream(self.device).synchronize()

    def _move_in_if_possible(self, tensors: list[torch.Tensor]) -> None:
        """For tensors that nobody has asked about, which are safe where they are."""
        if self.suspended:
            return
        try:
            self._move_in(tensors)
        except (commpool.Error, torch.OutOfMemoryError) as error:
            warnings.warn(
                f"commpool: some new tensors stay outside region {self.name}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def suspend(self, keep: bool | None = None, *, timeout: float | None = None) -> None:
        """Offload the tensors and free their memory. Do not touch them until ``resume``.

        ``keep`` overrides the region's own setting, this once. What a GPU's region keeps is copied
        to the host pool, where it waits up to ``timeout`` seconds for room. A host region's
        memory stays where it is. The ranks of an adopted FSDP2 model suspend at the same point.
        A second call does nothing.
        """
        self._prepare_to_suspend()
        with self._switching():
            self._region.suspend(keep, timeout=timeout)

    def resume(self, timeout: float | None = None) -> None:
        """Wait up to ``timeout`` seconds for room, and put the bytes back at the same addresses.

        If it raises, the region is still suspended. Does nothing to one that is not.
        """
        with self._switching(), as_torch_would(self.device):
            self._region.resume(timeout)

    def _prepare_to_suspend(self) -> None:
        if self.suspended:
            return
        self._check("suspend")
        if self._blocks.is_open():
            raise commpool.FailedPrecondition(f"cannot suspend region {self.name} inside its block")
        self._move_in_if_possible(self._adopted.latecomers())
        self._blocks.trim()
        self._blocks.deregister()

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._adopted.guard(self.suspended)

    def _check(self, call: str) -> None:
        if self._closed or self.suspended:
            state = "closed" if self._closed else "suspended: resume it first"
            raise commpool.FailedPrecondition(f"cannot {call} region {self.name}, which is {state}")
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise commpool.Unsupported(f"cannot {call} region {self.name} while capturing a graph")

    @property
    def nbytes(self) -> int:
        """What it leases while it is not suspended: a whole number of chunks."""
        return self.stats().size_bytes

    @property
    def suspended(self) -> bool:
        return self._region.suspended

    def stats(self) -> commpool.RegionStats:
        """Return what it holds, once torch has given back the segments that have emptied."""
        self._blocks.trim()
        return self._region.stats()

    def close(self) -> None:
        """Close the region, which also ends any wait of another thread on it.

        Tensors that are still alive stay valid, and their chunks go back with them. If it is
        suspended, its host copies go, and its tensors must never be touched again.
        """
        self._closed = True
        self._region.close()
        self._adopted.stop_following()
        self._blocks.abandon()
        self._blocks.trim()


class Part(NamedTuple):
    """What a turn needs of a region."""

    region: commpool.Region
    device: torch.device
    dir: Directory
    prepare_to_suspend: Callable[[], None]
    switching: Callable[[], contextlib.AbstractContextManager[None]]


def as_part(region: Region) -> Part:
    return Part(
        region._region, region.device, region._dir, region._prepare_to_suspend, region._switching
    )

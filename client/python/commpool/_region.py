"""Regions: addresses whose memory can go away and come back."""

from typing import NamedTuple, Self

from commpool import _native
from commpool._native import Buffer
from commpool._sizes import Size
from commpool._wrapper import Wrapper

# By commpool_keep.
_KEEP = {None: 0, True: 1, False: 2}


class RegionStats(NamedTuple):
    """What a region holds, and how its latest suspend or resume went."""

    base: int
    """Its buffers all lie within ``address_bytes`` of this address."""
    address_bytes: int
    chunk_bytes: int
    size_bytes: int
    """In all its chunks: what it leases while it is not suspended."""
    resident_bytes: int
    """In the chunks that are on its device now."""
    parked_bytes: int
    """In copies in the host pool."""
    live_bytes: int
    """In buffers and segments, at the sizes asked for."""
    segment_bytes: int
    """Of ``live_bytes``, those that another allocator cuts up."""
    wait_seconds: float
    """How long it waited for room before the first chunk could move."""
    copy_seconds: float
    """How long it took from then on."""
    copied_bytes: int
    suspended: bool
    revoked: bool
    """An operator has asked for its room back."""
    unused_bytes: int
    """In chunks that have emptied, and are about to go back."""
    lazy: bool
    """It is suspended, and its resident chunks go when another process needs the room."""


class Region(Wrapper["_native.RegionHandle"]):
    """Made by ``Session.region``. Thread-safe. For tensors there is ``commpool.torch.Region``.

    Whichever call raises, no byte that it was told to keep is lost, and the call can be made again.
    """

    def allocate(self, size: Size, *, timeout: float | None = None, stream: int = 0) -> Buffer:
        """Return ``size`` bytes, aligned to 512, with undefined contents, for use on any stream.

        If the region must grow, wait up to ``timeout`` seconds for room.
        """
        return _native.region_allocate(self._handle, self._device, size, stream, timeout or 0.0)

    def suspend(self, keep: bool | None = None, *, timeout: float | None = None) -> None:
        """Give the memory back. Nothing may touch the buffers until ``resume``. Twice does nothing.

        ``keep`` overrides the region's own setting, this once. What a GPU's region keeps is copied
        to the host pool, where it waits up to ``timeout`` seconds for room. A host region's
        memory stays where it is.
        """
        _native.region_suspend(
            self._handle, _KEEP[keep if keep is None else bool(keep)], timeout or 0.0
        )

    def resume(self, timeout: float | None = None) -> None:
        """Wait up to ``timeout`` seconds for room, and put the bytes back at the same addresses.

        If it raises, the region is still suspended. Does nothing to one that is not.
        """
        _native.region_resume(self._handle, timeout or 0.0)

    @property
    def nbytes(self) -> int:
        """What it leases while it is not suspended: a whole number of chunks."""
        return self.stats().size_bytes

    @property
    def suspended(self) -> bool:
        return self.stats().suspended

    def stats(self) -> RegionStats:
        return RegionStats(*_native.region_get_stats(self._handle))

    def close(self) -> None:
        """End its waits, and take no more calls. Twice does nothing.

        Buffers that are still alive stay valid, and their chunks go back with them. If it is
        suspended, its host copies go, and its buffers must never be touched again.
        """
        _native.region_close(self._handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

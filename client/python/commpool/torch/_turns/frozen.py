"""Notices writes to a frozen region, whose chunks are otherwise copied out only once."""

from collections.abc import Iterator

import torch

import commpool
from commpool import _native
from commpool._wrapper import handle_of
from commpool.torch._internals import memory

# It is odd, so that adding the same to every word of a row never leaves the row's sum as it was.
_ROW = 4093
_MIX = 0x2545F4914F6CDD1D


def _checksum(chunk: torch.Tensor) -> torch.Tensor:
    """Of the sums of its rows and of its columns, which need no temporary of the chunk's size."""
    words = chunk.view(torch.int64)
    matrix = words[: len(words) // _ROW * _ROW].view(-1, _ROW)
    sums = torch.cat([matrix.sum(0), matrix.sum(1), words[matrix.numel() :]])
    weights = torch.arange(1, 2 * len(sums), 2, device=chunk.device) * _MIX
    return ((sums ^ (sums >> 31)) * weights).sum()


class Checksums:
    """They are taken on the GPU, which reads its memory far quicker than the link would.

    A tensor's version would not do: a write through ``.data`` or by a kernel leaves that alone.
    """

    def __init__(self, region: commpool.Region, device: torch.device) -> None:
        self._region = region
        self._device = device
        self._known: dict[int, int] = {}  # By the chunk's address.

    def remember(self) -> None:
        """Call it when the region's copies are known to be right."""
        self._known = self._now() if self._region.stats().parked_bytes else {}

    def forget_stale_copies(self) -> None:
        if not self._known:
            return
        torch.cuda.synchronize(self._device)
        for address, checksum in self._now().items():
            if self._known.get(address) != checksum:
                _native.region_changed(handle_of(self._region), address, 1)

    def _now(self) -> dict[int, int]:
        size, addresses = self._region.stats().chunk_bytes, list(self._addresses())
        sums = [_checksum(memory.bytes_at(address, size, self._device)) for address in addresses]
        return dict(zip(addresses, torch.stack(sums).tolist() if sums else [], strict=True))

    def _addresses(self) -> Iterator[int]:
        stats = self._region.stats()
        address = stats.base
        while address := _native.region_next_chunk(handle_of(self._region), address):
            yield address
            address += stats.chunk_bytes

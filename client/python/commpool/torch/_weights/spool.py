"""Keeps an iterator's tensors as they were when it yielded them, until their version has room.

A version's size is known only at the iterator's end, and by then the iterator may have freed or
changed each tensor. So they wait in the pool, where they are counted and can be pinned.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

import commpool
from commpool.torch._weights import memory

_LEAST_CHUNK, _MOST_CHUNK = 1 << 20, 256 << 20
_BRIEFLY = 1.0  # Seconds for which the daemon keeps a chunk that the next call will not need.


class Forecast(NamedTuple):
    """The draft of a version that is expected to have the layout of the one before."""

    room: memory.Room
    header_size: int


class _Place(NamedTuple):
    room: memory.Room
    start: int
    dtype: torch.dtype
    shape: torch.Size


class Spool:
    """Hands out a number for each tensor that it keeps. A tensor of it must not outlive it."""

    def __init__(self, session: commpool.Session, device: torch.device, rank: int) -> None:
        self._session = session
        self._device = device
        self._name = f"commpool-spool-{rank}"
        # Places, not views: a view's small block would keep malloc from reusing a large one.
        self._kept: list[torch.Tensor | _Place] = []
        self._chunks: list[memory.Room] = []
        self._used = 0  # Of the last chunk.
        self._pool_is_full = False
        self.forecast: Forecast | None = None
        self._placed: dict[int, int] = {}  # Where in the forecast's data each number lies.

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self._kept.clear()
        self._release()

    def __getitem__(self, number: int) -> torch.Tensor:
        kept = self._kept[number]
        return kept if isinstance(kept, torch.Tensor) else kept.room.view(*kept[1:])

    @property
    def in_pool(self) -> bool:
        return bool(self._chunks or self.forecast)

    def keep(self, tensor: torch.Tensor, dtype: torch.dtype, start: int | None) -> int:
        """``start`` is where a whole tensor is expected in the version's data. A shard has none."""
        number, size = len(self._kept), tensor.numel() * dtype.itemsize
        room, at = None, 0
        if self.forecast and start is not None:
            at = self.forecast.header_size + start
            if at + size <= self.forecast.room.buffer.size:
                room, self._placed[number] = self.forecast.room, start
        if room is None and size > 0:
            room, at = self._find(size, again=start is None and self._device.type == "cpu")
        if room is None:
            self._kept.append(_private(tensor, dtype))
        else:
            room.put(at, tensor, dtype)
            room.finish()  # The iterator may change the tensor next, on any stream.
            self._kept.append(_Place(room, at, dtype, tensor.shape))
        return number

    def has(self, number: int, tensor: torch.Tensor) -> bool:
        """Whether the tensor would be kept with the same bits as that one, which has its shape."""
        kept = self[number]
        return all(
            torch.equal(memory.bits_of(ours), memory.bits_of(theirs.to(kept.dtype).to(kept.device)))
            for ours, theirs in memory.paired_pieces(kept, tensor, memory.HOST_PIECE)
        )

    def came_true(self, header_size: int, size: int, starts: Sequence[tuple[int, int]]) -> bool:
        """Whether the forecast is right for a version, in which these numbers have these starts."""
        return (
            self.forecast is not None
            and (self.forecast.header_size, self.forecast.room.buffer.size) == (header_size, size)
            and self._placed.items() <= set(starts)
        )

    def take_forecast(self) -> tuple[memory.Room, set[int]]:
        """Its room, which is now the caller's, and the numbers that are in place there."""
        assert self.forecast is not None
        forecast, self.forecast = self.forecast, None
        return forecast.room, set(self._placed)

    def leave_the_pool(self) -> None:
        """Move everything to private memory, so that the version itself finds room."""
        if self.in_pool:
            self._kept = [_private(self[i], kept.dtype) for i, kept in enumerate(self._kept)]
            self._release()

    def _find(self, size: int, again: bool) -> tuple[memory.Room | None, int]:
        """``again`` is whether the next call will want the same chunk, mapped and pinned."""
        start = memory.aligned(self._used)
        if not self._chunks or start + size > self._chunks[-1].buffer.size:
            if self._pool_is_full:
                return None, 0
            so_far = sum(chunk.buffer.size for chunk in self._chunks)
            usual = min(max(so_far // 2, _LEAST_CHUNK), _MOST_CHUNK)
            try:
                chunk = self._session.draft(
                    self._name,
                    size * math.ceil(usual / size),  # Tensors of one size tend to come together.
                    self._device,
                    version=0,
                    ttl=None if again else _BRIEFLY,
                )
            except commpool.Error:  # If it is more than a full pool, the version's draft will say.
                self._pool_is_full = True
                return None, 0
            self._chunks.append(memory.Room(chunk, self._device))
            start = 0
        self._used = start + size
        return self._chunks[-1], start

    def _release(self) -> None:
        rooms = self._chunks + ([self.forecast.room] if self.forecast else [])
        self._chunks, self.forecast = [], None
        with contextlib.ExitStack() as stack:
            for room in rooms:
                stack.enter_context(room)


def _private(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    copy = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    memory.copy(copy, tensor)
    return copy

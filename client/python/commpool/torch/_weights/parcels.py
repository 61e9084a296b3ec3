"""Packs tensors into the parcels of a hand-off, and takes them out again.

Each parcel's note is a safetensors header: a JSON object that gives each tensor's ``dtype``,
``shape`` and ``data_offsets`` in the parcel. docs/weights.md has the ways in which it departs from
that format.
"""

import json
import time
from collections.abc import Iterator
from typing import Any

import torch

import commpool
from commpool import _native
from commpool.torch._weights import memory

NOTE_FORMAT = 1  # The first with tied tensors.

_LINGER = 0.25  # Seconds. A reader would time out while a slow iterator filled a whole parcel.


def _pieces(tensor: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    """Views of at most so many elements that make up the tensor, in row-major order."""
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    if rows := most // tensor[0].numel():
        for start in range(0, len(tensor), rows):
            yield tensor[start : start + rows]
    else:
        for row in tensor:
            yield from _pieces(row, most)


class Packer:
    """Fills parcels. It posts one only when it has more to add, so that it can mark the last."""

    def __init__(self, sender: commpool.Sender, device: torch.device) -> None:
        self._sender = sender
        self._device = device
        self._room: memory.Room | None = None
        self._used = 0
        self._due = 0.0
        self._entries: dict[str, str] = {}  # Keys and members, as JSON.
        self._note_size = 0
        self._ties: set[int] = set()

    def add(self, name: str, tensor: torch.Tensor, dtype: torch.dtype, tie: int | None) -> None:
        """Tensors with the same ``tie`` are one, whose bytes go once."""
        key = json.dumps(name)
        entry = memory.describe(dtype, tensor.shape)
        if tie is not None and self._sender.note_format >= NOTE_FORMAT:
            entry += f',"tie":{tie}'
            if tie in self._ties:
                tensor = tensor.new_empty(0)
            self._ties.add(tie)
        most = self._sender.bucket_bytes
        if tensor.numel() * dtype.itemsize <= most:
            self._put(key, entry, tensor, dtype)
            return
        if self._on_host:
            most = min(most, memory.HOST_PIECE)
        at = 0
        for piece in _pieces(tensor, most // dtype.itemsize):
            self._put(key, f'{entry},"at":{at}', piece, dtype)
            at += piece.numel() * dtype.itemsize

    def settle(self) -> None:
        """Wait until the tensors so far have been copied."""
        if self._room is not None:
            self._room.finish()

    def finish(self) -> None:
        if self._entries:
            self._entries[next(reversed(self._entries))] += ',"last":true'
        self._post()
        self._sender.finish()

    def drop(self) -> None:
        if self._room is not None:
            self._room.release()
        self._room = None

    @property
    def _on_host(self) -> bool:
        return self._device.type == "cpu"

    def _put(self, key: str, entry: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        size = tensor.numel() * dtype.itemsize
        note_size = len(key) + len(entry) + 80  # With the offsets and the mark of the last.
        start = memory.aligned(self._used)
        if (
            self._room is None
            or start + size > self._room.buffer.size
            or self._note_size + note_size > _native.max_note_bytes
            or key in self._entries
            or time.monotonic() > self._due
        ):
            self._post()
            buffer = self._sender.next(size, stream=memory.current_stream(self._device))
            self._room = memory.Room(buffer, self._device)
            self._due = time.monotonic() + _LINGER
            start = 0
        self._used = start + size
        self._note_size += note_size
        self._entries[key] = f'{entry},"data_offsets":[{start},{self._used}]'
        self._room.put(start, tensor, dtype)

    def _post(self) -> None:
        if self._room is None:
            return
        note = "{" + ",".join(f"{key}:{{{entry}}}" for key, entry in self._entries.items()) + "}"
        stream = memory.current_stream(self._device)
        self._room.finish()
        self._sender.post(self._room.buffer, self._used, note.encode(), stream=stream)
        self.drop()
        self._used = self._note_size = 0
        self._entries.clear()


class Unpacker:
    def __init__(self, device: torch.device, views: bool) -> None:
        self._device = device
        self._views = views
        self._parcel: commpool.Buffer | None = None  # One that is only copied from.
        self._whole: torch.Tensor | None = None  # A tensor that is coming in pieces.
        self._ties: dict[int, torch.Tensor] = {}
        self._ready: list[tuple[str, torch.Tensor, bool]] = []  # Last first, and whether to copy.
        self._ended = False

    @property
    def has_more(self) -> bool:
        return bool(self._ready)

    @property
    def gave_the_last(self) -> bool:
        return self._ended and not self._ready

    def take(self) -> tuple[str, torch.Tensor]:
        name, tensor, to_copy = self._ready.pop()
        if self._parcel is not None:  # The caller may have changed the stream.
            self._parcel.record_stream(memory.current_stream(self._device))
        if not self._ready:
            self.drop()
        return name, _copy_of(tensor) if to_copy else tensor

    def drop(self) -> None:
        """Let go of the parcel, which goes back once no view of it is left."""
        self._ready.clear()
        if self._parcel is not None:
            self._parcel.release()
        self._parcel = None

    def unpack(self, parcel: commpool.Buffer, note: bytes) -> None:
        self._parcel = None if self._views else parcel
        storage = (memory.lend if self._views else memory.storage_of)(parcel, self._device)
        try:
            for name, entry in json.loads(note).items():
                self._add(storage, name, entry)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise commpool.Unsupported(
                f"the sender is not commpool.torch.send, or has a dtype that this torch lacks: "
                f"{error!r}"
            ) from None
        self._ready.reverse()
        if not self._ready:
            self.drop()

    def _add(self, storage: torch.UntypedStorage, name: str, entry: dict[str, Any]) -> None:
        dtype, shape, tie = memory.DTYPES[entry["dtype"]], entry["shape"], entry.get("tie")
        start, end = entry["data_offsets"]
        self._ended = entry.get("last", False)
        to_copy = False
        if tie in self._ties:
            tensor = self._ties[tie]
        elif (at := entry.get("at")) is not None:
            if self._whole is None:
                self._whole = torch.empty(shape, dtype=dtype, device=self._device)
            piece = memory.tensor_in(storage, start, end, torch.uint8, [end - start])
            self._whole.view(-1).view(torch.uint8)[at : at + end - start].copy_(piece)
            if at + end - start < self._whole.nbytes:
                return
            tensor, self._whole = self._whole, None
        else:
            tensor = memory.tensor_in(storage, start, end, dtype, shape)
            if tie is not None:
                tensor = _copy_of(tensor)
            else:  # A loop variable keeps the last, which must not hold a bucket.
                to_copy = self._ended or not self._views
        if tie is not None:
            self._ties[tie] = tensor
        self._ready.append((name, tensor, to_copy))


def _copy_of(tensor: torch.Tensor) -> torch.Tensor:
    own = torch.empty_like(tensor)
    memory.copy(own, tensor)
    return own

"""Packs tensors into the parcels of a hand-off, and takes them out again.

Each parcel's note is a safetensors header: a JSON object that gives each tensor's ``dtype``,
``shape`` and ``data_offsets`` in the parcel. It departs from that format in four ways. Tensors are
aligned, so there are gaps. A dtype that safetensors lacks goes by torch's name. A tensor that is
larger than a bucket comes in pieces, each with ``"at"``, its first byte in the whole. And the last
entry of the hand-off has ``"last": true``.
"""

import ctypes
import json
import math
import os
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch

import commpool
from commpool import _native
from commpool.torch._internals.groups import from_dlpack

MAX_NAME_LENGTH = 4096  # Even if JSON escapes every character, the entry fits a note.

_ALIGNMENT = 256  # What CUDA kernels may assume of a tensor.
_HOST_PIECE = 8 << 20  # Small enough that the same few pages come round again.
_LINGER = 0.25  # Seconds. A reader would time out while a slow iterator filled a whole parcel.

_SAFETENSORS = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
_CODES = {
    dtype: _SAFETENSORS.get(name := str(dtype).removeprefix("torch."), name)
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
# By size. Some dtypes have no copy kernel, and these keep every bit of a NaN.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_NOTHING = torch.empty(0, device="cpu")


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def _bytes_of(buffer: commpool.Buffer, stream: int) -> torch.Tensor:
    return from_dlpack(buffer.__dlpack__(stream=stream))


def _pieces(tensor: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    """Views of at most so many bytes that make up the tensor, in row-major order."""
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    if rows := most // tensor[0].nbytes:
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
        self._on_gpu = device.type == "cuda"
        self._room: commpool.Buffer | None = None
        self._address = 0
        self._bytes: torch.Tensor | None = None  # The room, once a copy has needed it so.
        self._used = 0
        self._due = 0.0
        self._entries: dict[str, str] = {}  # Keys and values as JSON, less each closing brace.
        self._note_size = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        key = json.dumps(name)
        entry = f'{{"dtype":"{_CODES[tensor.dtype]}","shape":{[*tensor.shape]}'
        bucket = self._sender.bucket_bytes
        if tensor.nbytes <= bucket:
            self._put(key, entry, tensor)
            return
        at = 0
        for piece in _pieces(tensor, bucket if self._on_gpu else min(bucket, _HOST_PIECE)):
            self._put(key, f'{entry},"at":{at}', piece)
            at += piece.nbytes

    def finish(self) -> None:
        if self._entries:
            self._entries[next(reversed(self._entries))] += ',"last":true'
        self._post()
        self._sender.finish()

    def drop(self) -> None:
        """Let go of the room, which a traceback would otherwise keep leased."""
        self._bytes = None
        if self._room is not None:
            self._room.release()
        self._room = None

    def _put(self, key: str, entry: str, tensor: torch.Tensor) -> None:
        size = tensor.nbytes
        note_size = len(key) + len(entry) + 80  # With the offsets and the mark of the last.
        start = -(-self._used // _ALIGNMENT) * _ALIGNMENT
        if (
            self._room is None
            or start + size > self._room.size
            or self._note_size + note_size > _native.max_note_bytes
            or key in self._entries
            or time.monotonic() > self._due
        ):
            self._post()
            self._room = self._sender.next(size, stream=current_stream(self._device))
            self._address = self._room.address
            self._due = time.monotonic() + _LINGER
            start = 0
        end = self._used = start + size
        self._note_size += note_size
        self._entries[key] = f'{entry},"data_offsets":[{start},{end}]'
        if size == 0:
            return
        if not self._on_gpu and size <= _HOST_PIECE and tensor.is_cpu and tensor.is_contiguous():
            # Each copy empties the caches, which makes the four views below slow.
            ctypes.memmove(self._address + start, tensor.data_ptr(), size)
            return
        if self._bytes is None:
            self._bytes = _bytes_of(self._room, current_stream(self._device))
        if self._on_gpu:  # The iterator may have changed the stream.
            self._room.record_stream(current_stream(self._device))
        bits = _BITS[tensor.element_size()]
        self._bytes[start:end].view(bits).view(tensor.shape).copy_(tensor.view(bits))

    def _post(self) -> None:
        if self._room is None:
            return
        note = "{" + ",".join(f"{key}:{entry}}}" for key, entry in self._entries.items()) + "}"
        stream = current_stream(self._device)
        self._sender.post(self._room, self._used, note.encode(), stream=stream)
        self.drop()
        self._used = self._note_size = 0
        self._entries.clear()


class Unpacker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._whole = _NOTHING  # The bytes of a tensor that is coming in pieces.
        self.ended = False

    def unpack(self, parcel: commpool.Buffer, note: bytes) -> list[tuple[str, torch.Tensor]]:
        """Return the tensors that the parcel holds or completes, last first."""
        data = self._view(parcel)
        try:
            entries = [
                (name, self._tensor(data, **entry)) for name, entry in json.loads(note).items()
            ]
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise commpool.Unsupported(
                f"the sender is not commpool.torch.send, or has a dtype that this torch lacks: "
                f"{error!r}"
            ) from None
        return [(name, tensor) for name, tensor in reversed(entries) if tensor is not None]

    def _view(self, parcel: commpool.Buffer) -> torch.Tensor:
        if parcel.size == 0:
            parcel.release()
            return _NOTHING
        data = _bytes_of(parcel, current_stream(self._device))
        if self._device.type == "cuda":
            # An engine may read on any stream, and Tensor.record_stream does nothing here.
            done = weakref.finalize(
                data.untyped_storage(), _let_go, parcel, self._device, os.getpid()
            )
            done.atexit = False  # type: ignore[misc]
        else:
            parcel.release()
        return data

    def _tensor(
        self,
        data: torch.Tensor,
        dtype: str,
        shape: list[int],
        data_offsets: list[int],
        at: int | None = None,
        last: bool = False,
        **_: Any,
    ) -> torch.Tensor | None:
        kind = _DTYPES[dtype]
        start, end = data_offsets
        self.ended = last
        if start == end:
            return torch.empty(shape, dtype=kind, device=self._device)
        data = data[start:end]
        if at is not None:
            if at == 0:
                size = math.prod(shape) * kind.itemsize
                self._whole = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._whole[at : at + len(data)].copy_(data)
            if at + len(data) < len(self._whole):
                return None
            data, self._whole = self._whole, _NOTHING
        elif last:
            data = data.clone()
        return data.view(kind).view(shape)


def _let_go(parcel: commpool.Buffer, device: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        torch.cuda.synchronize(device)
        parcel.release()

"""Streams named tensors from one process to others on the same device.

Each parcel's note is a safetensors header: a JSON object that gives each tensor's ``dtype``,
``shape`` and ``data_offsets`` in the parcel. It departs from that format in four ways. Tensors are
aligned, so there are gaps. A dtype that safetensors lacks goes by torch's name. A tensor that is
larger than a bucket comes in pieces, each with ``"at"``, its first byte in the whole. And the last
entry of the hand-off has ``"last": true``.
"""

import contextlib
import json
import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

import commpool
from commpool import _native
from commpool.torch._device import resolve_device
from commpool.torch._internals import from_dlpack

_ALIGNMENT = 256  # What CUDA kernels may assume of a tensor.
_MAX_NAME_LENGTH = 4096  # Even if JSON escapes every character, the entry fits a note.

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
    "float8_e5m2": "F8_E5M2",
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


def send(
    name: str,
    tensors: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    *,
    device: torch.device | str | None = "cpu",
    readers: int = 1,
    bucket_bytes: int | None = None,
    timeout: float = 60.0,
    dir: str | os.PathLike[str] | None = None,
) -> None:
    """Stream tensors to the processes that ``receive`` this name, through two reused buckets.

    Returns once every reader has reached the end. The death of a reader is ``Unavailable``.

    Args:
        name: Of the hand-off, in this tenant and the device's pool.
        tensors: Names and tensors, on any device, taken one at a time. A DTensor is gathered, so
            every rank of its mesh makes this call.
        device: Whose pool the buckets come from. The readers name the same one.
        readers: How many to wait for. With 0 this rank only takes part in the gathers.
        bucket_bytes: By default 256 MiB, or an eighth of the pool if that is less.
        timeout: The longest of any one wait, in seconds: for room, readers, or a free bucket.
        dir: The daemon's directory. By default $COMMPOOL_DIR, then /run/commpool.
    """
    items = tensors.items() if isinstance(tensors, Mapping) else tensors
    where = resolve_device(device)
    with contextlib.ExitStack() as stack:
        packer = None
        if readers != 0:
            session = stack.enter_context(commpool.connect(dir, timeout=timeout))
            sender = session.send(
                name, where, readers=readers, bucket_bytes=bucket_bytes, timeout=timeout
            )
            packer = _Packer(stack.enter_context(sender), where)
            stack.callback(packer.drop)
        for key, tensor in items:
            whole = _plain(key, tensor)
            if packer is not None:
                packer.add(key, whole)
        if packer is not None:
            packer.finish()


def receive(
    name: str,
    *,
    device: torch.device | str | None = "cpu",
    timeout: float = 60.0,
    dir: str | os.PathLike[str] | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and tensors of one ``send``, in order, as ``load_weights`` takes them.

    Most tensors are views of a bucket, for reading. Each stays right for as long as it is kept, and
    the sender waits meanwhile: copy what you keep. The last is a copy, so that a loop variable holds
    no bucket. If the sender dies this raises ``Unavailable``: it ends only after the whole.

    ``timeout`` is the longest of any one wait, in seconds.
    """
    where = resolve_device(device)
    with (
        commpool.connect(dir, timeout=timeout) as session,
        session.receive(name, where, timeout=timeout) as receiver,
    ):
        unpacker = _Unpacker(where)
        while (parcel := receiver.next(stream=_stream(where))) is not None:
            tensors = unpacker.unpack(*parcel)
            del parcel
            try:
                while tensors:
                    yield tensors.pop()
            except GeneratorExit:
                # One who stops asking after the last tensor, as zip() does, has reached the end.
                if unpacker.ended and not tensors:
                    with contextlib.suppress(commpool.Error):
                        receiver.next()
                raise


def _stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def _bytes_of(buffer: commpool.Buffer, stream: int) -> torch.Tensor:
    return from_dlpack(buffer.__dlpack__(stream=stream))


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor, with no gradient and with its bits as they read."""
    if not isinstance(name, str) or len(name) > _MAX_NAME_LENGTH:
        raise commpool.InvalidArgument(
            f"a tensor's name is a str of at most {_MAX_NAME_LENGTH} characters, not {name!r:.80}"
        )
    if not isinstance(tensor, torch.Tensor):
        raise commpool.InvalidArgument(f"cannot send {name!r}: it is a {type(tensor).__name__}")
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    if type(tensor) is not torch.Tensor:
        fault = f"it is a {type(tensor).__name__}: send the plain tensors inside it"
    elif tensor.is_quantized:
        fault = "it is quantized: send its int_repr() and its scales"
    elif tensor.layout != torch.strided or tensor.is_nested:
        fault = "it is not dense"
    elif tensor.is_meta:
        fault = "it is on the meta device, and has no data"
    else:
        return tensor.resolve_conj().resolve_neg()
    raise commpool.InvalidArgument(f"cannot send {name!r}: {fault}")


class _Packer:
    """Fills parcels. It posts one only when it has more to add, so that it can mark the last."""

    def __init__(self, sender: commpool.Sender, device: torch.device) -> None:
        self._sender = sender
        self._device = device
        self._room: commpool.Buffer | None = None
        self._bytes = torch.empty(0)
        self._used = 0
        self._entries: dict[str, str] = {}  # Each as JSON, less its closing brace.
        self._note_size = 0

    def add(self, name: str, tensor: torch.Tensor) -> None:
        entry = f'{json.dumps(name)}:{{"dtype":"{_CODES[tensor.dtype]}","shape":{[*tensor.shape]}'
        size = tensor.nbytes
        if size <= self._sender.bucket_bytes:
            place = self._place(name, entry, size)
            if size:
                bits = _BITS[tensor.element_size()]
                place.view(bits).view(tensor.shape).copy_(tensor.view(bits))
            return
        flat = tensor.view(_BITS[tensor.element_size()]).contiguous().view(-1).view(torch.uint8)
        # Small enough to leave a host hand-off's pages few, and to go round a held bucket.
        step = self._sender.bucket_bytes
        step = step if self._device.type == "cuda" else min(step, 8 << 20)
        for at in range(0, size, step):
            piece = flat[at : at + step]
            self._place(name, f'{entry},"at":{at}', len(piece)).copy_(piece)

    def finish(self) -> None:
        if self._entries:
            self._entries[next(reversed(self._entries))] += ',"last":true'
        self._post()
        self._sender.finish()

    def drop(self) -> None:
        """Let go of the room, which a traceback would otherwise keep leased."""
        self._bytes = torch.empty(0)
        if self._room is not None:
            self._room.release()
        self._room = None

    def _place(self, name: str, entry: str, size: int) -> torch.Tensor:
        note_size = len(entry) + 80  # With the offsets and the mark of the last.
        start = -(-self._used // _ALIGNMENT) * _ALIGNMENT
        if (
            self._room is None
            or start + size > self._room.size
            or self._note_size + note_size > _native.max_note_bytes
            or name in self._entries
        ):
            self._post()
            stream = _stream(self._device)
            self._room = self._sender.next(size, stream=stream)
            self._bytes = _bytes_of(self._room, stream)
            start = 0
        if self._device.type == "cuda":
            self._room.record_stream(_stream(self._device))  # The iterator may have changed it.
        self._used = start + size
        self._note_size += note_size
        self._entries[name] = f'{entry},"data_offsets":[{start},{self._used}]'
        return self._bytes[start : self._used]

    def _post(self) -> None:
        if self._room is None:
            return
        note = "{" + "},".join(self._entries.values()) + "}}"
        self._sender.post(self._room, self._used, note.encode(), stream=_stream(self._device))
        self.drop()
        self._used = self._note_size = 0
        self._entries.clear()


class _Unpacker:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._whole = torch.empty(0)  # The bytes of a tensor that is coming in pieces.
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
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        data = _bytes_of(parcel, _stream(self._device))
        if self._device.type == "cuda":
            # An engine may read on any stream, and Tensor.record_stream does nothing here.
            done = weakref.finalize(
                data.untyped_storage(), _let_go, parcel, self._device, os.getpid()
            )
            done.atexit = False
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
            data, self._whole = self._whole, torch.empty(0)
        elif last:
            data = data.clone()
        return data.view(kind).view(shape)


def _let_go(parcel: commpool.Buffer, device: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        torch.cuda.synchronize(device)
        parcel.release()

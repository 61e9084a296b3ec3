"""How tensors lie in shared memory, in a parcel and in a version alike."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator, Sequence

import torch

import commpool
from commpool.torch._internals.groups import from_dlpack
from commpool.torch._weights import returns

HOST_PIECE = 8 << 20  # Small enough that the same few pages come round again.

_GPU_PIECE = 64 << 20  # What a cast may take of a GPU's memory.
_ALIGNMENT = 256  # What CUDA kernels may assume of a tensor.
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
DTYPES = {code: dtype for dtype, code in _CODES.items()}
# By size. Some dtypes have no copy kernel, and these keep every bit of a NaN.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT


def describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    """The first members of a tensor's entry in a safetensors header."""
    return f'"dtype":"{_CODES[dtype]}","shape":{[*shape]}'


def current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.element_size()])


def paired_pieces(
    target: torch.Tensor, source: torch.Tensor, most: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching views of two tensors of one shape. The target's have at most so many bytes."""
    if target.nbytes <= most:
        yield target, source
    elif rows := most // target[0].nbytes:
        yield from zip(target.split(rows), source.split(rows), strict=True)
    else:
        for pair in zip(target, source, strict=True):
            yield from paired_pieces(*pair, most)


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """Bit for bit, unless the dtypes differ."""
    if source.is_cuda and target.is_cpu:
        _download(target, source, non_blocking)
    elif target.dtype == source.dtype:
        bits_of(target).copy_(bits_of(source))
    else:
        target.copy_(source)


def _download(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    """Left to itself, torch would cast on the CPU, and go through pageable memory for a stride."""
    for to, piece in paired_pieces(target, source, _GPU_PIECE):
        bits = bits_of(piece.to(target.dtype))
        if to.is_contiguous():
            bits_of(to).copy_(bits, non_blocking=non_blocking)
        else:
            pinned = torch.empty(bits.shape, dtype=bits.dtype, device="cpu", pin_memory=True)
            bits_of(to).copy_(pinned.copy_(bits))


class Room:
    """A buffer that tensors are written to. A GPU's copies are only queued, until ``finish``."""

    def __init__(self, buffer: commpool.Buffer, device: torch.device) -> None:
        self.buffer = buffer
        self._device = device
        self._address = None if device.type == "cuda" else buffer.address
        self._streams: set[torch.cuda.Stream] = set()

    def __enter__(self) -> "Room":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def finish(self) -> None:
        while self._streams:
            self._streams.pop().synchronize()

    def release(self) -> None:
        """Let go of the buffer, which a traceback would otherwise keep leased."""
        with contextlib.suppress(RuntimeError):  # A GPU that has failed writes no more.
            self.finish()
        vars(self).pop("_bytes", None)
        self.buffer.release()

    @functools.cached_property
    def _bytes(self) -> torch.Tensor:
        return from_dlpack(self.buffer.__dlpack__(stream=current_stream(self._device)))

    def view(self, start: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        if self._address is None:  # An iterator of tensors may have changed the stream.
            self.buffer.record_stream(current_stream(self._device))
        end = start + math.prod(shape) * dtype.itemsize
        return self._bytes[start:end].view(dtype).view(shape)

    def put(self, start: int, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        size = tensor.nbytes
        if size == 0:
            return
        if (
            self._address is not None
            and size <= HOST_PIECE
            and tensor.dtype == dtype
            and tensor.is_cpu
            and tensor.is_contiguous()
        ):
            # Each copy empties the caches, which makes the views below slow.
            ctypes.memmove(self._address + start, tensor.data_ptr(), size)
        else:
            self.write(self.view(start, dtype, tensor.shape), tensor)

    def write(self, view: torch.Tensor, tensor: torch.Tensor) -> None:
        if view.is_cuda:
            self._streams.add(torch.cuda.current_stream(view.device))
        elif tensor.is_cuda:
            stream = torch.cuda.current_stream(tensor.device)
            if stream not in self._streams:
                self.buffer.pin(str(tensor.device))
                self._streams.add(stream)
        copy(view, tensor, non_blocking=True)


def storage_of(buffer: commpool.Buffer, device: torch.device) -> torch.UntypedStorage:
    if buffer.size == 0:
        return torch.UntypedStorage(0, device=device)
    return from_dlpack(buffer.__dlpack__(stream=current_stream(device))).untyped_storage()


def lend(
    buffer: commpool.Buffer, device: torch.device, pinned: bool = False
) -> torch.UntypedStorage:
    """A storage for the caller's tensors. The buffer is given back once none of them is left."""
    storage = storage_of(buffer, device)
    if buffer.size and (pinned or device.type == "cuda"):
        returns.after_last_use(storage, buffer, current_stream(device))
    else:
        buffer.release()
    return storage


def tensor_in(
    storage: torch.UntypedStorage, start: int, end: int, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    """A view with a storage of its own, so that saving it takes no other tensor along."""
    if not 0 <= start <= end <= len(storage) or end - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"bytes {start} to {end} are no tensor of shape {shape}")
    if start == end:
        return torch.empty(shape, dtype=dtype, device=storage.device)
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage[start:end]).view(shape)

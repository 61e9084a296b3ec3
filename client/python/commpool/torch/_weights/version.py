"""The format of a version: a safetensors header, then the tensors. See docs/weights.md."""

import ctypes
import json
import math
import struct
from collections.abc import Container, Hashable, Sequence
from typing import Any

import torch

import commpool
from commpool.torch._core import collector
from commpool.torch._weights import items, memory

_FORMAT = "1"
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")
_MALFORMED = ValueError, TypeError, KeyError, AttributeError


class Layout:
    """Gives each tensor its place, counted from the end of the header."""

    def __init__(self) -> None:
        self.size = 0
        self._entries = {_METADATA: f'"format":"pt","commpool":"{_FORMAT}"'}

    @staticmethod
    def check_name(name: str, earlier: Container[str]) -> None:
        if name == _METADATA:
            raise items.refusal(name, "that name is reserved for the header")
        if name in earlier:
            raise items.refusal(name, "the name comes twice")

    def add(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> int:
        """Return where the tensor starts."""
        start = memory.aligned(self.size)
        self.size = start + math.prod(shape) * dtype.itemsize
        self.place(name, dtype, shape, start)
        return start

    def place(self, name: str, dtype: torch.dtype, shape: Sequence[int], start: int) -> None:
        """For a writer that lays out the data by itself."""
        offsets = f'"data_offsets":[{start},{start + math.prod(shape) * dtype.itemsize}]'
        self._entries[name] = f"{memory.describe(dtype, shape)},{offsets}"

    def tie(self, name: str, earlier: str) -> None:
        self._entries[name] = self._entries[earlier]

    def header(self) -> bytes:
        entries = (f"{json.dumps(name)}:{{{entry}}}" for name, entry in self._entries.items())
        text = "{" + ",".join(entries) + "}"
        text = text.ljust(memory.aligned(_LENGTH.size + len(text)) - _LENGTH.size)
        return _LENGTH.pack(len(text)) + text.encode()


class Index:
    """The header of a version. It makes a tensor only when it is asked for one."""

    @collector.paused()
    def __init__(self, storage: torch.UntypedStorage, name: str) -> None:
        self.storage = storage
        self._name = name
        self._made: dict[Hashable, torch.Tensor] = {}
        try:
            (length,) = _LENGTH.unpack(_read(storage, 0, _LENGTH.size))
            self.base = _LENGTH.size + length
            self.entries: dict[str, Any] = json.loads(_read(storage, _LENGTH.size, self.base))
            """In the order in which the tensors were given."""
            if (found := self.entries.pop(_METADATA)["commpool"]) != _FORMAT:
                raise ValueError(f"its format is {found}, and this release reads {_FORMAT}")
        except _MALFORMED as error:
            raise self._foreign(error) from None

    def tensor(self, key: str) -> torch.Tensor:
        entry = self.entries[key]
        try:
            start, end = entry["data_offsets"]
            # Tied tensors begin at the same byte. An empty one has no byte, and so no tie.
            place = key if start == end else start
            if place not in self._made:
                span = self.base + start, self.base + end
                dtype = memory.DTYPES[entry["dtype"]]
                self._made[place] = memory.tensor_in(self.storage, *span, dtype, entry["shape"])
        except _MALFORMED as error:
            raise self._foreign(error) from None
        return self._made[place]

    def _foreign(self, error: Exception) -> commpool.Error:
        return commpool.Unsupported(
            f"{self._name!r} is not from commpool.torch.publish, or is from a newer commpool or "
            f"torch: {error!r}"
        )


def _read(storage: torch.UntypedStorage, start: int, end: int) -> bytes:
    data = memory.tensor_in(storage, start, end, torch.uint8, [end - start]).cpu()
    return ctypes.string_at(data.data_ptr(), end - start)

"""The format of a version: a safetensors header, then the tensors. See docs/weights.md."""

import ctypes
import json
import math
import struct
from collections.abc import Hashable, Sequence

import torch

import commpool
from commpool.torch._weights import items, memory

_FORMAT = "1"
_METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")


class Layout:
    """Gives each tensor its place, counted from the end of the header."""

    def __init__(self) -> None:
        self.size = 0
        self._entries = {_METADATA: f'"format":"pt","commpool":"{_FORMAT}"'}
        self._by_identity: dict[Hashable, str] = {}

    def add(
        self, name: str, dtype: torch.dtype, shape: Sequence[int], identity: Hashable
    ) -> int | None:
        """Return where the tensor starts, or None if it is tied to one that has a place."""
        if name in self._entries:
            why = (
                "that name is reserved for the header"
                if name == _METADATA
                else "the name comes twice"
            )
            raise items.refusal(name, why)
        if entry := self._by_identity.get(identity):
            self._entries[name] = entry
            return None
        start = memory.aligned(self.size)
        self.size = start + math.prod(shape) * dtype.itemsize
        entry = f'{memory.describe(dtype, shape)},"data_offsets":[{start},{self.size}]'
        self._entries[name] = self._by_identity[identity] = entry
        return start

    def header(self) -> bytes:
        entries = (f"{json.dumps(name)}:{{{entry}}}" for name, entry in self._entries.items())
        text = "{" + ",".join(entries) + "}"
        text = text.ljust(memory.aligned(_LENGTH.size + len(text)) - _LENGTH.size)
        return _LENGTH.pack(len(text)) + text.encode()


def entries_of(header: bytes) -> dict[str, dict[str, object]]:
    return dict(json.loads(header[_LENGTH.size :]))


def tensors_in(storage: torch.UntypedStorage, name: str) -> dict[str, torch.Tensor]:
    """The tensors of a version, in the order in which they were given. It reads only the header."""
    tensors = {}
    try:
        (length,) = _LENGTH.unpack(_read(storage, 0, _LENGTH.size))
        base = _LENGTH.size + length
        entries = json.loads(_read(storage, _LENGTH.size, base))
        if (found := entries.pop(_METADATA)["commpool"]) != _FORMAT:
            raise ValueError(f"its format is {found}, and this release reads {_FORMAT}")
        placed: dict[int, torch.Tensor] = {}
        for key, entry in entries.items():
            start, end = entry["data_offsets"]
            dtype = memory.DTYPES[entry["dtype"]]
            tensor = memory.tensor_in(storage, base + start, base + end, dtype, entry["shape"])
            # Tied tensors begin at the same byte. An empty one has no byte, and so no tie.
            tensors[key] = tensor if start == end else placed.setdefault(start, tensor)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise commpool.Unsupported(
            f"{name!r} is not from commpool.torch.publish, or is from a newer commpool or torch: "
            f"{error!r}"
        ) from None
    return tensors


def _read(storage: torch.UntypedStorage, start: int, end: int) -> bytes:
    data = memory.tensor_in(storage, start, end, torch.uint8, [end - start]).cpu()
    return ctypes.string_at(data.data_ptr(), end - start)

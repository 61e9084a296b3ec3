"""Keeps the heap from growing while an iterator makes and drops host tensors."""

import ctypes
import mmap
from pathlib import Path

import torch

_LEAST = 1 << 20  # Smaller holes are not worth the time.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Heap:
    """glibc often cannot put an aligned block in the hole that one of the same size has left.

    Those holes stay resident, and can add up to much of the model. So they are given back.
    """

    def __init__(self) -> None:
        self._largest = 0
        self._base = _private_bytes()

    def note(self, tensor: torch.Tensor) -> None:
        """Call it with each tensor that the iterator yields."""
        if _trim is None or not tensor.is_cpu or tensor.nbytes < _LEAST:
            return
        self._largest = max(self._largest, tensor.nbytes)
        if _private_bytes() - self._base > 1.5 * self._largest:
            _trim(ctypes.c_size_t(0))
            self._base = _private_bytes() - tensor.nbytes


def _private_bytes() -> int:
    _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE

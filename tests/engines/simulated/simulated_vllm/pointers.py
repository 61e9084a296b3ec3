"""Triton's interpreter copies a kernel's tensors to the host, but not what they point to."""

import ctypes
import types

import numpy as np
import torch
from triton.runtime import interpreter


def let_the_interpreter_follow_them():
    driver, plain = ctypes.CDLL("libcuda.so.1"), interpreter._interpreter

    def mirror(pointers, mask, itemsize):
        """The first address that is used, and the bytes from there. None if it is the host's."""
        used = pointers[np.broadcast_to(mask, pointers.shape)]
        first = ctypes.c_uint64(used.min() if used.size else 0)
        if not used.size or driver.cuMemGetAddressRange_v2(None, None, first) != 0:
            return None
        copy = np.empty(int(used.max()) - first.value + itemsize, np.uint8)
        torch.cuda.current_stream().synchronize()
        assert driver.cuMemcpyDtoH_v2(copy.ctypes, first, ctypes.c_size_t(copy.size)) == 0
        return first, copy, pointers - np.uint64(first.value) + np.uint64(copy.ctypes.data)

    def load(pointers, mask, other, dtype):
        found = mirror(pointers, mask, other.itemsize)
        return plain.load(found[2] if found else pointers, mask, other, dtype)

    def store(pointers, values, mask):
        if not (found := mirror(pointers, mask, values.itemsize)):
            return plain.store(pointers, values, mask)
        first, copy, moved = found
        plain.store(moved, values, mask)
        assert driver.cuMemcpyHtoD_v2(first, copy.ctypes, ctypes.c_size_t(copy.size)) == 0
        assert driver.cuCtxSynchronize() == 0

    interpreter._interpreter = types.SimpleNamespace(**vars(plain) | {"load": load, "store": store})

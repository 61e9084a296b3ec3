"""The simulated driver, loaded into a process that was started without it."""

import ctypes

from harness import SIM

_NON_BLOCKING = 1  # As all of torch's streams are, but the default one.


class Driver:
    """Makes the first simulated GPU current. libcommpool then finds this driver by its name."""

    def __init__(self):
        self._library = ctypes.CDLL(SIM / "libcuda.so.1")
        assert ctypes.CDLL("libcuda.so.1")._handle == self._library._handle, "another is loaded"
        context = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)

    def _call(self, name, *arguments):
        assert getattr(self._library, name)(*arguments) == 0, name

    def new_stream(self):
        stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
        return stream.value

    def fill(self, address, size, byte, stream):
        pointer = ctypes.c_void_p
        self._call(
            "cuMemsetD8Async", pointer(address), byte, ctypes.c_size_t(size), pointer(stream)
        )

    def read(self, address, size, stream):
        """Queues a copy to the host. The result has the bytes once the stream is synchronized."""
        copy, pointer = ctypes.create_string_buffer(size), ctypes.c_void_p
        size = ctypes.c_size_t(size)
        self._call("cuMemcpyDtoHAsync_v2", copy, pointer(address), size, pointer(stream))
        return copy

    def synchronize(self, stream):
        self._call("cuStreamSynchronize", ctypes.c_void_p(stream))


def address_of(capsule):
    """Where a DLPack capsule's data is."""
    contents = ctypes.pythonapi.PyCapsule_GetPointer
    contents.argtypes = [ctypes.py_object, ctypes.c_char_p]
    contents.restype = ctypes.POINTER(ctypes.c_uint64)
    return contents(capsule, b"dltensor")[0]

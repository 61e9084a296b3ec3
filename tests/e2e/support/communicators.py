"""NCCL communicators for a process that was started on the simulated driver."""

import ctypes

from commpool import _native

_cuda, _nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnccl.so.2")


class _Id(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def new_id():
    """As text, which can go to another process."""
    id = _Id()
    assert _nccl.ncclGetUniqueId(ctypes.byref(id)) == 0
    return bytes(id).hex()


def join(id, rank, size):
    """Makes the first GPU current on this thread, and returns a communicator's address."""
    context, communicator = ctypes.c_void_p(), ctypes.c_void_p()
    assert _cuda.cuInit(0) == _cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert _cuda.cuCtxSetCurrent(context) == 0
    id = _Id.from_buffer_copy(bytes.fromhex(id))
    assert _nccl.ncclCommInitRank(ctypes.byref(communicator), size, id, rank) == 0
    return communicator.value


def destroy(communicator):
    """Fails if the communicator is in error, or has collectives queued."""
    assert _nccl.ncclCommDestroy(ctypes.c_void_p(communicator)) == 0
    _native.communicator_ended(communicator)


def leave(communicator):
    """Undoes `join`, whatever state the communicator is in."""
    assert _nccl.ncclCommAbort(ctypes.c_void_p(communicator)) == 0
    _native.communicator_ended(communicator)
    assert _cuda.cuDevicePrimaryCtxRelease_v2(0) == 0

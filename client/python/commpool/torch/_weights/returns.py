"""Gives back the memory that a GPU may still be reading, so that no free has to wait for the GPU.

A reader may use any stream, so the whole device must be waited for. A tensor can die anywhere, and
that wait would break a CUDA graph that is being captured. So a thread waits, between captures.
"""

import contextlib
import functools
import os
import queue
import time
import weakref

import torch

import commpool
from commpool.torch._core import background, graphs
from commpool.torch._internals.memory import gpus_in_use

_CAPTURE_POLL = 0.02  # Seconds.

_Unused = queue.SimpleQueue[contextlib.ExitStack | None]


def after_last_use(storage: torch.UntypedStorage, buffer: commpool.Buffer, stream: int) -> None:
    """Release the buffer once the storage is gone, and the work that was queued by then is done."""
    graphs.follow()
    loan = contextlib.ExitStack()
    # Closing its session releases the buffer too. After that, only an export keeps the memory.
    loan.callback([buffer.__dlpack__(stream=stream)].clear)
    loan.callback(buffer.release)
    # SimpleQueue.put is safe in a finalizer. A forked child's copy of the queue is never read.
    done = weakref.finalize(storage, _unused(os.getpid()).put, loan)
    done.atexit = False  # type: ignore[misc]


@functools.cache
def _unused(_pid: int) -> _Unused:
    unused: _Unused = queue.SimpleQueue()
    background.start("commpool-returns", lambda: _serve(unused), lambda: unused.put(None))
    return unused


def _serve(unused: _Unused) -> None:
    while (loan := unused.get()) is not None:
        while not _end(loan):
            time.sleep(_CAPTURE_POLL)


def _end(loan: contextlib.ExitStack) -> bool:
    with graphs.none_beginning() as capturing:
        if capturing:
            return False
        for gpu in gpus_in_use():
            # A GPU that has failed runs nothing. The application's own next call will tell it.
            with contextlib.suppress(RuntimeError):
                torch.cuda.synchronize(gpu)
        loan.close()
    return True

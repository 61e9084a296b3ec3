"""Counts what one process spends: CPU time, and the bytes on each link of a simulated GPU."""

import collections
import contextlib
import time

import simulated_gpu
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MOVES_NOTHING = "empty", "set_", "resize", "record_stream", "wait_tensor", "barrier", "_wrap_"


def _on_gpu(things):
    return [x for x in tree_leaves(things) if torch.is_tensor(x) and x.is_cuda]


class _Operators(TorchDispatchMode):
    """Within a GPU, a byte that is read and then written counts once, as in a copy's speed."""

    def __init__(self, spent):
        super().__init__()
        self._spent = spent

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It comes back as operators on plain tensors.
        result = func(*args, **(kwargs or {}))
        name, given = func.__name__, _on_gpu((args, kwargs))
        if any(word in name for word in _MOVES_NOTHING):
            return result
        storages = {x.untyped_storage() for x in given}
        made = [x for x in _on_gpu(result) if x.untyped_storage() not in storages]
        if "c10d" in func.namespace:
            whole = sum(x.nbytes for x in made or _on_gpu(args[0]))
            self._spent["gathered"] += 2 * whole if "reduce" in name else whole
        elif made or func._schema.is_mutable:
            everything = [x for x in tree_leaves((args, result)) if torch.is_tensor(x)]
            if all(x.is_cuda or x.dim() == 0 for x in everything):
                self._spent["within"] += sum(x.nbytes for x in given + made) / 2
        return result


class Meter:
    def __init__(self):
        self._spent = collections.Counter()

    @contextlib.contextmanager
    def running(self, count_bytes):
        """To count bytes takes much CPU time, so one run is good for only one of the two."""
        links = "bytes_to_host", "bytes_to_gpu"
        crossed, began = sum(map(simulated_gpu.count, links)), time.process_time()
        with _Operators(self._spent) if count_bytes else contextlib.nullcontext():
            yield
        self._spent["cpu"] += time.process_time() - began
        self._spent["host"] += sum(map(simulated_gpu.count, links)) - crossed

    def take(self):
        """What has been spent since the last call."""
        spent, self._spent = self._spent, collections.Counter()
        return spent

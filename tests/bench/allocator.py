"""Replays traces through torch's own CUDA allocator, and through a pool, on a GPU's streams."""

import functools
import itertools
from collections import defaultdict

import torch
import torch.distributed as dist

import commpool.torch
from commpool.trace import Trace


class MemPool:
    """The peer: PyTorch's caching allocator over ncclMemAlloc, registered with a communicator."""

    name = "registered `MemPool`"

    def __init__(self, group, device):
        self._backend = group._get_backend(device)
        self._device = device
        dist.all_reduce(torch.zeros(1, device=device), group=group)  # Makes the communicator.
        self._pool = torch.cuda.MemPool(self._backend.mem_allocator)
        self._backend.register_mem_pool(self._pool)

    @staticmethod
    def obstacle(group, device):
        """Why there can be none, or None."""
        try:
            _ = group._get_backend(device).mem_allocator
        except RuntimeError:  # Its message blames NCCL's version.
            return "this torch makes a registered MemPool only on a GPU with multicast"
        return None

    def scope(self):
        """Sends this thread's allocations to the pool."""
        return torch.cuda.use_mem_pool(self._pool, self._device)

    def reserved_bytes(self):
        return sum(segment["total_size"] for segment in self._pool.snapshot())

    def close(self):
        torch.cuda.synchronize(self._device)
        self._backend.deregister_mem_pool(self._pool)
        del self._pool


def replay(events, streams, empty, mark_step=lambda: None):
    """Makes and drops the events' tensors, each on the stream that FSDP2 had current."""
    live = {}
    for event in events:
        if event.op == "step":
            mark_step()
            continue
        with torch.cuda.stream(streams[event.stream]):
            if event.op == "alloc":
                live[event.id] = empty(event.bytes, dtype=torch.uint8)
            else:
                del live[event.id]


def new_streams():
    return defaultdict(torch.cuda.Stream)


def mem_pool_bytes(trace, device):
    peer = MemPool(dist.group.WORLD, device)
    with peer.scope():
        replay(trace.pooled(), new_streams(), functools.partial(torch.empty, device=device))
    reserved = peer.reserved_bytes()
    peer.close()
    torch.cuda.empty_cache()
    return reserved


def _stock_bytes(trace, device):
    """On the streams that only gather. The others' memory also serves activations."""
    events = [event for event in trace.pooled() if event.op == "alloc"]
    others = {event.stream for event in events if event.kind != "ag_out"}
    gathering = {event.stream for event in events} - others
    streams = new_streams()
    # The simulated GPU would fill what is freed with poison, were it not in a pool of its own.
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        replay(trace.pooled(), streams, functools.partial(torch.empty, device=device))
    handles = {streams[name].cuda_stream for name in gathering}
    reserved = sum(s["total_size"] for s in pool.snapshot() if s["stream"] in handles)
    del pool
    torch.cuda.empty_cache()
    return reserved


def _alone():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    return device


def reserved_by_torch(paths):
    """For each trace, the bytes of a registered MemPool and of stock FSDP2."""
    device, traces = _alone(), map(Trace.read, paths)
    results = [(mem_pool_bytes(trace, device), _stock_bytes(trace, device)) for trace in traces]
    dist.destroy_process_group()
    return results


def reserved_eager_and_captured(path):
    """A pool's bytes in the trace's last step, and the most with one more captured in a graph."""
    device, streams, events = _alone(), new_streams(), list(Trace.read(path).pooled())
    first_step = list(itertools.takewhile(lambda event: event.op != "step", events))
    with commpool.torch.Pool(device=device) as pool:
        replay(events, streams, pool.empty, pool.mark_step)
        eager, captured = pool.stats().reserved_bytes, []

        def empty(*arguments, **options):
            tensor = pool.empty(*arguments, **options)
            tensor[:1].zero_()
            captured.append(pool.stats().reserved_bytes)
            return tensor

        torch.cuda.synchronize()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            origin = torch.cuda.current_stream()
            for stream in streams.values():
                stream.wait_stream(origin)
            replay(first_step, streams, empty)
            for stream in streams.values():
                origin.wait_stream(stream)
        pool.unpin()
    dist.destroy_process_group()
    return eager, max(captured)

"""Measures commpool on a GPU, beside a MemPool that is registered with NCCL. One GPU is enough."""

import functools
from collections import defaultdict

import torch
import torch.distributed as dist
from fsdp_step import on_ranks, step_row, time_steps
from handoff import GiB, device_row
from idle import idle_row
from layout import TRACES, Daemon
from table import Row, Table, Target, at_most, size
from tensors import compare_empty

import commpool.torch
from commpool.torch import _internals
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

    def scope(self):
        """Sends this thread's allocations to the pool."""
        return torch.cuda.use_mem_pool(self._pool, self._device)

    def reserved_bytes(self):
        return sum(segment["total_size"] for segment in self._pool.snapshot())

    def close(self):
        torch.cuda.synchronize(self._device)
        self._backend.deregister_mem_pool(self._pool)
        del self._pool


def _hook(model, peer):
    """Gives FSDP2 its stock collectives, with operands from the peer."""

    class FromPeer:
        def allocate(self, size, *, dtype, device):
            with peer.scope():  # Entered here, since backward runs on a thread of its own.
                return torch.empty(size, dtype=dtype, device=device)

    class AllGather(FromPeer, type(_internals.stock_all_gather)):
        pass

    class ReduceScatter(FromPeer, type(_internals.stock_reduce_scatter)):
        pass

    for unit in _internals.units(model):
        unit.comms = AllGather(), ReduceScatter()


def _replay(trace, device, empty, mark_step):
    """Makes and drops the trace's tensors, each on the stream that FSDP2 had current."""
    module = torch.get_device_module(device)
    streams = defaultdict(module.Stream)
    live = {}
    for event in trace.pooled():
        if event.op == "step":
            mark_step()
            continue
        with module.stream(streams[event.stream]):
            if event.op == "alloc":
                live[event.id] = empty(event.bytes, dtype=torch.uint8)
            else:
                del live[event.id]


def _reserved(path, device, peer):
    trace = Trace.read(path)
    with commpool.torch.Pool(device=device) as pool:
        _replay(trace, device, pool.empty, pool.mark_step)
        ours = pool.stats().reserved_bytes
    with peer.scope():
        _replay(trace, device, functools.partial(torch.empty, device=device), lambda: None)
    measure = f"Reserved in a steady step, `{path.stem}`"
    below = Target("below the peer", lambda row: row.ratio < 1)
    return [
        Row(measure, size, ours, "live peak", trace.peak_live_bytes, at_most(1.01)),
        Row("The same", size, ours, peer.name, peer.reserved_bytes(), below),
    ]


def compare(device, new_peer, trace, rounds):
    """Runs on every rank. `new_peer` makes an object like `MemPool`."""
    peer = new_peer(dist.group.WORLD, device)
    rows = _reserved(trace, device, peer)
    peer.close()

    peer = new_peer(dist.group.WORLD, device)
    with commpool.torch.Pool(device=device) as pool:
        rows.append(compare_empty(pool, 10 * rounds, peer.name, at_most(1.5), peer.scope))
    peer.close()

    peers = []

    def set_up(model):
        peers.append(new_peer(_internals.units(model)[0].process_group, device))
        _hook(model, peers[0])

    times = time_steps(device, rounds, {"peer": set_up})
    rows.append(step_row("FSDP2 step", times["commpool"], peer.name, times["peer"], at_most(1)))
    peers[0].close()
    return Table.of(rows)


def gpu(quick=False):
    """Returns None where there is no GPU."""
    if not torch.cuda.is_available():
        print("Skipped: torch sees no GPU.\n")
        return None
    trace = TRACES / "llama3_8b_default.csv"
    work = functools.partial(compare, new_peer=MemPool, trace=trace, rounds=2 if quick else 150)
    with Daemon("--warm-for", "0") as daemon:
        table = on_ranks(daemon, work, gpu=True)
        idle = idle_row(daemon)
    # The source and the peer's target are both on the card, so a small one gets less than 8 GiB.
    total = min(8 * GiB, torch.cuda.mem_get_info()[0] // 3 // GiB * GiB)
    with Daemon() as daemon:
        rows = [idle, device_row(daemon, torch.device("cuda:0"), total, 2 if quick else 21)]
    lines = [*table.lines, *(row.cells() for row in rows)]
    missed = table.missed + sum(row.missed for row in rows)
    return Table(table.header, lines, missed, torch.cuda.get_device_name())


if __name__ == "__main__" and (table := gpu()):
    print(table.markdown())

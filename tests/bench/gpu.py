"""Measures commpool on a GPU, beside a MemPool that is registered with NCCL. One GPU is enough."""

import argparse
import functools
import os
from unittest import mock

import switch
import torch
import torch.distributed as dist
from allocator import MemPool, mem_pool_bytes, new_streams, replay
from fsdp_step import on_ranks, step_row, time_steps
from handoff import GiB, device_row
from idle import idle_row
from layout import TRACES, Daemon
from table import Row, Table, Target, at_most, size
from tensors import compare_empty

import commpool.torch
from commpool.torch import _internals
from commpool.trace import Trace


def _hook(model, peer):
    """Gives FSDP2 its stock collectives, with operands from the peer."""

    class FromPeer:
        def allocate(self, size, *, dtype, device):
            with peer.scope():  # Entered here, since backward runs on a thread of its own.
                return torch.empty(size, dtype=dtype, device=device)

    class AllGather(FromPeer, type(_internals.fsdp.stock_all_gather)):
        pass

    class ReduceScatter(FromPeer, type(_internals.fsdp.stock_reduce_scatter)):
        pass

    for unit in _internals.fsdp.units(model):
        unit.comms = AllGather(), ReduceScatter()


def _reserved(path, device, with_peer):
    trace = Trace.read(path)
    with commpool.torch.Pool(device=device) as pool:
        replay(trace.pooled(), new_streams(), pool.empty, pool.mark_step)
        ours = pool.stats().reserved_bytes
    measure = f"Reserved in a steady step, `{path.stem}`"
    yield Row(measure, size, ours, "live peak", trace.peak_live_bytes, at_most(1.01))
    if with_peer:
        below = Target("below the peer", lambda row: row.ratio < 1)
        yield Row("The same", size, ours, MemPool.name, mem_pool_bytes(trace, device), below)


def compare(device, trace, rounds):
    """Runs on every rank."""
    obstacle = MemPool.obstacle(dist.group.WORLD, device)
    rows = list(_reserved(trace, device, with_peer=not obstacle))
    if obstacle:
        if dist.get_rank() == 0:
            print(f"Skipped: {obstacle}, so the rows that need one are missing.\n", flush=True)
        return Table.of(rows)

    peer = MemPool(dist.group.WORLD, device)
    with commpool.torch.Pool(device=device) as pool:
        rows.append(compare_empty(pool, 10 * rounds, peer.name, at_most(1.5), peer.scope))
    peer.close()

    peers = []

    def set_up(model):
        peers.append(MemPool(_internals.fsdp.units(model)[0].process_group, device))
        _hook(model, peers[0])

    times = time_steps(device, rounds, {"peer": set_up})
    rows.append(step_row("FSDP2 step", times["commpool"], peer.name, times["peer"], at_most(1)))
    peers[0].close()
    return Table.of(rows)


def gpu(quick=False, daemon_flags=()):
    """Returns None where there is no GPU."""
    if not torch.cuda.is_available():
        print("Skipped: torch sees no GPU.\n")
        return None
    trace = TRACES / "llama3_8b_default.csv"
    work = functools.partial(compare, trace=trace, rounds=2 if quick else 150)
    with Daemon(*daemon_flags) as daemon:
        table = on_ranks(daemon, work, gpu=True)
        idle = idle_row(daemon)
    # The source and the peer's target are both on the card, so a small one gets less than 8 GiB.
    total = GiB // 64 if quick else min(8 * GiB, torch.cuda.mem_get_info()[0] // 3 // GiB * GiB)
    with Daemon(*daemon_flags) as daemon:
        rows = [idle, device_row(daemon, torch.device("cuda:0"), total, 2 if quick else 21)]
        with mock.patch.dict(os.environ, daemon.settings):
            rows.append(switch.step_row("cuda:0", 2 if quick else 300))
    # Four times as much is on the card at once, and six times on the host.
    total = 16 << 20 if quick else min(4 * GiB, torch.cuda.mem_get_info()[0] // 5 // GiB * GiB)
    rows += switch.switch_rows(switch.measure(daemon_flags, total, 1 if quick else 3))
    lines = [*table.lines, *(row.cells() for row in rows)]
    missed = table.missed + sum(row.missed for row in rows)
    return Table(table.header, lines, missed, torch.cuda.get_device_name())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the daemon.")
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    options, flags = parser.parse_known_args()
    if table := gpu(options.quick, flags):
        print(table.markdown())

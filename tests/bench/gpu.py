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
from layout import TRACES, Daemon, answers
from table import Row, Target, at_most, record_table, size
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


def _compare(device, trace, rounds):
    obstacle = MemPool.obstacle(dist.group.WORLD, device)
    yield from _reserved(trace, device, with_peer=not obstacle)
    if obstacle:
        if dist.get_rank() == 0:
            answers.record("checks", "the rows beside a registered MemPool", f"skipped: {obstacle}")
        times = time_steps(device, rounds, {"stock": lambda model: None})
        yield step_row(
            "FSDP2 step", times["commpool"], "stock FSDP2", times["stock"], at_most(1.02)
        )
        return

    peer = MemPool(dist.group.WORLD, device)
    with commpool.torch.Pool(device=device) as pool:
        yield compare_empty(pool, 10 * rounds, peer.name, at_most(1.5), peer.scope)
    peer.close()

    peers = []

    def set_up(model):
        peers.append(MemPool(_internals.fsdp.units(model)[0].process_group, device))
        _hook(model, peers[0])

    times = time_steps(device, rounds, {"peer": set_up})
    yield step_row("FSDP2 step", times["commpool"], peer.name, times["peer"], at_most(1))
    peers[0].close()


def _record(title, rows):
    """Records the table again with each row, since a later one may fail."""
    known = []
    for row in rows:
        known.append(row)
        if not dist.is_initialized() or dist.get_rank() == 0:
            record_table(title, known)


def _on_each_rank(device, rounds):
    _record("Buffers", _compare(device, TRACES / "llama3_8b_default.csv", rounds))


def _others(daemon_flags, small):
    with Daemon(*daemon_flags) as daemon:
        on_ranks(daemon, functools.partial(_on_each_rank, rounds=2 if small else 150), gpu=True)
        yield idle_row(daemon)
    # The source and the peer's target are both on the card, so a small one gets less than 8 GiB.
    total = GiB // 64 if small else min(8 * GiB, torch.cuda.mem_get_info()[0] // 3 // GiB * GiB)
    with Daemon(*daemon_flags) as daemon:
        yield device_row(daemon, torch.device("cuda:0"), total, 2 if small else 21)
        with mock.patch.dict(os.environ, daemon.settings):
            yield switch.step_row("cuda:0", 2 if small else 300)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the daemon.")
    parser.add_argument("--small", action="store_true", help="for the simulated GPU")
    options, flags = parser.parse_known_args()
    _record("The daemon, hand-offs and regions", _others(flags, options.small))

"""Ranks that go wrong, on gloo: every rank that came names the culprit, and keeps no memory."""

import json
import os
import re
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import commpool.torch
from harness import COMMPOOLCTL, MiB, run, wait_until
from ranks import context, run_ranks


def leases_of_this_process(directory):
    leases = json.loads(run(COMMPOOLCTL, "--dir", directory, "leases", "--json").stdout)["leases"]
    return [lease for lease in leases if os.getpid() in [h["pid"] for h in lease["holders"]]]


def holds_nothing(pool, daemons):
    """Looks while the pool is still open, since closing it would hide a leak."""
    stats = pool.stats()
    return (stats.reserved_bytes, stats.live_buffers) == (0, 0) and not any(
        leases_of_this_process(directory) for directory in daemons
    )


def requests_in_another_order(directory):
    pool = commpool.torch.Pool(dist.group.WORLD, check=True)
    sizes = [2 * MiB, MiB] if dist.get_rank() == 1 else [MiB, 2 * MiB]
    with pytest.raises(commpool.RankMismatch, match=f"rank 1 is acquiring {2 * MiB} bytes"):
        [pool.empty(size, dtype=torch.uint8) for size in sizes]
    assert holds_nothing(pool, [directory])


def test_a_rank_that_asks_in_another_order_is_named(daemon):
    run_ranks(daemon, 3, requests_in_another_order, daemon.dir)


def releases_in_another_order(directory):
    pool = commpool.torch.Pool(dist.group.WORLD, check=True)
    pool.reserve(4 * MiB)
    held = [pool.empty(MiB, dtype=torch.uint8) for _ in range(2)]
    del held[1 if dist.get_rank() == 2 else 0]
    with pytest.raises(commpool.RankMismatch, match=r"rank 2 is acquiring .* another order"):
        pool.empty(MiB, dtype=torch.uint8)
    assert pool.stats().live_buffers == 1
    held.clear()
    pool.close()
    assert holds_nothing(pool, [directory])


def test_a_rank_whose_buffer_would_be_at_another_offset_is_named(daemon):
    run_ranks(daemon, 3, releases_in_another_order, daemon.dir)


def take_8_mib(pool, call):
    return pool.reserve(8 * MiB, timeout=0) if call == "reserve" else pool.empty(2 * MiB)


def one_rank_has_no_room(large, small):
    pool = commpool.torch.Pool(check=True, dir=small if dist.get_rank() == 1 else large)
    for call in ("empty", "reserve"):
        with pytest.raises(commpool.OutOfMemory, match="rank 1 of group"):
            take_8_mib(pool, call)
        assert holds_nothing(pool, [large, small])
    pool.reserve(MiB)
    return pool.stats().local_ranks


def test_a_rank_that_is_out_of_memory_is_named_and_the_pool_stays_usable(daemon, start_daemon):
    small = start_daemon("--host-limit", "4MiB")
    assert run_ranks(daemon, 3, one_rank_has_no_room, daemon.dir, small.dir) == [2, 1, 2]


def one_rank_never_opens():
    if dist.get_rank() != 1:
        with pytest.raises(commpool.Timeout, match=r"rank 1 of group .* opening the group"):
            commpool.torch.Pool(check=True, timeout=3)
    dist.barrier()
    # The others are now one opening ahead, as after a restart that kept the store.
    with commpool.torch.Pool(check=True) as pool:
        pool.empty(1)
        return pool.stats().local_ranks


def test_a_rank_that_never_opens_is_named_and_can_join_the_next_pool(daemon):
    assert run_ranks(daemon, 3, one_rank_never_opens) == [3, 3, 3]


def exit_at_once_on_the_error(pipe, listener, rank, directory, fault):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore(
        *listener.getsockname(),
        world_size=3,
        is_master=rank == 0,
        timeout=timedelta(seconds=60),
        master_listen_fd=listener.fileno() if rank == 0 else None,
    )
    if rank != 0:
        listener.close()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
    dist.barrier()
    pool = commpool.torch.Pool(check=True, dir=directory, timeout=4 if fault == "absent" else 60)
    try:
        if rank == 2 and fault == "absent":
            pipe.recv()
        take_8_mib(pool, "reserve" if rank == 2 and fault == "odd" else "empty")
    except commpool.Error as error:
        pipe.send(f"{type(error).__name__}: {error}")
    os._exit(1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("odd", "RankMismatch: .* rank 2 is reserving"),
        ("full", "OutOfMemory: rank 2 of group"),
        ("absent", "Timeout: rank 2 of group .* did not come"),
    ],
)
def test_every_rank_hears_why_though_rank_0_exits_with_the_store(start_daemon, fault, message):
    daemons = [start_daemon()] * 3
    if fault == "full":
        daemons[2] = start_daemon("--host-limit", "4MiB")
    ranks = {}
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank, daemon in enumerate(daemons):
                ours, theirs = context().Pipe()
                arguments = (theirs, listener, rank, daemon.dir, fault)
                ranks[ours] = context().Process(target=exit_at_once_on_the_error, args=arguments)
                ranks[ours].start()
                theirs.close()
        for pipe in list(ranks)[: 2 if fault == "absent" else 3]:
            assert re.match(message, pipe.recv())
    finally:
        for process in ranks.values():
            process.kill()
            process.join()
    wait_until(lambda: not any(daemon.leases() for daemon in daemons))

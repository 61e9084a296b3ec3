"""Runs a function as the ranks of a gloo job, each in a process of its own."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

# Forking from a server that has imported torch takes a fraction of the time of importing it.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    ["torch", "torch._dynamo", "torch.distributed.checkpoint", "commpool.torch", "pytest"]
)


def _rank(pipe, directory, rendezvous, rank, size, function, arguments):
    import torch
    import torch.distributed as dist

    os.environ.update(COMMPOOL_DIR=directory, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", rendezvous, rank=rank, world_size=size, timeout=timedelta(seconds=120)
    )
    try:
        result = function(*arguments)
        if dist.is_initialized():
            dist.barrier()
        pipe.send((result, None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.recv()  # Stay until every rank has answered.


def run_ranks(daemon, size, function, *arguments):
    """Returns what `function` returned on each rank, or fails with the first rank's traceback."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = {}
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                where = (str(daemon.dir), f"file://{scratch}/store", rank, size)
                ranks[ours] = context.Process(
                    target=_rank, args=(theirs, *where, function, arguments)
                )
                ranks[ours].start()
                theirs.close()
            results = {}
            while pending := [pipe for pipe in ranks if pipe not in results]:
                for pipe in wait(pending):
                    results[pipe], failure = pipe.recv()
                    assert not failure, f"rank {list(ranks).index(pipe)} failed:\n{failure}"
            return [results[pipe] for pipe in ranks]
        finally:
            for process in ranks.values():
                process.kill()
                process.join()

"""Runs a function as the ranks of a job, each in a process of its own.

Under a daemon with simulated GPUs they use CUDA and NCCL, and under any other the host and gloo.
"""

import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

from harness import simulate


@functools.cache
def context():
    """Forking from a server that has imported torch takes a fraction of the time of importing."""
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(
        ["torch", "torch._dynamo", "torch.distributed.checkpoint", "commpool.torch", "pytest"]
    )
    with mock.patch.dict(os.environ, simulate.torch_environment() | {"OMP_NUM_THREADS": "1"}):
        multiprocessing.forkserver.ensure_running()
    return forking


def settings_for(daemon):
    """What a process from `context()` adds to its environment."""
    hidden = {} if daemon.sim else {"CUDA_VISIBLE_DEVICES": ""}
    return {"GLOO_SOCKET_IFNAME": "lo", **hidden, **daemon.settings}


def device():
    """This rank's."""
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("RANK", "0")) % torch.cuda.device_count())


def join(backend=None, seconds=120, set_device=True, **options):
    """Makes the default process group. A rank may do so again after destroying it."""
    import torch
    import torch.distributed as dist

    on_gpu = device().type == "cuda"
    if on_gpu and set_device:
        torch.cuda.set_device(device())
    os.environ["RENDEZVOUS"] += "+"
    dist.init_process_group(
        backend or ("nccl" if on_gpu else "gloo"),
        os.environ["RENDEZVOUS"],
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=seconds),
        **options,
    )


def _rank(pipe, settings, joined, function, arguments):
    import torch
    import torch.distributed as dist

    gc.freeze()  # Or each collection would copy the server's pages.
    os.environ.update(settings)
    try:
        if joined:
            join()
        result = function(*arguments)
        if joined and dist.is_initialized():
            dist.barrier()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # Work breaks a rule only when it runs.
        pipe.send((result, None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))
    pipe.recv()  # Stay until every rank has answered.


def run_ranks(daemon, size, function, *arguments, joined=True):
    """Returns what `function` returned on each rank, or fails with the first rank's traceback.

    Unless `joined`, the function calls `join` itself, and may leave the group in any state.
    """
    with tempfile.TemporaryDirectory() as scratch:
        ranks = {}
        job = {"RENDEZVOUS": f"file://{scratch}/store", "WORLD_SIZE": str(size)}
        try:
            for rank in range(size):
                ours, theirs = context().Pipe()
                settings = settings_for(daemon) | job | {"RANK": str(rank)}
                ranks[ours] = context().Process(
                    target=_rank, args=(theirs, settings, joined, function, arguments)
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
            for process in ranks.values():
                process.join()

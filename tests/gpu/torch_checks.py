"""Check commpool's PyTorch features on two ranks, and report each check by itself.

    PYTHONPATH=client/examples commpoolctl run -- python tests/gpu/torch_checks.py

One GPU is enough. Without one it uses gloo and the host pool, and skips what needs CUDA.
"""

import argparse
import contextlib
import faulthandler
import gc
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist
import torch_cuda_features
import torch_features
import torch_regions
import torch_sharing
from answers import record

import commpool
from train_fsdp2 import RANKS, join

EXIT_SECONDS = 2  # After which a rank is killed: it may be stuck in a collective.
STUCK_SECONDS = 25  # After which the log shows where each thread is.
CUDA_CHECKS = [*torch_cuda_features.CHECKS, *torch_sharing.CUDA_CHECKS, *torch_regions.CUDA_CHECKS]
CHECKS = {
    check.__name__.replace("_", "-"): check
    for check in [
        *torch_features.CHECKS,
        *torch_sharing.CHECKS,
        *torch_regions.CHECKS,
        *CUDA_CHECKS,
    ]
}


def serve(pipe: Connection, rank: int, rendezvous: Path) -> None:
    """A rank: runs each check that it is sent, and answers with a verdict."""
    device = join(rank, rendezvous)
    while name := pipe.recv():
        if CHECKS[name] in CUDA_CHECKS and device.type != "cuda":
            pipe.send("skipped: it needs CUDA")
            continue
        try:
            faulthandler.dump_traceback_later(STUCK_SECONDS)
            gc.collect()  # Or an earlier check might seem to have leaked a lease.
            CHECKS[name](device)
            if device.type == "cuda":
                torch.cuda.synchronize()  # So that a bad kernel fails the check that launched it.
            pipe.send(f"passed on {dist.get_backend()}")
        except Exception as error:
            traceback.print_exc()
            where = traceback.extract_tb(error.__traceback__)[-1]
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            pipe.send(
                f"FAILED on rank {rank} at {Path(where.filename).name}:{where.lineno}: {summary}"
            )
    faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()


@contextlib.contextmanager
def started_ranks() -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    with tempfile.TemporaryDirectory() as directory:
        try:
            for rank in range(RANKS):
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=serve, args=(theirs, rank, Path(directory, "store"))
                )
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
            yield pipes
            for pipe in pipes:
                with contextlib.suppress(OSError):
                    pipe.send(None)
            for process in processes:
                process.join(EXIT_SECONDS)
        finally:
            for process in processes:
                process.kill()
                process.join()


def verdict_of(name: str, pipes: list[Connection], limit: float) -> str:
    deadline, pending = time.monotonic() + limit, list(pipes)
    try:
        for pipe in pipes:
            pipe.send(name)
        while pending:
            if not (ready := wait(pending, max(deadline - time.monotonic(), 0))):
                return f"FAILED to end within {limit:g} s"
            pending.remove(ready[0])
            if (verdict := ready[0].recv()).startswith("FAILED"):
                break
    except (EOFError, OSError):
        return "FAILED: a rank died"
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS, metavar="CHECK")
    parser.add_argument("--seconds", type=float, default=60, help="for each check (default: 60)")
    arguments = parser.parse_args()
    try:
        commpool.connect().close()
    except commpool.Error as error:
        sys.exit(str(error))

    names, failed = list(arguments.only), False
    while names:
        # A failure may leave a rank inside a collective, so the checks after it get new ranks.
        with started_ranks() as pipes:
            while names:
                name, start = names.pop(0), time.monotonic()
                verdict = verdict_of(name, pipes, arguments.seconds)
                record("checks", name, f"{verdict} ({time.monotonic() - start:.1f} s)")
                if verdict.startswith("FAILED"):
                    failed = True
                    break
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""Measure all-gather and reduce-scatter from pool tensors, with each kind of registration.

    commpoolctl run -- torchrun --standalone --nproc-per-node gpu collective_bandwidth.py

Each row says whether NCCL's log shows that the registration was used. Without a GPU it runs on
gloo and the host pool, which registers nothing: that only tries the script.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import answers
import nccl_log
import torch
import torch.distributed as dist

import commpool.torch

MiB = 1 << 20
MODES = ["none", "local", "symmetric"]
WARM_UP = 3

# Newer releases of torch deprecate the second name of each.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def say(text: str = "") -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def checked_all_gather(whole: torch.Tensor) -> Callable[[], object]:
    """Returns the collective, having seen it give the right result. In place, as FSDP2 runs it."""
    shards, rank = whole.view(dist.get_world_size(), -1), dist.get_rank()
    shards.fill_(-1)[rank] = rank
    mine = shards[rank]
    all_gather(whole, mine)
    if not all(shard.eq(index).all() for index, shard in enumerate(shards)):
        sys.exit(f"rank {rank}: an all-gather of {whole.nbytes} bytes gave wrong data")
    return lambda: all_gather(whole, mine)


def checked_reduce_scatter(whole: torch.Tensor, op: dist.ReduceOp) -> Callable[[], object]:
    """The same. NCCL uses a registration for a sum far more often than for an average."""
    size, rank = dist.get_world_size(), dist.get_rank()
    shards = whole.view(size, -1)
    for index, shard in enumerate(shards):
        shard.fill_(rank + index)
    mine = shards[rank]
    reduce_scatter(mine, whole, op)
    expected = (sum(range(size)) + size * rank) / (size if op == dist.ReduceOp.AVG else 1)
    if not mine.sub(expected).abs().le(1e-5 * expected).all():
        sys.exit(f"rank {rank}: a reduce-scatter of {whole.nbytes} bytes gave wrong data")
    whole.zero_()  # Or the repeated sums would overflow.
    return lambda: reduce_scatter(mine, whole, op)


COLLECTIVES = {
    "all-gather": checked_all_gather,
    "reduce-scatter (AVG)": functools.partial(checked_reduce_scatter, op=dist.ReduceOp.AVG),
    "reduce-scatter (SUM)": functools.partial(checked_reduce_scatter, op=dist.ReduceOp.SUM),
}


def seconds_for(collective: Callable[[], object], device: torch.device, repeats: int) -> float:
    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            collective()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / count

    batch(WARM_UP)  # Which also brings the ranks into step.
    return batch(repeats)


def rows(
    mode: str, device: torch.device, log: nccl_log.Log | None, arguments: argparse.Namespace
) -> Iterator[list[str]]:
    size = dist.get_world_size()
    name = f"bandwidth-{mode}"
    with commpool.torch.Pool(device=device, registration=mode, name=name, poison=False) as pool:
        pool.reserve(max(arguments.mib) * MiB)
        # Kept to the end, since a backend's threads would release it at different times.
        slab = pool.empty(max(arguments.mib) * MiB // 4, dtype=torch.float32)
        for name, prepare in COLLECTIVES.items():
            for mib in arguments.mib:
                # NCCL's fastest kernels want every shard on a 16-byte boundary.
                whole = slab[: mib * MiB // (16 * size) * 4 * size]
                if log:
                    log.read()  # What came before belongs to another row.
                seconds = seconds_for(prepare(whole), device, arguments.repeats)
                ranks = [None] * size
                dist.all_gather_object(ranks, (seconds, nccl_log.parse(log.read() if log else "")))
                slowest = max(seconds for seconds, _ in ranks)
                evidence = [evidence for _, evidence in ranks]
                yield [
                    name,
                    str(mib),
                    mode,
                    f"{slowest * 1e6:.1f}",
                    f"{whole.nbytes * (size - 1) / size / slowest / 1e9:.3f}",
                    nccl_log.describe(evidence) if log else "not logged",
                    ", ".join(sorted(evidence[0].algorithms)) or "-",
                ]


def measure(device: torch.device, log: nccl_log.Log | None, arguments: argparse.Namespace) -> None:
    on_gpu, size = device.type == "cuda", dist.get_world_size()
    if on_gpu:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        say(f"{size} x {torch.cuda.get_device_name()}, NCCL {nccl}, torch {torch.__version__}")
    else:
        say(f"{size} ranks on gloo and the host pool. NOT A GPU RESULT: nothing is registered.")
    table = [row for m in arguments.modes for row in rows(m, device, log, arguments)]
    lines = [
        "| Collective | MiB | Registration | us | Bus GB/s | Registration used | Algorithm |",
        "|---" * 7 + "|",
        *(f"| {' | '.join(row)} |" for row in sorted(table, key=lambda row: (row[0], int(row[1])))),
    ]
    say("\n".join(["", *lines]))
    if arguments.record and dist.get_rank() == 0:
        answers.record("tables", "Collective bandwidth", lines)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--mib", type=positive, nargs="+", default=[1, 4, 16, 64, 256, 1024], help="whole sizes")
    add("--modes", nargs="+", choices=MODES, help="kinds of registration (default: all)")
    add("--repeats", type=positive, default=20, help="timed calls for each row (default: 20)")
    add("--device", choices=["cuda", "cpu"], help="default: cuda if there is one")
    add("--logs", type=Path, metavar="DIR", help="keep NCCL's logs here")
    add("--no-log", action="store_true", help="prove nothing, and time no logging")
    add("--record", action="store_true", help="also print the table for the GPU bundle")
    arguments = parser.parse_args()
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        parser.error("start this with torchrun, on two or more ranks")
    on_gpu = arguments.device == "cuda" if arguments.device else torch.cuda.is_available()
    if on_gpu and torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        parser.error(f"each rank needs a GPU of its own, and there are {torch.cuda.device_count()}")
    arguments.modes = arguments.modes or (MODES if on_gpu else ["none"])
    if not on_gpu and arguments.modes != ["none"]:
        parser.error("only GPU memory can be registered")

    with tempfile.TemporaryDirectory() as scratch:
        device, log = torch.device("cpu"), None
        if on_gpu and not arguments.no_log:
            path = (arguments.logs or Path(scratch)).resolve() / f"nccl-{os.environ['RANK']}.log"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("")
            log = nccl_log.Log(path)
            os.environ.update(log.environment())
        if on_gpu:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        try:
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                timeout=timedelta(minutes=2),
                device_id=device if on_gpu else None,
            )
            measure(device, log, arguments)
        except Exception:
            if log:  # NCCL's warnings went there too.
                print(*log.read().splitlines()[-20:], sep="\n", file=sys.stderr)
            raise
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

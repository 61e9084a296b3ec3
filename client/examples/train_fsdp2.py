"""Train a small Llama with FSDP2 on two ranks, stock and through commpool, and compare.

    commpoolctl run -- python train_fsdp2.py

It uses NCCL and the GPU pool where there is a GPU, and gloo and the host pool where there is none.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import commpool.torch
from llama import Llama, Shape, shard

RANKS = 2
SHAPE = Shape()


def say(text: str = "") -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def commpoolctl(*arguments: str) -> str:
    return subprocess.check_output(["commpoolctl", *arguments], text=True)


def show(title: str, command: str) -> None:
    """Print what an operator sees while every rank stands still."""
    dist.barrier()
    if dist.get_rank() == 0:
        say(f"\n{title}\n$ commpoolctl {command}\n{commpoolctl(command)}")
    dist.barrier()


def join(rank: int, rendezvous: Path) -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", rank % torch.cuda.device_count())
        if torch.cuda.device_count() < RANKS:
            # NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own.
            os.environ.update(
                NCCL_HOSTID=f"commpool-demo-{rank}",
                NCCL_NET="Socket",
                NCCL_SOCKET_IFNAME="lo",
                NCCL_MNNVL_ENABLE="0",
            )
        # Two runs are equal bit for bit only with deterministic kernels.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.cuda.set_device(device)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        init_method=rendezvous.as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(minutes=2),
        device_id=device if device.type == "cuda" else None,
    )
    return device


def new_model(device: torch.device) -> Llama:
    torch.manual_seed(0)
    return shard(Llama(SHAPE), mesh=init_device_mesh(device.type, (RANKS,)))


def train(model: Llama, device: torch.device, steps: int) -> Iterator[float]:
    """Teach the model to count, and yield each step's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    data = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        tokens = torch.randint(128, (4, 1), generator=data) + torch.arange(65)
        loss = model(tokens.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def shards(model: Llama) -> list[torch.Tensor]:
    return [p.to_local() for p in model.parameters() if isinstance(p, DTensor)]


def run(rank: int, rendezvous: Path, steps: int) -> None:
    device = join(rank, rendezvous)
    if device.type == "cuda" and torch.cuda.get_device_name().startswith("Simulated"):
        say("The GPUs and NCCL are SIMULATED: this shows what is correct, and not what is fast.")
    say(f"Training with stock FSDP2: {RANKS} ranks, {dist.get_backend()}, {device.type}")
    stock = new_model(device)
    stock_losses = list(train(stock, device, steps))

    say("Training again, with every collective operand leased from commpoold")
    model = new_model(device)
    pool = commpool.torch.install(model, name="fsdp", job="demo")  # The one added line.
    losses = []
    calls = 0
    for step, loss in enumerate(train(model, device, steps), 1):
        losses.append(loss)
        stats = pool.stats()
        say(f"  step {step:2}/{steps}  loss {loss:.4f}  daemon calls {stats.daemon_calls - calls}")
        calls = stats.daemon_calls
        if step == (steps + 1) // 2:
            show("The leases, mid-run:", "leases")

    say(f"\n{'step':>4}  {'stock FSDP2':>12}  {'commpool':>12}")
    for step, (theirs, ours) in enumerate(zip(stock_losses, losses, strict=True), 1):
        say(f"{step:4}  {theirs:12.8f}  {ours:12.8f}  {'equal' if theirs == ours else 'DIFFERENT'}")
    say(f"\n{pool.report()}")
    pool.close()
    show("The pools, once both ranks have closed:", "status")

    if losses != stock_losses or not all(map(torch.equal, shards(stock), shards(model))):
        sys.exit(f"rank {rank}: the losses or the parameters differ from stock FSDP2's")
    leases = json.loads(commpoolctl("leases", "--json"))["leases"]
    if any(holder["pid"] == os.getpid() for lease in leases for holder in lease["holders"]):
        sys.exit(f"rank {rank}: still holds a lease")
    dist.barrier()
    say("Losses and parameters equal stock FSDP2's bit for bit, and every lease has ended.")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8, help="how many to train (default: 8)")
    steps = parser.parse_args().steps
    try:
        commpool.connect().close()
    except commpool.Error as error:
        sys.exit(str(error))
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run, (Path(directory, "store"), steps), nprocs=RANKS)


if __name__ == "__main__":
    main()

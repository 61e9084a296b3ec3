"""An FSDP2 trainer and a separate generator take turns with a pool that fits only one of them.

    commpoolctl run --host-limit 64MiB --gpu-limit 64MiB -- python take_turns.py

In each round the generator samples from the policy, and the trainer learns from the best samples
and hands over the new weights. It uses the GPU if there is one, and otherwise the host pool.

Each side sends at the end of its own turn, while it still holds its claim, so that its buckets do
not queue behind someone who is waiting for that turn to end. Each receives between its turns, into
host memory, where its model sleeps. So nobody ever holds room while waiting for more.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import commpool.torch
from llama import Llama, Shape, shard
from train_fsdp2 import RANKS, join, say

MiB = 1 << 20
SHAPE = Shape(vocabulary=32, width=64, hidden=176, layers=2, heads=2, key_heads=1)
TRAINER_BYTES = 12 * MiB  # A rank's weights, gradients and activations. Its pool leases the rest.
GENERATOR_BYTES = 56 * MiB  # A real engine takes all that it can, for its KV cache.
BUCKET_BYTES = 2 * MiB
TIMEOUT = 60.0


@contextlib.contextmanager
def turn(model: Llama, device: torch.device, claim: commpool.Claim) -> Iterator[None]:
    """Have the model on the device for as long as its room is held."""
    with claim:
        model.to(device)
        yield
        model.cpu()
        torch.cuda.empty_cache()


def learn(model: Llama, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    loss = model(tokens)
    if not torch.isclose(loss.cpu(), expected, rtol=1e-5):
        sys.exit(f"the generator's loss is {expected:.6f}, but the trainer's {loss.item():.6f}")
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.3).step()
    model.zero_grad()


def trainer(rank: int, rendezvous: Path, rounds: int) -> None:
    device = join(rank, rendezvous)
    torch.manual_seed(0)
    model = shard(Llama(SHAPE), mesh=init_device_mesh(device.type, (RANKS,)))
    pool = commpool.torch.install(model, job="trainer")
    samples: dict[str, torch.Tensor] = {}
    for round in range(rounds + 1):
        if round > 0:
            samples = {k: t.clone() for k, t in commpool.torch.receive("samples", timeout=TIMEOUT)}
        # One wait, for both ranks' claims and for the slabs that the pool had.
        with turn(model, device, pool.claim(TRAINER_BYTES, TIMEOUT)):
            if samples:
                learn(model, samples["tokens"][rank].to(device), samples["losses"][rank])
                say(f"round {round:2}: reward {samples['reward']:.2f}, and the losses match")
            pool.suspend()
            commpool.torch.send(
                "policy",
                model.state_dict().items(),
                device=device,
                readers=1 if rank == 0 else 0,
                bucket_bytes=BUCKET_BYTES,
                timeout=TIMEOUT,
            )
    pool.close()
    dist.destroy_process_group()


def generate(model: Llama, device: torch.device) -> dict[str, torch.Tensor]:
    """Sample 32 sequences, and deal out the 8 with the most even tokens among the ranks."""
    tokens = torch.zeros(32, 1, dtype=torch.int64, device=device)
    for _ in range(8):
        following = model.logits(tokens)[:, -1].softmax(-1).multinomial(1)
        tokens = torch.cat([tokens, following], dim=1)
    rewards = (tokens[:, 1:] % 2 == 0).float().mean(1)
    best = tokens[rewards.topk(8).indices].unflatten(0, (RANKS, -1))
    losses = torch.stack([model(share) for share in best])
    return {"tokens": best, "losses": losses, "reward": rewards.mean()}


def load_weights(model: Llama, device: torch.device) -> None:
    for name, tensor in commpool.torch.receive("policy", device=device, timeout=TIMEOUT):
        model.get_parameter(name).copy_(tensor)


@torch.no_grad()
def generator(rounds: int) -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)
    torch.manual_seed(1)
    model = Llama(SHAPE)
    load_weights(model, device)
    session = commpool.connect()
    for _ in range(rounds):
        with turn(model, device, session.claim(GENERATOR_BYTES, device, TIMEOUT, job="generator")):
            samples = generate(model, device)
            commpool.torch.send(
                "samples", samples, readers=RANKS, bucket_bytes=BUCKET_BYTES, timeout=TIMEOUT
            )
        load_weights(model, device)
    session.close()


def play(role: Callable[..., None], *arguments: object) -> None:
    try:
        role(*arguments)
    except commpool.Error as error:
        sys.exit(f"{role.__name__}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20, help="how many (default: 20)")
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as directory:
        trainers = [(trainer, rank, Path(directory, "store"), rounds) for rank in range(RANKS)]
        processes = [
            multiprocessing.get_context("fork").Process(target=play, args=role)
            for role in [(generator, rounds), *trainers]
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    if any(process.exitcode for process in processes):
        sys.exit(1)
    print(f"The generator's output matched the trainer's in all {rounds} rounds.")


if __name__ == "__main__":
    main()

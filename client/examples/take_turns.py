"""An FSDP2 trainer and a separate generator take turns with a pool that fits only one of them.

    commpoolctl run --host-limit 64MiB --gpu-limit 64MiB -- python take_turns.py

In each round the generator samples from the policy, and the trainer learns from the best samples
and hands over the new weights. It uses the GPU if there is one, and otherwise the host pool.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import commpool.torch
from commpool.torch import Region, Turn
from llama import Llama, Shape, shard
from train_fsdp2 import RANKS, join, say

SHAPE = Shape(vocabulary=32, width=64, hidden=176, layers=2, heads=2, key_heads=1)
CACHE = (SHAPE.layers, 2, 12_288, SHAPE.key_heads, 8, 32)  # 48 MiB: an engine takes all it can.
TIMEOUT = 60.0


def receive(name: str) -> dict[str, torch.Tensor]:
    return dict(commpool.torch.receive(name, timeout=TIMEOUT))


def learn(model: Llama, adam: torch.optim.Adam, tokens: torch.Tensor, expected: float) -> float:
    loss = model(tokens)
    if abs(loss.item() - expected) > 1e-4:
        sys.exit(f"the generator's loss is {expected:.6f}, but the trainer's {loss.item():.6f}")
    loss.backward()
    adam.step()
    adam.zero_grad()
    return float(loss.item())


def trainer(rank: int, rendezvous: Path, rounds: int) -> None:
    device = join(rank, rendezvous)
    torch.manual_seed(0)
    model = shard(Llama(SHAPE), mesh=init_device_mesh(device.type, (RANKS,)))
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    state = Region("state", device, job="trainer")
    state.adopt(model, adam)
    turn = Turn(state, commpool.torch.install(model, job="trainer"), extra="6MiB")
    for round in range(rounds + 1):
        samples = receive("samples") if round > 0 else {}
        with turn.take(TIMEOUT):
            if samples:
                tokens, expected = samples["tokens"][rank], samples["losses"][rank].item()
                loss = learn(model, adam, tokens.to(device), expected)
                say(f"round {round:2}: reward {samples['reward']:.2f}, loss {loss!r}")
            weights, readers = model.state_dict(), int(rank == 0)
            commpool.torch.send("policy", weights, readers=readers, bucket_bytes="1MiB")
    dist.destroy_process_group()


def generate(model: Llama, cache: torch.Tensor, noise: torch.Tensor) -> dict[str, torch.Tensor]:
    """Sample 32 sequences, and deal out the 8 with the most even tokens among the ranks."""
    tokens = torch.zeros(32, 9, dtype=torch.int64, device=cache.device)
    for n in range(8):
        logits = model.logits(tokens[:, n : n + 1], cache[:, :, :32, :, : n + 1])
        tokens[:, n + 1] = (logits[:, 0] - noise[n].log()).argmax(-1)
    rewards = (tokens[:, 1:] % 2 == 0).float().mean(1)
    best = tokens[rewards.topk(8).indices].unflatten(0, (RANKS, -1))
    losses = torch.stack([model(part) for part in best])
    return {"tokens": best, "losses": losses, "reward": rewards.mean()}


@torch.no_grad()
def generator(rounds: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(1)
    policy = receive("policy")
    weights, kv = Region("weights", job="generator"), Region("kv", keep=False, job="generator")
    cache = kv.empty(CACHE, timeout=TIMEOUT)
    model, noise = Llama(SHAPE).to(kv.device), torch.ones(8, 32, 32, device=kv.device)
    weights.adopt(model, noise, timeout=TIMEOUT)
    if graph := torch.cuda.CUDAGraph() if cache.is_cuda else None:
        generate(model, cache, noise)  # Once before the capture, as CUDA's libraries want.
        with torch.cuda.graph(graph):
            samples = generate(model, cache, noise)
    turn = Turn(weights, kv, extra="8MiB")
    for _ in range(rounds):
        with turn.take(TIMEOUT):
            model.load_state_dict(policy)
            noise.exponential_()
            if graph:
                graph.replay()  # Its addresses are still right.
            else:
                samples = generate(model, cache, noise)
            commpool.torch.send("samples", samples, readers=RANKS, bucket_bytes="1MiB")
        policy = receive("policy")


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
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=play, args=r) for r in [(generator, rounds), *trainers]]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    if any(process.exitcode for process in processes):
        sys.exit(1)
    print(f"The generator's output matched the trainer's in all {rounds} rounds.")


if __name__ == "__main__":
    main()

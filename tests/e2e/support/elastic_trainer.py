"""What torchrun starts in test_nodes.py: trains, stops half way to be killed, and then resumes."""

import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import commpool.torch
from harness import wait_until
from training import TINY, bits, leave, new_model

STEPS, CRASH_AFTER = 6, 3
FOLDER = Path(sys.argv[1])


def tell(stage, **facts):
    scratch = FOLDER / f"writing-{os.getpid()}"
    scratch.write_text(json.dumps({"pid": os.getpid(), "dir": os.environ["COMMPOOL_DIR"], **facts}))
    scratch.rename(FOLDER / f"{stage}-{dist.get_rank()}.json")


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in steps:
        data = torch.Generator().manual_seed(100 * step + dist.get_rank())
        loss = model(torch.randint(TINY.vocabulary, (2, 9), generator=data))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(bits(loss))
    return losses


def forget_gloos_addresses(store):
    """A restarted gloo would dial the dead ranks. commpool's keys stay: they are under test."""
    dist.barrier()
    if dist.get_rank() == 0:
        for key in store.list_keys():
            if "default_pg" in key and "commpool" not in key:
                store.delete_key(key)
    dist.barrier()


def first_attempt(model, checkpoint, store):
    pool = commpool.torch.install(model, check=True)
    losses = train(model, range(CRASH_AFTER))
    torch.save((losses, [p.detach().to_local() for p in model.parameters()]), checkpoint)
    forget_gloos_addresses(store)
    victim = os.environ["LOCAL_RANK"] == "1"
    if victim:
        greeted = [key for key in store.list_keys() if key.endswith(f"opened/{dist.get_rank()}")]
        voters = greeted[0].replace(f"opened/{dist.get_rank()}", "2/greeting/voters")
        wait_until(lambda: store.add(voters, 0) == dist.get_world_size() - 1, 60)
    tell("before", victim=victim, local_ranks=pool.stats().local_ranks)
    if victim:
        signal.pause()
    # The survivors are stopped in here, and leave the store one opening ahead of the victim.
    commpool.torch.Pool(check=True)


def second_attempt(model, checkpoint, store):
    stale_keys = [key for key in store.list_keys() if "commpool/2/" in key]
    losses, shards = torch.load(checkpoint)
    for parameter, shard in zip(model.parameters(), shards, strict=True):
        parameter.detach().to_local().copy_(shard)
    pool = commpool.torch.install(model, check=True, poison=True)
    losses += train(model, range(CRASH_AFTER, STEPS))

    stock = new_model()
    assert losses == train(stock, range(STEPS))
    assert list(map(bits, model.parameters())) == list(map(bits, stock.parameters()))
    stats = pool.stats()
    tell("after", local_ranks=stats.local_ranks, steps=stats.steps, stale_keys=stale_keys)
    wait_until((FOLDER / "seen").exists, 60)
    pool.close()
    leave()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    checkpoint = FOLDER / f"checkpoint-{dist.get_rank()}"
    (second_attempt if checkpoint.exists() else first_attempt)(new_model(), checkpoint, store)

"""Ordinary PyTorch jobs, which know nothing of commpool. Each prints a digest of its result.

usage: unchanged_jobs.py JOB...

With WAIT set, it says "ready" and reads a line first, so that a test can start several at once.
"""

import ctypes
import hashlib
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn

import in_step

MiB = 1 << 20
STEPS = int(os.environ.get("STEPS", 12))


def scratch(mib):
    """Stands for activations: it makes the peak large, and costs little to compute."""
    return torch.ones(mib * MiB // 4, device="cuda")[-1].clone()


def foreign(mib):
    """Whether another library gets this much from the driver. It is never freed."""
    address, size = ctypes.c_void_p(), ctypes.c_size_t(mib * MiB)
    return ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(address), size) == 0


def steps():
    """Under in_step's settings, jobs that do not fit together must each pause at least twice."""
    for step in range(STEPS):
        yield step
        if step % 3 == 0:
            in_step.meet(step)


def model_and_data():
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.Tanh())]
    return nn.Sequential(*layers).cuda(), torch.randn(STEPS, 8, 256)


def fit(model, batches):
    optimizer = torch.optim.Adam(model.parameters())
    for _, batch in zip(steps(), batches, strict=True):
        (model(batch.cuda()).square().mean() * scratch(40)).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.05)
    return list(model.parameters())


def train():
    model, data = model_and_data()
    return fit(model, torch.utils.data.DataLoader(data, None, num_workers=1, pin_memory=True))


def generate():
    model, data = model_and_data()
    state = data[0].cuda()
    with torch.no_grad():
        for _ in steps():
            state = model(state + torch.randn_like(state)) * scratch(40)
            time.sleep(0.05)
    return [state]


def graph():
    """Its second graph reads a block of the pool that torch takes to be free."""
    total, first, second = (
        torch.zeros(8, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(first):
        carried = total[:1].expand(10 * MiB) + 1
    with torch.cuda.graph(second, pool=first.pool()):
        total += carried[:: len(carried) // 8]
    del carried
    for _ in steps():
        first.replay()
        time.sleep(0.1)
        second.replay()
    return [total]


def threads():
    """It has no safe point, and is never idle."""
    tensors = [torch.zeros(5 * MiB, device="cuda") for _ in range(2)]
    rounds = [0, 0]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set():
                tensors[index][:: MiB // 4].add_(1)
                rounds[index] += 1
                if rounds[index] % 16 == 0:
                    assert tensors[index][0].item() == rounds[index]
            torch.cuda.current_stream().synchronize()

    torch.cuda.synchronize()
    done = threading.Event()
    workers = [threading.Thread(target=work, args=[index]) for index in range(2)]
    for worker in workers:
        worker.start()
    sys.stdin.readline()
    done.set()
    for worker in workers:
        worker.join()
    return [(t[:: MiB // 4] == count).all() for t, count in zip(tensors, rounds, strict=True)]


def notebook():
    """Runs a line at a time, and is idle in between."""
    names = {"torch": torch, "MiB": MiB, "scratch": scratch, "foreign": foreign}
    for line in sys.stdin:
        try:
            print(eval(line, names), flush=True)
        except RuntimeError as error:
            print(type(error).__name__, flush=True)
    return []


def sharded():
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model, data = model_and_data()
    model.state = torch.ones(int(os.environ.get("STATE_MIB", 0)) * MiB // 4, device="cuda")
    for module in [*model[::2], model]:
        fully_shard(module)
    result = [p.full_tensor().cpu() for p in fit(model, data + dist.get_rank())]
    dist.destroy_process_group()
    return result


if __name__ == "__main__":
    first_rank = os.environ.get("RANK", "0") == "0"
    if os.environ.get("WAIT") and first_rank:
        print("ready", flush=True)
        sys.stdin.readline()
    for name in sys.argv[1:]:
        values = [tensor.detach().cpu().numpy().tobytes() for tensor in globals()[name]()]
        if first_rank:
            print(name, hashlib.sha256(b"".join(values)).hexdigest(), flush=True)
    in_step.meet(in_step.END)

"""An eager job that knows nothing of commpool. It answers each line of input in JSON."""

import json
import sys
import time

import simulated_gpu
import torch

model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8)))
optimizer = torch.optim.Adam(model.parameters())
state = []


def step(scratch=0):
    loss = model(torch.ones(8, 64, device="cuda")).sum()
    torch.empty(scratch, dtype=torch.uint8, device="cuda")  # Stands for the activations.
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()


def begin(live):
    began = time.monotonic()
    model.cuda()
    step()
    state.append(torch.empty(live, dtype=torch.uint8, device="cuda"))
    return time.monotonic() - began


def steps(count):
    began = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - began) / count


def work(scratch, seconds, pause):
    """When each step ended, and how many bytes had been copied out by then."""
    log, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        step(scratch)
        time.sleep(pause)
        log.append((time.monotonic(), simulated_gpu.count("bytes_to_host")))
    return log


for line in sys.stdin:
    name, *arguments = json.loads(line)
    print(json.dumps(globals()[name](*arguments)), flush=True)

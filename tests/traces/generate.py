"""Writes the traces in this directory, by running FSDP2 with fake tensors. Needs no GPU.

PYTHONPATH=build/python .venv/bin/python tests/traces/generate.py [NAME...]
"""

import argparse
import functools
from pathlib import Path

import torch

import models
from commpool.torch._estimate.recording import rehearse


def record(shape, *, world_size=8, micro_batches=1, **sharding):
    def step(forward):
        for _ in range(micro_batches):
            forward().sum().backward()

    with torch.device("meta"):
        model = models.Decoder(shape)
    tokens = torch.zeros(1, 16, dtype=torch.long)
    shard = functools.partial(models.shard, **sharding)
    recorder = rehearse(model, tokens, world_size=world_size, shard=shard, step=step, steps=3)
    return recorder.journal.trace()


TRACES = {
    "llama3_8b_default": lambda: record(models.LLAMA3_8B),
    "llama3_8b_accum2": lambda: record(models.LLAMA3_8B, micro_batches=2),
    "llama3_8b_prefetch2": lambda: record(models.LLAMA3_8B, prefetch=2),
    "llama3_8b_bf16reduce": lambda: record(models.LLAMA3_8B, reduce_dtype=torch.bfloat16),
    "llama3_70b_default": lambda: record(models.LLAMA3_70B),
    "moe16b_default": lambda: record(models.MOE_16B),
    "small_uneven": lambda: record(models.SMALL_UNEVEN, world_size=4),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(TRACES)}")
    names = parser.parse_args().names or TRACES
    if unknown := [name for name in names if name not in TRACES]:
        parser.error(f"no such trace: {', '.join(unknown)}")
    for name in names:
        trace = TRACES[name]()
        trace.write(Path(__file__).with_name(f"{name}.csv"))
        print(f"{name}: {len(trace.events)} events, {trace.peak_live_bytes:,} bytes live at most")


if __name__ == "__main__":
    main()

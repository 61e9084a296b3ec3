"""The examples of docs/pytorch.md and docs/planning.md, on simulated GPUs."""

import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from harness import REPO
from llama import Llama
from ranks import device, run_ranks
from training import TINY, new_model


def examples(page):
    return re.findall(r"```python\n(.*?)```", (REPO / "docs" / page).read_text(), re.DOTALL)


def run_examples(scratch):
    """They run in order, and these are the names that they take for granted."""
    os.chdir(scratch)
    rank, world = dist.get_rank(), dist.group.WORLD
    names = {"torch": torch, "Path": Path, "MixedPrecisionPolicy": MixedPrecisionPolicy}
    names |= {"Llama": Llama, "shape": TINY, "model": new_model(), "data": range(3)}
    names |= {"process_group": world, "group": world, "rank": rank, "ranks": 2, "length": 4}
    names |= {"backend": world._get_backend(device()), "graph": torch.cuda.CUDAGraph()}
    names["shard"] = torch.full((4,), float(rank), device=device())
    steps = torch.zeros(1, device=device())

    def step():
        steps.add_(names["pool"].empty(8).fill_(1)[0])
        names["pool"].mark_step()

    names["step"] = step
    for example in examples("pytorch.md") + examples("planning.md"):
        exec(example, names)
    return names["whole"].tolist(), steps.item(), names["pool"].stats().segment_bytes > 0


def test_the_examples_run_on_two_ranks(gpus, tmp_path):
    (tmp_path / "tests").symlink_to(REPO / "tests")
    assert run_ranks(gpus, 2, run_examples, tmp_path) == [([0.0] * 4 + [1.0] * 4, 2, True)] * 2
    assert "My model" in (tmp_path / "plan.svg").read_text()

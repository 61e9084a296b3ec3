"""commpool under the trainers that people use."""

import os
from unittest import mock

import torch
import torch.distributed as dist

import commpool.torch
from harness import REPO
from ranks import run_ranks

EXAMPLE = REPO / "client/examples/train_accelerate.py"
SMALL = "--layers 2 --width 24 --heads 3 --vocabulary 131 --length 8 --batch 2 --steps 4"


def let_accelerate_shard_on_cpus():
    """accelerate ignores its FSDP plugin without an accelerator. This overrules that one choice."""
    from accelerate import Accelerator, DistributedType
    from accelerate.state import AcceleratorState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    construct = Accelerator.__init__

    def construct_and_shard(accelerator, fsdp_plugin):
        construct(accelerator, fsdp_plugin=fsdp_plugin)
        state = AcceleratorState()
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    Accelerator.__init__ = construct_and_shard


def load(lines):
    script = {"__name__": "example"}
    exec(compile("\n".join(lines), EXAMPLE, "exec"), script)
    return script


def with_and_without_commpool():
    let_accelerate_shard_on_cpus()
    lines = EXAMPLE.read_text().splitlines()
    stock_lines = [line for line in lines if "commpool.torch" not in line]
    assert len(lines) - len(stock_lines) == 2, "the import and the call"
    stock, example = load(stock_lines), load(lines)
    arguments = example["parse_arguments"](SMALL.split())
    pools, install = [], commpool.torch.install
    with mock.patch("commpool.torch.install", lambda m: pools.append(install(m, poison=True))):
        losses = stock["train"](arguments), example["train"](arguments)
    with torch.device("meta"):
        full_size = example["new_model"](example["parse_arguments"]([])).num_parameters()
    (pool,) = pools
    return losses, pool.stats(), full_size


def test_accelerate_trains_gpt2_as_it_does_without_the_added_line(daemon):
    for (stock, ours), stats, full_size in run_ranks(daemon, 2, with_and_without_commpool):
        assert ours == stock
        assert len(set(ours)) == stats.steps == 4
        # Each block is gathered twice and reduced; the tied embeddings stay gathered.
        assert stats.acquires >= 4 * (2 * 3 + 2)
        assert stats.planned_acquires == stats.acquires * 3 // 4
        assert (stats.plans, stats.live_bytes) == (1, 0)
        assert full_size == 81_912_576  # distilgpt2's.

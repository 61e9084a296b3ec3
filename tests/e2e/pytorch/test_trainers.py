"""commpool under the trainers that people use."""

import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

from harness import REPO
from launching import with_and_without_auto
from llama import Block, Llama
from ranks import run_ranks
from training import TINY, batches, compare_with_stock

EXAMPLE = REPO / "client/examples/train_accelerate.py"
SMALL = "--layers 2 --width 24 --heads 3 --vocabulary 131 --length 8 --batch 2 --steps 4"


def test_accelerate_trains_gpt2_under_auto_as_it_does_without(gpus):
    (stock, _), (ours, report) = with_and_without_auto(gpus, EXAMPLE, *SMALL.split())
    assert ours == stock
    assert len({line.split()[-1] for line in ours.splitlines()}) == 4
    # Each block is gathered twice and reduced; the tied embeddings stay gathered.
    planned, buffers = map(int, re.search(r"(\d+) of (\d+) buffers in 4 steps", report).groups())
    assert buffers >= 4 * (2 * 3 + 2)
    assert planned == buffers * 3 // 4
    assert "plans 1," in report


class Decoder(Llama):
    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


def chunked_loss_model():
    """Sharded as torchtitan shards: the norm and the head are one unit, run at different times."""
    torch.manual_seed(0)
    model, mesh = Decoder(TINY), init_device_mesh("cpu", (2,))
    for unit in [model.embedding, *model.blocks]:
        fully_shard(unit, mesh=mesh)
    # Stock torch 2.11 crashes on that unit: it does not gather the norm again after `reshard`.
    tail = [model.norm, model.head] if torch.__version__ >= "2.16" else model.head
    fully_shard(tail, mesh=mesh, reshard_after_forward=False)
    return fully_shard(model, mesh=mesh)


def chunked_loss_steps(model):
    """Each chunk of the head has a backward pass of its own, before that of the decoder."""
    optimizer, head = torch.optim.SGD(model.parameters(), lr=0.1), model.head
    for _, tokens in zip(range(6), batches(), strict=False):
        hidden = model(tokens[:, :-1])
        chunks = [chunk.requires_grad_() for chunk in hidden.detach().chunk(4, dim=1)]
        head.set_reshard_after_backward(False)
        head.unshard()
        for chunk, labels in zip(chunks, tokens[:, 1:].chunk(4, dim=1), strict=True):
            head.set_requires_gradient_sync(chunk is chunks[-1], recurse=False)
            loss = F.cross_entropy(head(chunk).flatten(0, 1), labels.flatten())
            loss.backward()
        head.set_reshard_after_backward(True)
        head.reshard()
        hidden.backward(torch.cat([chunk.grad for chunk in chunks], dim=1))
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def test_a_chunked_loss_is_planned_and_equals_stock(daemon):
    for stats in run_ranks(daemon, 2, compare_with_stock, chunked_loss_model, chunked_loss_steps):
        assert stats.planned_acquires >= stats.acquires * 2 / 3 > 0
        assert (stats.slabs, stats.live_bytes) == (1, 0)


def two_pipelines():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    place = mesh["pp"].get_local_rank()

    def make():
        torch.manual_seed(place)
        # Unequal stages: ranks of different stages could not agree, and must not be asked to.
        parts = [nn.Sequential(*(Block(TINY) for _ in range(1 + place))) for _ in range(2)]
        for part in parts:
            for unit in [*part, part]:
                fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=False)
        return nn.ModuleList(parts)

    def train(parts):
        stages = [
            PipelineStage(part, 2 * i + place, 4, torch.device("cpu"), group=mesh.get_group("pp"))
            for i, part in enumerate(parts)
        ]
        schedule = ScheduleInterleaved1F1B(stages, 2, loss_fn=F.mse_loss)
        optimizer = torch.optim.SGD(parts.parameters(), lr=0.1)
        data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
        for _ in range(6):
            x = torch.randn(2, 4, TINY.width, generator=data)
            if place == 0:
                schedule.step(x)
            else:
                schedule.step(target=-x)
            yield next(parts.parameters()).grad
            optimizer.step()
            optimizer.zero_grad()

    return compare_with_stock(make, train, check=True)


def test_a_ranks_pipeline_stages_share_one_pool_and_equal_stock(daemon):
    for stats in run_ranks(daemon, 4, two_pipelines):
        assert stats.planned_acquires >= stats.acquires * 2 / 3
        assert (stats.local_ranks, stats.slabs, stats.live_bytes) == (2, 1, 0)

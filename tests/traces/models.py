"""Decoders at the shapes of well-known models, and the usual ways to shard them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    hidden: int
    # With experts, every layer but the first has this many on each rank, of this hidden size.
    local_experts: int = 0
    expert_hidden: int = 0
    shared_hidden: int = 0


LLAMA3_8B = Shape(vocabulary=128256, width=4096, layers=32, heads=32, kv_heads=8, hidden=14336)
LLAMA3_70B = Shape(vocabulary=128256, width=8192, layers=80, heads=64, kv_heads=8, hidden=28672)
# 64 experts, spread over 4 ranks.
MOE_16B = Shape(102400, 2048, 28, 16, 16, 10944, 16, expert_hidden=1408, shared_hidden=2816)
# Nothing here divides by 4 ranks.
SMALL_UNEVEN = Shape(vocabulary=301, width=42, layers=5, heads=3, kv_heads=1, hidden=113)


class Attention(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.query = nn.Linear(shape.width, shape.width, bias=False)
        self.key = nn.Linear(shape.width, shape.kv_heads * self.head_width, bias=False)
        self.value = nn.Linear(shape.width, shape.kv_heads * self.head_width, bias=False)
        self.out = nn.Linear(shape.width, shape.width, bias=False)

    def forward(self, x):
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Every token goes to every local expert: routing does not change what FSDP2 gathers."""

    def __init__(self, count, width, hidden):
        super().__init__()
        self.gate = nn.Parameter(torch.randn(count, width, hidden) * 0.02)
        self.up = nn.Parameter(torch.randn(count, width, hidden) * 0.02)
        self.down = nn.Parameter(torch.randn(count, hidden, width) * 0.02)

    def forward(self, x):
        tokens = x.unsqueeze(1)
        return ((F.silu(tokens @ self.gate) * (tokens @ self.up)) @ self.down).mean(1)


class Layer(nn.Module):
    def __init__(self, shape, sparse):
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width)
        self.attention = Attention(shape)
        self.feed_norm = nn.RMSNorm(shape.width)
        self.feed = FeedForward(shape.width, shape.shared_hidden if sparse else shape.hidden)
        self.experts = (
            Experts(shape.local_experts, shape.width, shape.expert_hidden) if sparse else None
        )

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        normed = self.feed_norm(x)
        x = x + self.feed(normed)
        return x if self.experts is None else x + self.experts(normed)


class Decoder(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.Sequential(
            *(Layer(shape, sparse=i > 0 and shape.local_experts > 0) for i in range(shape.layers))
        )
        self.head = nn.Sequential(
            nn.RMSNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False)
        )

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)))


def shard(model, mesh, *, reduce_dtype=torch.float32, prefetch=0):
    """One unit for the embedding, each layer, each layer's experts, and the head."""
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype)
    if sparse := [layer for layer in model.layers if layer.experts is not None]:
        grid = init_device_mesh("cpu", (2, mesh.size() // 2), mesh_dim_names=("edp", "ep"))
        for layer in sparse:
            fully_shard(layer.experts, mesh=grid["edp"], mp_policy=policy)
    units = [model.embedding, *model.layers, model.head]
    for unit in units:
        # The backward pass needs the head again at once.
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=unit is not model.head)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    if prefetch:
        for i, unit in enumerate(units):
            unit.set_modules_to_forward_prefetch(units[i + 1 : i + 1 + prefetch])
            unit.set_modules_to_backward_prefetch(units[max(i - prefetch, 0) : i][::-1])

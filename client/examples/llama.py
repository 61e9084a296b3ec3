"""A Llama-shaped language model: RMSNorm, rotary attention with grouped keys, and SwiGLU."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard


@dataclass(frozen=True)
class Shape:
    vocabulary: int = 2048
    width: int = 256
    hidden: int = 704
    layers: int = 4
    heads: int = 8
    key_heads: int = 2


def rotate(x: torch.Tensor, start: int) -> torch.Tensor:
    """Apply rotary position embeddings to [batch, head, position, feature]."""
    positions, half = x.shape[-2], x.shape[-1] // 2
    speeds = 500_000.0 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.outer(torch.arange(start, start + positions, device=x.device), speeds)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, low * sin + high * cos], dim=-1)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.attention_norm = nn.RMSNorm(shape.width)
        self.query = nn.Linear(shape.width, shape.width, bias=False)
        self.key = nn.Linear(shape.width, shape.key_heads * self.head_width, bias=False)
        self.value = nn.Linear(shape.width, shape.key_heads * self.head_width, bias=False)
        self.mix = nn.Linear(shape.width, shape.width, bias=False)
        self.feed_norm = nn.RMSNorm(shape.width)
        self.gate = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, x: torch.Tensor, cache: torch.Tensor | None = None) -> torch.Tensor:
        """``cache`` has the keys and values so far, and a last position for those of ``x``."""
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        start = 0 if cache is None else cache.shape[-2] - 1
        query, key = rotate(query, start), rotate(key, start)
        if cache is not None:
            cache[..., start:, :] = torch.stack([key, value])
            key, value = cache
        attended = F.scaled_dot_product_attention(
            query, key, value, is_causal=cache is None, enable_gqa=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.feed_norm(x)
        fed: torch.Tensor = self.down(F.silu(self.gate(normed)) * self.up(normed))
        return x + fed


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)

    def logits(self, tokens: torch.Tensor, cache: torch.Tensor | None = None) -> torch.Tensor:
        """With a ``cache`` for each block, ``tokens`` is only the latest of each sequence."""
        x = self.embedding(tokens)
        for i, block in enumerate(self.blocks):
            x = block(x) if cache is None else block(x, cache[i])
        logits: torch.Tensor = self.head(self.norm(x))
        return logits

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each token from those before it."""
        logits = self.logits(tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def shard(model: Llama, **options: Any) -> Llama:
    """Make each block an FSDP2 unit, and the rest one more. ``options`` are fully_shard's."""
    for block in model.blocks:
        fully_shard(block, **options)
    fully_shard(model, **options)
    return model

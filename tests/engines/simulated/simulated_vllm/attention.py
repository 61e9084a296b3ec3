"""Attention over a paged cache, in plain torch."""

import itertools
from typing import ClassVar

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention import backend


class Backend(backend.AttentionBackend):
    """Its cache is [block, head, place in the block, key then value]."""

    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16]

    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return Attention

    @staticmethod
    def get_builder_cls():
        return Requests

    @staticmethod
    def get_kv_cache_shape(blocks, block_size, heads, head_size, *_, **__):  # vLLM 0.24 asks.
        return blocks, heads, block_size, 2 * head_size

    @classmethod
    def supported_kv_cache_layouts(cls):
        from vllm.v1.kv_cache_interface import KVCacheLayout

        return (KVCacheLayout.LBHNC,)


class Requests(backend.AttentionMetadataBuilder):
    def __init__(self, *arguments, **options):  # It is abstract there.
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        """For each new token: where its request is cached, its place there, and what it sees."""
        batch, size = common_attn_metadata, self.kv_cache_spec.block_size
        lengths = batch.seq_lens.tolist()[: batch.num_reqs]
        spans = itertools.pairwise(batch.query_start_loc.tolist())
        new = [
            (request, place)
            for request, (length, (start, end)) in enumerate(zip(lengths, spans, strict=False))
            for place in range(length - (end - start), length)
        ]
        requests, places = torch.tensor(new, device=self.device).T
        past = torch.arange(max(lengths), device=self.device)
        blocks = batch.block_table_tensor[requests][:, past // size].long()
        return blocks, past % size, places, past <= places[:, None]


class Attention(backend.AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, *_, **__):
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_kv_heads

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if attn_metadata is None:  # A run that measures memory.
            return output.zero_()
        blocks, offsets, places, visible = attn_metadata
        count = len(places)
        own = blocks.gather(1, places[:, None])[:, 0]
        kv_cache[own, :, offsets[places]] = torch.cat((key[:count], value[:count]), -1)
        seen = kv_cache[blocks, :, offsets].where(visible[:, :, None, None], 0)
        keys, values = seen.transpose(1, 2).chunk(2, -1)
        mask = visible[:, None, None]
        output[:count] = scaled_dot_product_attention(
            query[:count, :, None], keys, values, mask, scale=self.scale, enable_gqa=True
        )[:, :, 0]
        return output

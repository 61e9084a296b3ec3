"""Attention over a paged cache, in plain torch."""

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
    _cudagraph_support = backend.AttentionCGSupport.ALWAYS

    def __init__(self, *arguments, **options):  # It is abstract there.
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        """A graph holds addresses, and the model runner's own buffers keep theirs."""
        return common_attn_metadata


class Attention(backend.AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, *_, **__):
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_kv_heads

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        """Every token against every request's cache, under a mask, so that a graph can hold it."""
        if attn_metadata is None:  # A run that measures memory.
            return output.zero_()
        batch, block_size = attn_metadata, kv_cache.shape[2]
        count, requests = batch.num_actual_tokens, batch.num_reqs
        slots = batch.slot_mapping[:count].clamp(min=0)  # Padding has -1, and block 0 is spare.
        new = torch.cat((key[:count], value[:count]), -1)
        kv_cache[slots // block_size, :, slots % block_size] = new

        # [request, place, head, key then value]. What lies past a request's end may be NaN.
        cached = kv_cache[batch.block_table_tensor[:requests]].transpose(2, 3).flatten(1, 2)
        places = torch.arange(cached.shape[1], device=query.device)
        lengths = batch.seq_lens[:requests, None]
        cached = cached.masked_fill((places >= lengths)[:, :, None, None], 0)
        keys, values = cached.flatten(0, 1).transpose(0, 1).float().chunk(2, -1)

        # [token, request, place]
        tokens = torch.arange(count, device=query.device)[:, None, None]
        bounds = batch.query_start_loc[: requests + 1, None]
        starts, ends = bounds[:-1], bounds[1:]
        visible = (starts <= tokens) & (tokens < ends) & (places <= tokens + lengths - ends)
        queries = query[:count].transpose(0, 1).float()
        output[:count] = scaled_dot_product_attention(
            queries, keys, values, visible.flatten(1), scale=self.scale, enable_gqa=True
        ).transpose(0, 1)
        return output

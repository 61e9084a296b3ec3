"""torchtitan's debug Llama, made small. Its attention is plain torch, for the simulated GPU."""

import importlib

import torch.nn.functional as F
from torchtitan.tools import utils
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def causal(q, k, v, *_, **__):
    return F.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), is_causal=True
    ).transpose(0, 1)


attention = importlib.import_module("torchtitan.models.common.attention.attention")
attention.varlen_attn = causal
utils.get_cuda_flash_attention_impl = lambda: None


def small():
    """As in Llama 3, the embedding and the head are far larger than a layer."""
    config = llama3_debugmodel(seq_len=8)
    model = config.model
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 1 << 17
    config.loss.loss_fn.global_vocab_size = model.vocab_size
    config.model.layers = config.model.layers[:2]
    config.training.steps = 5
    config.training.mixed_precision_param = "float32"
    config.debug.seed = 0
    return config

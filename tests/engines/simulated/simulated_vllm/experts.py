"""A layer of experts and its router, in plain torch."""

import torch
from torch.nn.functional import silu


class Unspecialized:
    """A platform for which the router has no kernel of its own."""

    def __getattr__(self, _):
        return lambda *_: False


def route(hidden_states, gating_output, topk, renormalize, **_):
    weights, ids = gating_output.softmax(-1).topk(topk)
    return weights / weights.sum(-1, True) if renormalize else weights, ids, None


def compute(_method, layer, x, topk_weights, topk_ids, **_):
    total = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        gate, up = (x @ first.T).chunk(2, -1)
        total += (topk_weights * (topk_ids == expert)).sum(-1, True) * (silu(gate) * up @ second.T)
    return total


def replace_the_kernels():
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router, gate_linear

    gate_linear.current_platform = Unspecialized()
    fused_topk_router.fused_topk = route
    method.UnquantizedFusedMoEMethod.apply = compute
    # The kernel also exchanges tokens between engines that share experts. This has vLLM do that.
    method.UnquantizedFusedMoEMethod.supports_internal_mk = False
    method.UnquantizedFusedMoEMethod.maybe_make_prepare_finalize = lambda *_, **__: None

"""Has vLLM's engine core forget what older weights have computed. A worker cannot reach that."""

import functools
from typing import Any

from vllm.v1.engine.core import EngineCore

_CHANGE_WEIGHTS = "update_weights", "finish_weight_update", "reload_weights"
_plain = EngineCore.collective_rpc


@functools.wraps(_plain)
def _collective_rpc(core: Any, method: Any, *arguments: Any, **options: Any) -> Any:
    result = _plain(core, method, *arguments, **options)
    if method in _CHANGE_WEIGHTS and _is_ours(core.vllm_config):
        # Running requests start again from their tokens so far.
        core.reset_prefix_cache(reset_running_requests=True)
        core.reset_encoder_cache()
    return result


def _is_ours(config: Any) -> bool:
    backend = getattr(config.weight_transfer_config, "backend", None)
    return backend == "commpool" or "commpool" in str(config.parallel_config.worker_cls)


EngineCore.collective_rpc = _collective_rpc

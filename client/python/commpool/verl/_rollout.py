"""The trainer's side of a vLLM replica. It publishes the weights, and hands over the GPU."""

import contextlib
import itertools
import json
import os
import uuid
from typing import Any

import torch.distributed as dist
from verl.workers.rollout.vllm_rollout import ServerAdapter
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID

import commpool
from commpool.torch._engines.parameters import is_quantized
from commpool.torch._engines.turn import turn_timeout
from commpool.torch._weights.publish import publish
from commpool.torch._weights.team import Team
from commpool.verl._trainer import state

_NAME = "policy"
_SETTINGS = "+actor_rollout_ref.rollout.engine_kwargs.vllm"


class Adapter(ServerAdapter):
    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, *arguments: Any, **options: Any
    ) -> None:
        _check(config, model_config, device_mesh)
        super().__init__(config, model_config, device_mesh, *arguments, **options)
        # Ray's job ids would not do: every new cluster begins with the same one.
        ours = os.environ.get("COMMPOOL_NAMESPACE") or f"verl-{uuid.uuid4().hex[:12]}"
        self._namespace = Team(dist.group.WORLD).gather(ours)[0]
        self._versions = itertools.count()

    async def resume(self, tags: list[str]) -> None:
        """verl wakes the weights while the trainer is on the GPU, so that waits for the update."""
        if "kv_cache" in tags:  # Every replica has loaded the version by now.
            with (
                commpool.connect(namespace=self._namespace) as session,
                contextlib.suppress(commpool.NotFound),  # Another rank of this node was first.
            ):
                session.unlink(_NAME, "cpu")
            await super().resume(tags)

    async def update_weights(
        self,
        weights: Any,
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = False,
        **_: Any,
    ) -> None:
        update: dict[str, Any] = {"name": _NAME, "version": (version := next(self._versions))}
        if peft_config and base_sync_done:
            config = json.loads(json.dumps(peft_config, default=list))  # It has sets and enums.
            update["lora"] = {"id": VLLM_LORA_INT_ID, "config": config}
        patience = turn_timeout()
        publish(
            _NAME,
            weights,
            version=version,
            ttl=patience + 60,  # The engine may wait that long for its turn.
            timeout=patience,
            group=dist.group.WORLD,
            namespace=self._namespace,
        )
        state().turn.release()
        await super().resume(["weights"])
        await self._execute_method(
            "init_weight_transfer_engine", args=({"namespace": self._namespace},)
        )
        await self._execute_method("start_weight_update")
        await self._execute_method("update_weights", args=(update,))
        await self._execute_method("finish_weight_update")
        if self._has_server:
            await self.server_handle.clear_kv_cache.remote()
            if global_steps is not None:
                await self.server_handle.set_global_steps.remote(global_steps)


def _check(config: Any, model_config: Any, device_mesh: Any) -> None:
    if config.name != "vllm":
        raise commpool.Unsupported(f"COMMPOOL_VERL works with vLLM, and not with {config.name}")
    if device_mesh is None:
        raise commpool.Unsupported(
            "COMMPOOL_VERL is for a trainer and engines on the same GPUs, and these rollout "
            "workers have GPUs of their own"
        )
    if not state.cache_info().currsize:
        raise commpool.Unsupported(
            "COMMPOOL_VERL works with verl's FSDP trainers (strategy fsdp or fsdp2). It cannot "
            "offload the state of Megatron or of any other training engine"
        )
    if config.quantization or is_quantized(model_config.hf_config):
        raise commpool.Unsupported(
            "COMMPOOL_VERL does not quantize the trainer's weights, so it needs "
            "rollout.quantization=null and a checkpoint that is not quantized"
        )
    given = config.engine_kwargs.get("vllm") or {}
    transfer = given.get("weight_transfer_config") or {}
    for setting, is_set in {
        f"{_SETTINGS}.worker_cls=commpool.vllm.Worker": "worker_cls" in given,
        f"{_SETTINGS}.weight_transfer_config.backend=commpool": "commpool" in str(transfer),
        "actor_rollout_ref.rollout.free_cache_engine=True": config.free_cache_engine,
        "actor_rollout_ref.model.mtp.enable=False": not model_config.mtp.enable,
    }.items():
        if not is_set:
            raise commpool.InvalidArgument(f"COMMPOOL_VERL needs the setting {setting}")

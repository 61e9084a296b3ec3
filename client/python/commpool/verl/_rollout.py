"""The trainer's side of a vLLM replica. It publishes the weights, and hands over the GPU."""

import contextlib
import itertools
import json
import logging
import os
import uuid
from typing import Any

import torch.distributed as dist
from verl.workers.rollout.vllm_rollout import ServerAdapter
from verl.workers.rollout.vllm_rollout.utils import VLLM_LORA_INT_ID

import commpool
from commpool.torch._engines.dtypes import Narrowing
from commpool.torch._engines.parameters import is_quantized
from commpool.torch._engines.turn import turn_timeout
from commpool.torch._weights.fetch import fetch
from commpool.torch._weights.memory import Room, current_stream
from commpool.torch._weights.publish import publish
from commpool.torch._weights.team import Team
from commpool.verl._trainer import state
from commpool.verl._weights import PolicyWeights, narrowed

_NAME, _DTYPES = "policy", "policy-dtypes"
_SETTINGS = "+actor_rollout_ref.rollout.engine_kwargs.vllm"
# A version on a GPU cannot be offloaded, so whoever holds one waits only briefly for more room.
_BRIEFLY = 10.0
_PAUSE = 16  # How many updates go through the host after the GPUs have had no room for one.


class Adapter(ServerAdapter):
    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, *arguments: Any, **options: Any
    ) -> None:
        _check(config, model_config, device_mesh)
        super().__init__(config, model_config, device_mesh, *arguments, **options)
        self._team = Team(dist.group.WORLD)
        # Ray's job ids would not do: every new cluster begins with the same one.
        ours = os.environ.get("COMMPOOL_NAMESPACE") or f"verl-{uuid.uuid4().hex[:12]}"
        self._namespace = self._team.gather(ours)[0]
        self._versions = itertools.count()
        self._narrowing: Narrowing | None = None
        self._next_on_gpus = 0
        self._is_on_host = False

    async def resume(self, tags: list[str]) -> None:
        """verl wakes the weights while the trainer is on the GPU, so that waits for the update."""
        if "kv_cache" in tags:  # Every replica has loaded the version by now.
            if self._is_on_host:
                self._unlink(_NAME)
                self._is_on_host = False
            await super().resume(tags)

    async def update_weights(
        self,
        weights: Any,
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = False,
        **_: Any,
    ) -> None:
        update: dict[str, Any] = {"name": _NAME, "version": next(self._versions)}
        narrowing = self._narrowing = self._narrowing or await self._ask_for_dtypes()
        if peft_config and base_sync_done:
            config = json.loads(json.dumps(peft_config, default=list))  # It has sets and enums.
            update["lora"] = {"id": VLLM_LORA_INT_ID, "config": config}
            await self._through_the_host(dict(weights), update)
        elif not isinstance(weights, PolicyWeights):
            await self._through_the_host(narrowed(weights, narrowing), update)
        elif not await self._through_the_gpus(weights, update, narrowing):
            state().take()
            tensors, cast = weights.for_the_host(narrowing)
            await self._through_the_host(tensors, update, **cast)
        if self._has_server:
            await self.server_handle.clear_kv_cache.remote()
            if global_steps is not None:
                await self.server_handle.set_global_steps.remote(global_steps)

    async def _through_the_host(self, tensors: Any, update: dict[str, Any], **cast: Any) -> None:
        publish(
            _NAME,
            tensors,
            version=update["version"],
            timeout=turn_timeout(),
            group=dist.group.WORLD,
            namespace=self._namespace,
            **cast,
        )
        self._is_on_host = True
        state().turn.release()
        await super().resume(["weights"])
        await self._load(update, "cpu")

    async def _through_the_gpus(
        self, weights: PolicyWeights, update: dict[str, Any], narrowing: Narrowing
    ) -> bool:
        """Each GPU gets a whole version, in the room of the activations and of the KV cache.

        Returns False on every rank, with no engine changed, if some GPU has no room for that.
        """
        size = weights.size_on_gpu(narrowing)
        if size is None or update["version"] < self._next_on_gpus:
            return False
        if any(self._team.gather(state().turn.wanted).values()):  # Another job would get the room.
            return False
        device = state().region.device
        state().turn.keep_only_the_regions()
        with contextlib.ExitStack() as stack:
            session = stack.enter_context(commpool.connect(namespace=self._namespace))
            with contextlib.ExitStack() as writing:
                lack = None
                try:
                    draft = session.draft(
                        _NAME, size, device, version=update["version"], timeout=_BRIEFLY
                    )
                    room = writing.enter_context(Room(draft, device))
                except (commpool.OutOfMemory, commpool.Timeout) as error:
                    lack = str(error)
                if not self._all_have_room(lack, update):
                    return False
                weights.write(room)
                draft.publish(current_stream(device))
                stack.callback(session.unlink, _NAME, device)
            state().turn.release()
            try:
                await self._execute_method("wake_to_load", args=(_BRIEFLY,))
            except Exception as error:  # It has lost its type on the way.
                lack = str(error)
            if not self._all_have_room(lack, update):
                # A replica that has found room must not keep it while the trainer waits.
                await self._execute_method("sleep")
                return False
            with self._team.attempt():
                await self._load(update, "cuda")
            self._team.gather(None)  # Only a replica's first rank knows when it has loaded.
        await super().resume(["weights"])
        return True

    def _all_have_room(self, lack: str | None, update: dict[str, Any]) -> bool:
        cause = next(filter(None, self._team.gather(lack).values()), None)
        if cause:
            self._next_on_gpus = update["version"] + _PAUSE
            if self._team.rank == 0:
                message = "commpool: the next %d updates go through the host, since %s"
                logging.getLogger(__name__).warning(message, _PAUSE, cause)
        return cause is None

    async def _load(self, update: dict[str, Any], device: str) -> None:
        setup = {"namespace": self._namespace, "device": device}
        await self._execute_method("init_weight_transfer_engine", args=(setup,))
        await self._execute_method("start_weight_update")
        await self._execute_method("update_weights", args=(update,))
        await self._execute_method("finish_weight_update")

    async def _ask_for_dtypes(self) -> Narrowing:
        described = {}
        with self._team.attempt():
            if self._team.rank == 0:
                await self._execute_method("publish_dtypes", args=(_DTYPES, self._namespace))
                with fetch(_DTYPES, pin=False, namespace=self._namespace) as found:
                    described = {name: tensor.dtype for name, tensor in found.items()}
                self._unlink(_DTYPES)
        return Narrowing(self._team.gather(described)[0], state().names)

    def _unlink(self, name: str) -> None:
        with (
            commpool.connect(namespace=self._namespace) as session,
            contextlib.suppress(commpool.NotFound),  # Another rank of this node was first.
        ):
            session.unlink(name, "cpu")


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

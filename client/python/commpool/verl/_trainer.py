"""verl's FSDP engines, with their state in a region.

verl runs the actor, the critic and the reference model of a GPU in one process, so they share one
region and one turn. Whichever needs the GPU takes the turn, and the rollout's adapter releases it.
"""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from verl.utils.model import convert_weight_keys
from verl.workers.engine.fsdp import transformer_impl

import commpool
from commpool.torch._engines.turn import EngineTurn, size_from
from commpool.torch._turns.region import Region

_DEFAULT_FRACTION = 0.8


class State:
    def __init__(self) -> None:
        job = os.environ.get("COMMPOOL_JOB") or "trainer"
        self.region = Region("state", job=job)
        card = torch.cuda.get_device_properties(self.region.device).total_memory
        size = size_from("COMMPOOL_TRAINER_BYTES") or int(_DEFAULT_FRACTION * card)
        assert dist.group.WORLD is not None
        # The engines are commpool's too, so only what they lack room for has to leave.
        self.turn = EngineTurn(self.region, size=size, ranks=dist.group.WORLD, job=job, lazy=True)

    def take(self) -> None:
        try:
            self.turn.take()
        except commpool.OutOfMemory as error:
            raise commpool.OutOfMemory(
                f"the trainer's turn does not fit. Set COMMPOOL_TRAINER_BYTES lower, or raise the "
                f"pool's limit: {error}"
            ) from None


state = functools.cache(State)


class _TakesTurns(transformer_impl.FSDPEngine):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._is_offload_param = self._is_offload_optimizer = False  # The region does that.

    def initialize(self) -> None:
        state().take()
        super().initialize()
        # verl keeps a reference model on the host by itself.
        if not (self.engine_config.forward_only or self._uses_fsdp2_cpu_offload_policy):
            state().region.adopt(self.module, self.optimizer or ())
        state().turn.release()  # The rollout engines start next.

    def to(self, device: str, *_: object, **__: object) -> None:
        """verl asks for the host after every pass. The state leaves only when an engine wakes."""
        if device != "cpu":
            state().take()

    def train_mode(self, **options: Any) -> Any:
        state().take()
        return super().train_mode(**options)

    def eval_mode(self, **options: Any) -> Any:
        state().take()
        return super().eval_mode(**options)

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        state().take()
        super().save_checkpoint(*arguments, **options)

    def load_checkpoint(self, *arguments: Any, **options: Any) -> None:
        state().take()
        super().load_checkpoint(*arguments, **options)


class Policy(_TakesTurns, transformer_impl.FSDPEngineWithLMHead):
    def get_per_tensor_param(self, *arguments: Any, **options: Any) -> Any:
        """The shards as they are, unless verl has to transform whole tensors."""
        state().take()
        has_experts = any(".experts." in name for name, _ in self.module.named_parameters())
        is_sent_by_verl = not (arguments or options)  # To a replica with GPUs of its own.
        is_base = self._is_lora and not options.get("base_sync_done", True)
        if is_sent_by_verl or has_experts or self._qat_enabled or (self._is_lora and not is_base):
            return super().get_per_tensor_param(*arguments, **options)
        model = getattr(self.module, "_fsdp_wrapped_module", self.module)
        shards = self.module.state_dict()
        if is_base:  # verl would move the whole model to the host and back, out of the region.
            shards = {
                name.removeprefix("base_model.model."): shard
                for name, shard in shards.items()
                if ".lora_" not in name
            }
        return convert_weight_keys(shards, model), None


class Critic(_TakesTurns, transformer_impl.FSDPEngineWithValueHead):
    pass

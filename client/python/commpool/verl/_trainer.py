"""verl's FSDP engines, with their state in a region.

verl runs the actor, the critic and the reference model of a GPU in one process, so they share one
region and one turn. Whichever needs the GPU takes the turn, and the rollout's adapter releases it.
"""

import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from verl.workers.engine.fsdp import transformer_impl

import commpool
from commpool.torch._engines.turn import EngineTurn, size_from
from commpool.torch._turns.region import Region
from commpool.verl._weights import PolicyWeights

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
        self.names: list[str] = []
        """Of the policy's parameters."""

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
    def _build_module(self) -> Any:
        module = super()._build_module()
        state().names = [name for name, _ in module.named_parameters()]
        return module

    @functools.cached_property
    def _weights(self) -> PolicyWeights:
        return PolicyWeights(self.module, self.model_config.hf_config.model_type, self._is_lora)

    def get_per_tensor_param(self, *arguments: Any, **options: Any) -> Any:
        """Gathers nothing, unless verl has to transform whole tensors."""
        state().take()
        is_sent_by_verl = not (arguments or options)  # To a replica with GPUs of its own.
        has_adapter = self._is_lora and options.get("base_sync_done", True)
        if is_sent_by_verl or has_adapter or self._qat_enabled:
            return super().get_per_tensor_param(*arguments, **options)
        return self._weights, None


class Critic(_TakesTurns, transformer_impl.FSDPEngineWithValueHead):
    pass

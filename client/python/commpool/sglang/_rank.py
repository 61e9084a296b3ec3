"""One scheduler's memory and weights. It stands where SGLang's memory saver would."""

import contextlib
import json
from typing import Any

import torch
import torch.distributed as dist

import commpool
from commpool.torch._engines.memory import EngineMemory
from commpool.torch._engines.needs import Needs
from commpool.torch._engines.parameters import (
    Marks,
    Parameters,
    checkpoint_parameters,
    is_quantized,
)
from commpool.torch._engines.turn import size_from
from commpool.torch._engines.versions import Loader, Tensors

# Most of SGLang's models have these, and do not say so.
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_REQUEST = "name", "version", "device", "timeout"


class Rank:
    enabled = True

    def __init__(self) -> None:
        self.memory: EngineMemory
        self.loader: Loader | None = None
        self._model: torch.nn.Module | None = None
        self._quantized = False

    def follow(self, runner: Any) -> None:
        """Take the model of this runner as the one that is served, which a draft model is not."""
        if runner.model is not self._model:
            self._model, self._quantized = runner.model, is_quantized(runner.model_config.hf_config)
            fused = _FUSED | getattr(runner.model, "packed_modules_mapping", {})
            needs = Needs(runner.model, self.parameters(), fused, self._quantized)
            self.loader = Loader("SGLang", needs, self._ranks)

    def parameters(self) -> Parameters:
        assert self._model is not None
        return checkpoint_parameters(self._model, self._quantized)

    def start(self, fraction: float, ranks: dist.ProcessGroup) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        extra = size_from("COMMPOOL_SGLANG_EXTRA") or 0
        self.memory = EngineMemory("sglang", device, fraction, ranks, extra)
        self._ranks = ranks

    def region(
        self, tag: str, enable_cpu_backup: bool = False
    ) -> contextlib.AbstractContextManager[object]:
        if tag not in ("weights", "kv_cache"):
            return contextlib.nullcontext()
        if enable_cpu_backup:
            return self.memory.runtime
        return self.memory.weights if tag == "weights" else self.memory.cache

    def configure_subprocess(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def check_validity(self, caller_name: str) -> None:
        """There is nothing that can be missing."""

    def pause(self, tag: str) -> None:
        """The turn is released as a whole, once SGLang has paused every part."""

    def resume(self, tag: str) -> None:
        """The turn has been taken as a whole, before SGLang resumes a part."""

    def load(self, model: torch.nn.Module, names: list[str]) -> None:
        try:
            (text,) = names
            request = {key: json.loads(text)[key] for key in _REQUEST}
        except (ValueError, TypeError, KeyError):
            raise commpool.InvalidArgument(
                "this loader takes only what commpool.sglang.update() returns"
            ) from None

        def into_model(tensors: Tensors) -> set[str]:
            marks = Marks(self.parameters())
            model.load_weights(tensors)  # type: ignore[operator]
            return marks.left()

        if self.loader is not None and model is self._model:
            self.loader.load(into_model, **request)

"""One scheduler's memory and weights. It stands where SGLang's memory saver would."""

import contextlib
import json

import torch
import torch.distributed as dist

import commpool
from commpool.torch._engines.memory import EngineMemory
from commpool.torch._engines.turn import size_from
from commpool.torch._engines.versions import Loader, incomplete_weights
from commpool.torch._weights.fetch import Weights

# Most of SGLang's models have these, and do not say so.
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_REQUEST = "name", "version", "device", "timeout"


class Rank:
    enabled = True

    def __init__(self) -> None:
        self.memory: EngineMemory
        self.loader: Loader | None = None
        self.loaded_model: torch.nn.Module
        self.dropped = False  # The weights, by a release.
        self.fault: str | None = None  # Why the weights must not be served.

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

    def check_weights(self) -> None:
        if self.fault is not None:
            raise incomplete_weights(self.fault)

    def load(self, model: torch.nn.Module, names: list[str]) -> None:
        try:
            (text,) = names
            request = {key: json.loads(text)[key] for key in _REQUEST}
        except (ValueError, TypeError, KeyError):
            raise commpool.InvalidArgument(
                "this loader takes only what commpool.sglang.update() returns"
            ) from None
        if self.loader is None or model is not self.loaded_model:
            fused = _FUSED | getattr(model, "packed_modules_mapping", {})
            self.loader, self.loaded_model = Loader("SGLang", model, fused, self._ranks), model
        needs = self.loader.needs

        def into_model(weights: Weights) -> None:
            # SGLang's loaders do not say what they have loaded, so each parameter gets a mark.
            marks = {
                name: (each.data[(0,) * each.dim()], torch.finfo(each.dtype).min)
                for name, each in model.named_parameters()
                if name in needs.parameters and each.is_floating_point() and each.numel()
            }
            for place, mark in marks.values():
                place.fill_(mark)
            model.load_weights(weights.items())  # type: ignore[operator]
            left = {name for name, (place, mark) in marks.items() if place.item() == mark}
            needs.check_loaded(weights, needs.parameters - left)

        self.loader.load(into_model, **request)

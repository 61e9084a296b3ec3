"""Loads a published LoRA adapter into a vLLM worker."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
from vllm.lora.request import LoRARequest

import commpool
from commpool.torch._engines.needs import refuse_if_missing
from commpool.torch._weights.fetch import Weights

_HALVES = (".lora_A.", ".lora_B."), (".lora_B.", ".lora_A.")


def check(worker: Any, weights: Weights, lora: Any) -> None:
    if worker.vllm_config.lora_config is None:
        raise commpool.FailedPrecondition("to load an adapter, start vLLM with enable_lora")
    number, config = (lora.get("id"), lora.get("config")) if isinstance(lora, dict) else (0, None)
    if not (isinstance(number, int) and number > 0 and isinstance(config, dict)):
        raise commpool.InvalidArgument(
            f'"lora" needs a positive "id", and PEFT\'s "config" as a dict, not {lora!r:.80}'
        )
    halves = {name.replace(a, b) for name in weights for a, b in _HALVES if a in name}
    if not halves:
        raise commpool.InvalidArgument(f"version {weights.version} is not a LoRA adapter")
    refuse_if_missing(weights, halves.difference(weights))


def load(worker: Any, weights: Weights, lora: Any) -> None:
    """vLLM reads adapters only from files. It is pinned, since it cannot be read a second time."""
    with tempfile.TemporaryDirectory() as folder:
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        safetensors.torch.save_file(tensors, f"{folder}/adapter_model.safetensors")
        Path(folder, "adapter_config.json").write_text(json.dumps(lora["config"], default=list))
        # With load_inplace, the old adapter goes only once the new one has been read.
        request = LoRARequest(f"commpool-{lora['id']}", lora["id"], folder, load_inplace=True)
        try:
            worker.add_lora(request)
            worker.pin_lora(lora["id"])
        except Exception as error:
            raise commpool.InvalidArgument(
                f"vLLM cannot load version {weights.version} as an adapter: {error!r}"
            ) from error

"""The engine's side of tests/bench/engine.py. Its last line is the times, as JSON."""

import json
import os
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
from engine_setup import OPTIONS, PRETRAINED, SETTINGS, small_model
from turns import seconds_of, take_turns

from commpool.torch import publish


def main(folder, quick):
    import vllm

    loader = transformers.AutoModelForCausalLM
    model = small_model(0) if quick else loader.from_pretrained(PRETRAINED, dtype=torch.float32)
    model.save_pretrained(folder)
    state = {name: parameter.detach() for name, parameter in model.named_parameters()}
    llm = vllm.LLM(
        folder,
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,  # It never generates.
        kv_cache_memory_bytes=32 << 20,
        gpu_memory_utilization=0.1,
        worker_cls="commpool.vllm.Worker",
        worker_extension_cls="inspection.Extension",
        weight_transfer_config={"backend": "commpool"},
        **OPTIONS,
    )

    def by_commpool():
        publish("policy", state, version=1)
        llm.start_weight_update()
        llm.update_weights({"update_info": {"name": "policy", "version": 1}})
        llm.finish_weight_update()

    def by_checkpoint():
        safetensors.torch.save_file(state, Path(folder, "model.safetensors"))
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})

    def timed(update):
        expected = state["model.norm.weight"][0].add_(1).item()
        took = seconds_of(update)
        if llm.collective_rpc("first_of", args=("model.norm.weight",)) != [expected]:
            raise RuntimeError(f"{update.__name__} has left the old weights")
        return took

    rivals = {"commpool": lambda: timed(by_commpool), "checkpoint": lambda: timed(by_checkpoint)}
    take_turns(rivals, 2)
    times = take_turns(rivals, 1 if quick else 15)
    size = sum(tensor.nbytes for tensor in state.values())
    print(json.dumps(times | {"bytes": size, "vllm": vllm.__version__}))


if __name__ == "__main__":
    os.environ.update(SETTINGS, VLLM_ENABLE_V1_MULTIPROCESSING="0")  # No IPC in either time.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        main(scratch, "--quick" in sys.argv)

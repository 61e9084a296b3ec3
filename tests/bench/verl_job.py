"""verl's own trainers, adapters and vLLM workers on two simulated GPUs, with a pipe for Ray.

Stock verl and commpool update the same engine in turn. engine.py runs this.
"""

import asyncio
import collections
import contextlib
import functools
import gc
import hashlib
import inspect
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from link_meter import Meter
from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

import commpool

RANKS, STRATEGIES = 2, ("fsdp", "fsdp2")
WARM_UP = 2
TURN = 256 << 20  # Of each side.


class Extension(vLLMColocateWorkerExtension):
    @functools.cached_property
    def _meter(self):
        return Meter()

    def metered(self, count_bytes, method, args, kwargs):
        with self._meter.running(count_bytes):
            getattr(self, method)(*args, **kwargs)

    def spent(self):
        return self._meter.take()

    def digest(self):
        bits = (x.data.cpu().view(torch.uint8).numpy() for x in self.get_model().parameters())
        return hashlib.sha256(b"".join(x.tobytes() for x in bits)).hexdigest()


class Server:
    """What an adapter calls of verl's server, which is a Ray actor."""

    def __init__(self, pipe):
        self._pipe, self.count_bytes = pipe, False
        calls = {
            "collective_rpc": lambda method, timeout, args, kwargs: self._run(method, args, kwargs),
            "wake_up": lambda tags: self._run("wake_up", (tags,)),
            "sleep": lambda: self._run("sleep", (2,)),
            "clear_kv_cache": lambda: asyncio.sleep(0),  # It has served nothing.
        }
        vars(self).update({name: SimpleNamespace(remote=call) for name, call in calls.items()})

    def ask(self, method, *args):
        self._pipe.send((method, args))
        return self._pipe.recv()

    def _run(self, method, args, kwargs=None):
        async def answer():
            self._pipe.recv()

        self._pipe.send(("metered", (self.count_bytes, method, args, kwargs or {})))
        return answer()


class Side:
    """One rank of verl's colocated worker, stock or with the plug-in."""

    def __init__(self, server, folder, strategy, ours=False, offload=False):
        from verl.trainer.config import CheckpointConfig
        from verl.workers import config
        from verl.workers.engine.fsdp import FSDPEngineWithLMHead
        from verl.workers.rollout.vllm_rollout import ServerAdapter

        from commpool.verl._rollout import Adapter
        from commpool.verl._trainer import Policy

        model = config.HFModelConfig(
            path=folder, use_remove_padding=False, override_config={"attn_implementation": "eager"}
        )
        offloads = {"param_offload": offload, "optimizer_offload": offload}
        self.trainer = (Policy if ours else FSDPEngineWithLMHead)(
            model,
            config.FSDPEngineConfig(strategy=strategy, use_torch_compile=False, **offloads),
            config.FSDPOptimizerConfig(weight_decay=0.0, total_training_steps=1),
            CheckpointConfig(),
        )
        self.trainer.initialize()
        flags = {"worker_cls": "commpool.vllm.Worker", "weight_transfer_config": "commpool"}
        rollout = config.RolloutConfig(
            name="vllm",
            tensor_model_parallel_size=RANKS,
            free_cache_engine=ours or offload,  # Otherwise stock verl is not charged for waking.
            engine_kwargs={"vllm": flags},
            checkpoint_engine=config.CheckpointEngineConfig(update_weights_bucket_megabytes=16),
        )
        job = SimpleNamespace(get_job_id=lambda: os.environ["VERL_RAY_JOB_ID"])
        with mock.patch("ray.get_runtime_context", return_value=job):
            adapter = (Adapter if ours else ServerAdapter)(rollout, model, object())
        adapter.server_handle = self.server = server
        self.worker = SimpleNamespace(
            config=SimpleNamespace(rollout=rollout),
            actor=SimpleNamespace(engine=self.trainer),
            rollout=adapter,
            layered_summon=False,
            peft_merge=False,
            base_sync_done=True,
        )
        with self.trainer.train_mode():  # Makes Adam's state, and changes no weight.
            for parameter in self.trainer.module.parameters():
                parameter.grad = torch.zeros_like(parameter)
            self.trainer.optimizer.step()

    def step(self, count_bytes):
        """Returns what the update has cost, the rest of the switch, and the engine's digests."""
        from verl.workers.engine_workers import ActorRolloutRefWorker

        update = inspect.unwrap(ActorRolloutRefWorker.update_weights)
        adapter, meter = self.worker.rollout, Meter()
        self.server.count_bytes = count_bytes
        with contextlib.ExitStack() as training:
            with meter.running(count_bytes):
                training.enter_context(self.trainer.train_mode())
            with torch.no_grad():
                for parameter in self.trainer.module.parameters():
                    parameter.mul_(1.1)
            torch.cuda.synchronize()
            with meter.running(count_bytes):
                training.close()
        rest = self._total(meter)
        with meter.running(count_bytes):
            asyncio.run(update(self.worker))
        spent = self._total(meter)
        digest = self.server.ask("digest") if dist.get_rank() == 0 else None
        asyncio.run(adapter.release())
        return {"update": spent, "rest": rest + self._total(meter), "digest": digest}

    def _total(self, meter):
        """Of all four processes, on rank 0."""
        parts = [None] * RANKS
        dist.all_gather_object(parts, meter.take())
        if dist.get_rank() == 0:
            parts += self.server.ask("spent")
        return sum(parts, collections.Counter())


@contextlib.contextmanager
def room_for(size):
    """Claims the rest of this GPU's pool, which has room for four turns."""
    rest = (4 * TURN - size) // (2 << 20) * (2 << 20)
    with commpool.connect() as session, session.claim(rest, "cuda:0", timeout=60):
        yield


def trainer(pipe, rank, folder, rounds, count_bytes):
    from commpool.verl._trainer import state

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), RAY_LOCAL_WORLD_SIZE=str(RANKS))
    torch.cuda.set_device(0)
    store = f"file://{folder}/store"
    dist.init_process_group("cpu:gloo,cuda:nccl", store, rank=rank, world_size=RANKS)
    server, found = Server(pipe), {}
    kinds = {"stock": {}, "offloading": {"offload": True}, "commpool": {"ours": True}}
    if not count_bytes:
        del kinds["offloading"]
    for strategy in STRATEGIES:
        for kind, options in kinds.items():
            if rank == 0:
                server.ask(*(("wake_up",) if kind == "stock" else ("sleep", 2)))
            dist.barrier()
            side = None
            gc.collect()
            side = Side(server, folder, strategy, **options)
            steps = [side.step(count_bytes and i >= WARM_UP) for i in range(WARM_UP + rounds)]
            found[f"{strategy} {kind}"] = steps
        if count_bytes:
            shards = (getattr(x, "_local_tensor", x) for x in side.trainer.module.parameters())
            held = 3 * sum(shard.nbytes for shard in shards)  # With Adam's two moments.
            if state().region.nbytes < held:
                raise RuntimeError(f"the region has {state().region.nbytes} of {held} bytes")
            with room_for(TURN + held // 2):
                found[f"{strategy} crowded"] = [side.step(True) for _ in range(WARM_UP + rounds)]
        if rank == 0:
            server.ask("wake_up", ["weights"])
            server.ask("reload_weights")
        dist.barrier()
        state().region.close()
        state.cache_clear()
    if rank == 0:
        pipe.send((None, found))
    dist.destroy_process_group()


def main(folder, spec, rounds, count_bytes):
    import vllm

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**spec)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)
    os.environ["VERL_RAY_JOB_ID"] = f"bench{os.getpid()}"
    llm = vllm.LLM(
        folder,
        dtype="bfloat16",
        tensor_parallel_size=RANKS,
        enforce_eager=True,  # It never generates.
        gpu_memory_utilization=1 / 64,
        kv_cache_memory_bytes=2 << 20,  # To clear a larger one would cost the simulation CPU time.
        max_model_len=16,
        max_num_seqs=1,
        max_num_batched_tokens=16,
        worker_cls="commpool.vllm.Worker",
        worker_extension_cls="verl_job.Extension",
        weight_transfer_config={"backend": "commpool"},
    )
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with contextlib.ExitStack() as stack:
        for rank in range(RANKS):
            arguments = None if rank else theirs, rank, folder, rounds, count_bytes
            process = context.Process(target=trainer, args=arguments)
            with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=str(rank)):
                process.start()
            stack.callback(process.kill)
            stack.callback(process.join, 20)
        theirs.close()
        while (request := pipe.recv())[0]:
            pipe.send(llm.collective_rpc(request[0], args=request[1]))
    return {"steps": request[1], "parameters": model.num_parameters(), "warm_up": WARM_UP}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        result = main(scratch, *json.loads(sys.argv[1]))
    Path(sys.argv[2]).write_text(json.dumps(result))

"""GRPO on a small pretrained model: an FSDP2 trainer and a vLLM engine take turns with the GPUs.

    commpoolctl run -- python rl_loop.py [--steps 3] [vLLM's flags]

The engine samples answers from each version of the policy, and the trainer learns to prefer those
with short words. The two sides know each other only by two names in the pool, so either can start
first, and an engine that dies is started again while the trainer waits for its samples.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import commpool.torch
from commpool.torch import Region, Turn, fetch, publish
from train_fsdp2 import RANKS, join, say

if TYPE_CHECKING:
    from vllm import LLM

PROMPTS = ["The capital of France is", "Once upon a time there"]
GROUP, LENGTH = 4, 6  # Samples of each prompt, and new tokens in each.
PATIENCE = 1800.0


def trainer(options: argparse.Namespace, rank: int, rendezvous: Path) -> None:
    os.environ["COMMPOOL_JOB"] = "trainer"
    device = join(rank, rendezvous)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    state = Region("state", device)
    turn = Turn(state, extra=options.trainer_bytes, process_group=dist.group.WORLD)
    with turn.take(PATIENCE):
        for part in *model.model.layers, model:
            fully_shard(part)
        adam = torch.optim.Adam(model.parameters(), lr=options.learning_rate)
        state.adopt(model, adam)
        publish("policy", model.state_dict(), version=0, ttl=PATIENCE)

    for step in range(options.steps):
        with fetch("samples", newer_than=step - 1, timeout=PATIENCE) as samples:
            tokens, rewards = samples["tokens"].clone(), samples["rewards"].clone()
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        with turn.take(PATIENCE):
            learn(model, adam, tokens[rank].to(device), advantages[rank].to(device))
            publish("policy", model.state_dict(), version=step + 1, ttl=PATIENCE)
        say(f"trainer: version {step + 1}, from a mean reward of {rewards.mean():.2f}")
    dist.destroy_process_group()


def learn(
    model: torch.nn.Module, adam: torch.optim.Adam, tokens: torch.Tensor, advantages: torch.Tensor
) -> None:
    logits = model(tokens[:, :-1], use_cache=False).logits[:, -LENGTH:]
    chosen = logits.log_softmax(-1).gather(-1, tokens[:, -LENGTH:, None])
    (-advantages * chosen.mean((1, 2))).mean().backward()
    adam.step()
    adam.zero_grad()


def engine(options: argparse.Namespace, flags: list[str]) -> None:
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    os.setpgid(0, 0)  # So that its workers can be ended with it.
    ours = ["--model", options.model, "--worker-cls", "commpool.vllm.Worker"]
    ours += ["--weight-transfer-config", '{"backend": "commpool"}']
    ours += ["--gpu-memory-utilization", "0.6", "--max-model-len", "64", "--dtype", "float32"]
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    llm = LLM(**vars(EngineArgs.from_cli_args(parser.parse_args([*ours, *flags]))))
    try:
        llm.sleep(level=2)
        sample_each_version(llm, options)
    finally:
        # The engine core is a child process, and multiprocessing waits for those before it exits.
        llm.llm_engine.engine_core.shutdown()


def sample_each_version(llm: "LLM", options: argparse.Namespace) -> None:
    from vllm import SamplingParams

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompts = [{"prompt_token_ids": tokenizer(text).input_ids[:5]} for text in PROMPTS]
    greedy = SamplingParams(temperature=0, max_tokens=LENGTH, ignore_eos=True)
    sampled = [
        SamplingParams(seed=seed, max_tokens=LENGTH, ignore_eos=True) for seed in range(GROUP - 1)
    ]
    version = -1
    while version < options.steps:
        # Wait without the turn: the trainer needs it to publish.
        fetch("policy", newer_than=version, timeout=PATIENCE).close()
        llm.wake_up(tags=["weights"])
        llm.start_weight_update()
        llm.update_weights({"update_info": {"name": "policy"}})
        llm.finish_weight_update()
        llm.wake_up(tags=["kv_cache"])
        version = llm.collective_rpc("weights_version")[0]
        batch = [prompt for prompt in prompts for _ in range(GROUP)]
        outputs = llm.generate(batch, [greedy, *sampled] * len(prompts), use_tqdm=False)
        llm.sleep(level=2)

        tokens = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in outputs]
        rewards = [-len(each.outputs[0].text) / LENGTH for each in outputs]
        samples = {
            "tokens": torch.tensor(tokens).unflatten(0, (-1, GROUP)),
            "rewards": torch.tensor(rewards).view(-1, GROUP),
        }
        publish("samples", samples, version=version, ttl=PATIENCE)
        answer = json.dumps(PROMPTS[0] + outputs[0].outputs[0].text)
        print(f"engine (pid {os.getpid()}): version {version} says {answer}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--trainer-bytes", default="1536MiB", help="its room besides its state")
    options, flags = parser.parse_known_args()
    os.environ.setdefault("COMMPOOL_NAMESPACE", f"rl-loop-{os.getpid()}")

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as directory:
        ranks = [
            fork.Process(
                target=trainer, args=(options, rank, Path(directory, "store")), daemon=True
            )
            for rank in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("the run was ended"))
        status = -signal.SIGKILL
        while status == -signal.SIGKILL:
            status = run_engine(fork.Process(target=engine, args=(options, flags)), ranks)
        if status != 0:
            sys.exit("the run has failed")
        for rank in ranks:
            rank.join()
    for name in "policy", "samples":
        commpool.torch.unpublish(name)


def run_engine(process: BaseProcess, ranks: Sequence[BaseProcess]) -> int:
    """Returns its exit status, or 1 as soon as a rank of the trainer fails."""
    process.start()
    group = process.pid
    assert group is not None
    try:
        while process.exitcode is None:
            if any(rank.exitcode for rank in ranks):
                return 1
            time.sleep(0.1)
        return process.exitcode
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()

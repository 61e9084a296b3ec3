"""Train a model of distilgpt2's architecture under accelerate's FSDP2, with no change.

    commpoolctl run --auto -- torchrun --standalone --nproc-per-node 2 train_accelerate.py

The weights are random and the text is made up, so nothing is downloaded. It needs GPUs, because
accelerate does not shard on CPUs.
"""

import argparse
import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin  # type: ignore[import-untyped]
from transformers import GPT2Config, GPT2LMHeadModel


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for flag, default, meaning in [
        ("--layers", 6, "transformer blocks"),
        ("--width", 768, "features of a token"),
        ("--heads", 12, "attention heads"),
        ("--vocabulary", 50257, "different tokens"),
        ("--length", 128, "tokens in a sequence, at most 1024"),
        ("--batch", 4, "sequences for each rank"),
        ("--steps", 10, "optimizer steps"),
    ]:
        parser.add_argument(flag, type=int, default=default, help=f"{meaning} (default: {default})")
    return parser.parse_args(words)


def new_model(arguments: argparse.Namespace) -> torch.nn.Module:
    config = GPT2Config(
        n_layer=arguments.layers,
        n_embd=arguments.width,
        n_head=arguments.heads,
        vocab_size=arguments.vocabulary,
        bos_token_id=arguments.vocabulary - 1,
        eos_token_id=arguments.vocabulary - 1,
        use_cache=False,
    )
    return GPT2LMHeadModel(config)


def train(arguments: argparse.Namespace) -> list[float]:
    """Teach the model to count, and return each step's loss on this rank."""
    sharding = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["GPT2Block"],
        reshard_after_forward=True,
    )
    accelerator = Accelerator(fsdp_plugin=sharding)
    torch.manual_seed(0)
    model = new_model(arguments)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    model, optimizer = accelerator.prepare(model, optimizer)

    data = torch.Generator().manual_seed(accelerator.process_index)
    losses = []
    for step in range(1, arguments.steps + 1):
        starts = torch.randint(128, (arguments.batch, 1), generator=data)
        tokens = (starts + torch.arange(arguments.length)) % arguments.vocabulary
        tokens = tokens.to(accelerator.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        accelerator.print(f"step {step:3}  loss {losses[-1]:.6f}")
    return losses


if __name__ == "__main__":
    train(parse_arguments(sys.argv[1:]))
    torch.distributed.destroy_process_group()

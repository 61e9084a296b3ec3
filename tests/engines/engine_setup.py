"""What the engines need in order to run on the simulated GPU, and a model that is quick there."""

import contextlib
import json
import os
import sys

import pytest
import torch
import transformers

import commpool
from harness import COMMPOOLCTL, run, simulate

PROMPT, LENGTH = [1, 5, 9, 200], 4
SHARE = 1 / 64  # Of a simulated card, which makes 256 MiB.
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {
    # No usage reports, and no probe for this machine's address.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on the loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "0",
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "OMP_NUM_THREADS": "1",
}
if (
    torch.__version__ < "2.12"
):  # The second model runner of vLLM 0.24 needs kernels that read the host's memory.
    SETTINGS["VLLM_USE_V2_MODEL_RUNNER"] = "0"
OPTIONS = {
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "enable_prefix_caching": False,
    "dtype": "float32",
}
# The same, for a command.
FLAGS = [
    *("--enforce-eager", "--no-enable-prefix-caching", "--kv-cache-memory-bytes", "32M"),
    *("--max-num-seqs", "8", "--max-num-batched-tokens", "64", "--dtype", "float32"),
]


def status():
    return json.loads(run(COMMPOOLCTL, "status", "--json").stdout)


def leased():
    """The bytes that are leased on each GPU."""
    return [pool["leased_bytes"] for pool in status()["pools"][1:]]


@contextlib.contextmanager
def a_full_host():
    host = status()["pools"][0]
    with (
        commpool.connect() as other,
        other.claim(host["limit_bytes"] - host["leased_bytes"], timeout=10),
    ):
        yield


def python(daemon, source, *arguments):
    """Runs it to a clean exit, with this folder's modules."""
    path = os.pathsep.join([os.environ["PYTHONPATH"], *filter(None, sys.path)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", path)
        env = daemon.env | simulate.torch_environment()
    done = run(sys.executable, "-c", source, *arguments, env=env, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]


def small_model(seed, vocabulary=512):
    """With tied weights, and weights so large that each seed gives other tokens."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.3,
    )
    return transformers.LlamaForCausalLM(config).eval()


def small_mixture(seed):
    torch.manual_seed(seed)
    config = transformers.Qwen3MoeConfig(
        vocab_size=512,
        hidden_size=128,
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.3,
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def greedy(model, prompt, length):
    """What transformers appends to a prompt."""
    tokens = torch.tensor([prompt])
    with torch.no_grad():
        for _ in range(length):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1].argmax(-1, True)], 1)
    return tokens[0, len(prompt) :].tolist()

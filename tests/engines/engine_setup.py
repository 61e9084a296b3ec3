"""What the engines need in order to run on the simulated GPU, and a model that is quick there."""

import contextlib
import importlib.util
import json
import os
import random
import sys

import pytest
import torch
import transformers

import commpool
from harness import BUILD, COMMPOOLCTL, run, simulate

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
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "0",
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # So that no run depends on an earlier one.
    # What vLLM has learnt of a model's class is kept there, and saves a process at each start.
    "VLLM_CACHE_ROOT": str(BUILD / "engines/cache"),
    "VLLM_LOGGING_LEVEL": "WARNING",
    "OMP_NUM_THREADS": "1",
}
# The second model runner of vLLM 0.24 needs kernels that read the host's memory.
if torch.__version__ < "2.12":
    SETTINGS["VLLM_USE_V2_MODEL_RUNNER"] = "0"
if not importlib.util.find_spec("vllm"):  # Only its platform here keeps Dynamo from Inductor.
    SETTINGS["TORCHDYNAMO_DISABLE"] = "1"
# Only sizes: the rest is left to vLLM's defaults.
OPTIONS = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 128}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
BLOCK = 64  # Tokens. The prefix cache holds whole blocks, and vLLM's are of this size at most.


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
    """Runs it to a clean exit, with this folder's modules. Returns what it printed."""
    path = os.pathsep.join([os.environ["PYTHONPATH"], *filter(None, sys.path)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", path)
        env = daemon.env | simulate.torch_environment()
    done = run(sys.executable, "-c", source, *arguments, env=env, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout + done.stderr


class Notes:
    """What vLLM's workers note of their work, if they have `env`."""

    def __init__(self, path):
        self._path = path
        self.env = {"NOTE_STEPS_IN": str(path)}

    def having(self, key):
        lines = self._path.read_text().splitlines()
        return [note for note in map(json.loads, lines) if key in note]

    def check_defaults(self, dtype=torch.bfloat16):
        """Fails if vLLM has fallen back from one of its defaults, or has never used it."""
        steps = self.having("graphs")
        for step in steps:
            assert step["process"].startswith(("EngineCore", "VllmWorker")), step
            assert step["dtype"] == str(dtype), step
            assert step["traced"], step
        # A step that only decodes is one graph, and a short step of another kind is several.
        assert {step["graphs"] for step in steps if step["decoding"]} == {1}, steps
        assert any(step["graphs"] > 1 for step in steps), steps
        assert any(step["cached"] for step in steps), steps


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
    model = transformers.LlamaForCausalLM(config).eval()
    for layer in model.model.layers:  # Sharper attention would magnify bfloat16's rounding.
        layer.self_attn.q_proj.weight.data /= 4
    return model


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
        num_experts_per_tok=4,  # Each one shows, and no rounding can change the choice.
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


def clear_case(model):
    """A prompt, and the tokens that transformers appends to it, whatever the rounding.

    Each token's logit leads by 1, and bfloat16 moves a small model's lead by about 0.3 at most. All
    the prompts begin with the same block, so each can meet what another has left in a prefix cache.
    """
    draw = random.Random(0)
    while True:
        prompt = [*range(BLOCK), *draw.choices(range(model.config.vocab_size), k=4)]
        answer = []
        while len(answer) < LENGTH:
            with torch.no_grad():
                best = model(torch.tensor([prompt + answer])).logits[0, -1].topk(2)
            if best.values[0] - best.values[1] < 1:
                break
            answer.append(best.indices[0].item())
        else:
            return prompt, answer

"""verl's own trainer with the settings of docs/verl.md, with room for one side."""

import inspect
import re
import shlex
import sys
import tempfile

import pytest
import safetensors.torch
import torch
import transformers
from engine_setup import SHARE, Notes, python, small_model

from harness import REPO, Daemon, run, simulate, wait_until

pytestmark = pytest.mark.timeout(1200)

STEPS = 3
LORA = """
    actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.model.lora_rank=8
    actor_rollout_ref.model.lora_alpha=32 actor_rollout_ref.rollout.enforce_eager=True
    trainer.total_training_steps=2 trainer.save_freq=-1 trainer.n_gpus_per_node=1
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
"""
SMALL = f"""
    algorithm.adv_estimator=grpo
    data.train_batch_size=2 data.max_prompt_length=24 data.max_response_length=4
    data.dataloader_num_workers=0 data.filter_overlong_prompts=False
    reward.num_workers=1 reward.custom_reward_function.name=reward
    trainer.n_gpus_per_node=2 trainer.nnodes=1 trainer.logger=[console]
    trainer.total_training_steps={STEPS} trainer.val_before_train=False trainer.test_freq=-1
    trainer.save_freq=1
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=2
    +ray_kwargs.ray_init.include_dashboard=False +ray_kwargs.ray_init.object_store_memory=100000000
"""
SMALL_MODELS = f"""
    model.use_remove_padding=False model.enable_gradient_checkpointing=False
    +model.override_config.attn_implementation=eager
    actor.ppo_mini_batch_size=2 actor.ppo_micro_batch_size_per_gpu=2 actor.optim.lr=0.02
    actor.use_kl_loss=True actor.use_torch_compile=False actor.fsdp_config.use_torch_compile=False
    actor.fsdp_config.param_offload=True actor.fsdp_config.optimizer_offload=True
    ref.log_prob_micro_batch_size_per_gpu=2 ref.fsdp_config.use_torch_compile=False
    rollout.n=2 rollout.tensor_model_parallel_size=2 rollout.gpu_memory_utilization={SHARE}
    rollout.cudagraph_capture_sizes=[4,64] rollout.max_model_len=64 rollout.max_num_seqs=4
    rollout.max_num_batched_tokens=64 rollout.agent.num_workers=1
    rollout.log_prob_micro_batch_size_per_gpu=2 rollout.calculate_log_probs=True
    +rollout.engine_kwargs.vllm.kv_cache_memory_bytes=32M
"""


def reward(solution_str, **_):
    return sum(map(ord, solution_str)) % 97 / 97


def from_the_manual():
    """The variables and the settings of the page's first command."""
    block = re.search(r"```sh\n(.*?)```", (REPO / "docs/verl.md").read_text(), re.DOTALL)[1]
    words = shlex.split(block.replace("\\\n", ""), comments=True)
    python = words.index("python")
    return dict(word.split("=") for word in words[:python]), words[python + 1 : -1]


def make_a_task(folder):
    import pandas

    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content }}"
    small_model(0, len(tokenizer)).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rows = [
        {
            "prompt": [{"role": "user", "content": f"Say what follows {number}"}],  # Over a block.
            "data_source": "sums",
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": number},
        }
        for number in range(2 * STEPS)
    ]
    pandas.DataFrame(rows).to_parquet(folder / "rows.parquet")
    (folder / "reward.py").write_text(inspect.getsource(reward))
    return [
        f"actor_rollout_ref.model.path={folder}/model",
        f"data.train_files={folder}/rows.parquet",
        f"data.val_files={folder}/rows.parquet",
        f"reward.custom_reward_function.path={folder}/reward.py",
        f"trainer.default_local_dir={folder}/checkpoints",
        *SMALL.split(),
        *(re.sub(r"^\+?", r"\g<0>actor_rollout_ref.", each) for each in SMALL_MODELS.split()),
    ]


def weights_of_each_step(folder):
    """The first model's tensors, and then the shards in each of verl's checkpoints."""
    yield safetensors.torch.load_file(folder / "model/model.safetensors").values()
    for step in range(1, STEPS + 1):
        files = (folder / f"checkpoints/global_step_{step}/actor").glob("model_*.pt")
        states = [torch.load(file, "cpu", weights_only=False) for file in files]
        tied = "lm_head.weight"
        yield [x._local_tensor for state in states for name, x in state.items() if name != tied]


def train(tmp_path, *settings):
    """Returns the workers' notes, and a function that gives a metric of each step."""
    variables, command = from_the_manual()
    # Without this file, Ray asks each cloud's metadata address where it is, reports or no reports.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    notes = Notes(tmp_path / "notes")
    variables |= notes.env | {"HOME": str(tmp_path), "COMMPOOL_TRAINER_BYTES": "256MiB"}
    with (
        Daemon("--gpu-limit", "384MiB", sim=True) as daemon,
        tempfile.TemporaryDirectory() as short,  # For Ray's sockets.
    ):
        env = daemon.env | simulate.torch_environment() | variables | {"RAY_TMPDIR": short}
        done = run(
            sys.executable,
            *command,
            *make_a_task(tmp_path),
            *settings,
            env=env,
            cwd=tmp_path,
            timeout=900,
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-12000:]
        wait_until(lambda: not daemon.leases())

    def metric(name):
        return [float(x) for x in re.findall(rf"{name}:(?:np\.\w+\()?([-+.e\d]+)", done.stdout)]

    return notes, metric


def test_fsdp2_trains_an_adapter_and_the_engine_samples_with_it(tmp_path):
    _, metric = train(tmp_path, *LORA.split())
    differences = metric("training/rollout_probs_diff_max")
    assert len(differences) == 2
    assert max(differences) < 0.1
    assert metric("actor/kl_loss")[-1] > 0.1  # From the base model, so the adapter matters.


def test_grpo_trains_and_the_engine_samples_from_each_version(tmp_path):
    notes, metric = train(tmp_path)
    # The engine begins with random weights, and each step moves the policy far from the last.
    differences = metric("training/rollout_probs_diff_max")
    assert len(differences) == STEPS
    assert max(differences) < 0.1
    assert metric("actor/kl_loss")[-1] > 0.1
    assert list((tmp_path / "checkpoints/global_step_2/actor").glob("optim_*.pt"))
    notes.check_defaults()
    # No weight crosses the link to the host, and only the first update needs vLLM's loader.
    updates = [note for note in notes.having("loader") if note["rank"] == 0]
    assert [note["loader"] for note in updates] == [True] + [False] * STEPS
    assert max(note["from_host"] for note in updates) < 1 << 16, updates

    # That comparison allows for bfloat16's rounding. This one is exact.
    first, second = (
        [note["sums"] for note in notes.having("sums") if note["rank"] == rank] for rank in (0, 1)
    )
    for step, weights in enumerate(weights_of_each_step(tmp_path)):
        sums = [0, 0]
        for weight in weights:
            sums[weight.dim() > 1] += weight.bfloat16().view(torch.int16).sum().item()
        # Each of the engine's ranks has all of the vectors, and half of each matrix.
        assert sums == [first[step][0], first[step][1] + second[step][1]], step
        assert second[step][0] == first[step][0]


def test_the_plug_in_does_nothing_until_it_is_turned_on_and_then_never_falls_back():
    source = """
import importlib, os, sys, pytest, verl
assert "commpool.verl" in sys.modules and "commpool.torch" not in sys.modules

os.environ["COMMPOOL_VERL"] = "1"
release, verl.__version__ = verl.__version__, "0.8.0"
with pytest.raises(SystemExit, match="0.9.1 or later, and this is 0.8.0"):
    importlib.reload(sys.modules["commpool.verl"])

verl.__version__ = release
import commpool.verl._register
from verl.workers.config import RolloutConfig
from verl.workers.rollout.base import get_rollout_class
from types import SimpleNamespace
from commpool.verl import _rollout
model = SimpleNamespace(hf_config=SimpleNamespace(quantization_config={"quant_method": "fp8"}))
for name, mesh, words in (
    ("sglang", object(), "not with sglang"),
    ("vllm", None, "GPUs of their own"),
    ("vllm", object(), "Megatron"),
):
    with pytest.raises(commpool.Unsupported, match=words):
        get_rollout_class(name)(RolloutConfig(name=name), model, mesh)
_rollout.state = SimpleNamespace(cache_info=lambda: SimpleNamespace(currsize=1))
with pytest.raises(commpool.Unsupported, match="checkpoint that is not quantized"):
    _rollout.Adapter(RolloutConfig(name="vllm"), model, object())
"""
    with Daemon(sim=True) as daemon:
        python(daemon, source)

"""vLLM's own engine and GPU worker under commpool's flags, on simulated GPUs."""

import functools
import importlib.metadata

import pytest
import safetensors.torch
import torch
from engine_setup import (
    BLOCK,
    LENGTH,
    OPTIONS,
    SHARE,
    Notes,
    a_full_host,
    clear_case,
    leased,
    python,
    small_mixture,
    small_model,
)

import commpool
from commpool.torch import publish
from harness import Daemon, MiB, wait_until

pytestmark = pytest.mark.timeout(1200)

IS_OLD = importlib.metadata.version("vllm").startswith("0.24")


class Story:
    """One engine goes through every step, since it takes long to start."""

    def __init__(self, folder, ranks, model=small_model, **options):
        from vllm import LLM

        model(0).bfloat16().save_pretrained(folder)  # The versions are a trainer's, in float32.
        self.folder, self.ranks = folder, ranks
        self.case = functools.cache(lambda seed: clear_case(model(seed)))
        self.llm = LLM(
            folder,
            skip_tokenizer_init=True,
            tensor_parallel_size=ranks,
            kv_cache_memory_bytes=32 * MiB,
            worker_cls="commpool.vllm.Worker",
            worker_extension_cls="inspection.Extension",
            weight_transfer_config={"backend": "commpool"},
            **({"gpu_memory_utilization": SHARE} | OPTIONS | options),
        )
        self.llm.init_weight_transfer_engine({"init_info": {"timeout": 0.5}})

    def on_gpus(self):
        return leased()[: self.ranks]

    def has_the_turn(self):
        assert self.on_gpus() == pytest.approx([256 * MiB] * self.ranks, abs=8 * MiB), (
            self.on_gpus()
        )

    def serves(self, seed, *, cached=False):
        """Whether it answers as that model does. `cached` is whether the prefix cache must hit."""
        from vllm import SamplingParams

        prompt, answer = self.case(seed)
        how = SamplingParams(temperature=0, max_tokens=LENGTH, ignore_eos=True, detokenize=False)
        (output,) = self.llm.generate({"prompt_token_ids": prompt}, how, use_tqdm=False)
        assert output.num_cached_tokens == (BLOCK if cached else 0), output.num_cached_tokens
        return list(output.outputs[0].token_ids) == answer

    def update(self, version):
        self.llm.start_weight_update()
        self.llm.update_weights({"update_info": {"name": "policy", "version": version}})
        self.llm.finish_weight_update()

    def load_half_of(self, state, version):
        publish("policy", state | {"model.norm.weight": torch.ones(3)}, version=version)
        with pytest.raises(Exception, match=r"\[3\]|size"):
            self.update(version)

    def a_sleep_at_level_1_keeps_the_weights(self):
        assert min(self.on_gpus()) >= 256 * MiB
        assert self.serves(0)
        self.llm.sleep(level=1)
        assert not any(self.on_gpus())
        self.llm.wake_up()
        self.has_the_turn()
        assert self.serves(0)

    def three_updates_after_a_sleep_at_level_2(self):
        for seed in 1, 2, 3:
            self.llm.sleep(level=2)
            assert not any(self.on_gpus())
            publish("policy", small_model(seed).state_dict(), version=seed)
            self.llm.wake_up(tags=["weights"])
            self.update(seed)
            self.llm.wake_up(tags=["kv_cache"])
            assert self.serves(seed)
            assert self.llm.collective_rpc("weights_version") == [seed] * self.ranks
        assert not self.serves(2, cached=True)

    def dropped_weights_are_not_served_until_something_loads_them(self):
        path, norm = f"{self.folder}/model.safetensors", "model.norm.weight"
        self.llm.sleep(level=2)
        assert self.llm.collective_rpc("weights_version") == [None] * self.ranks
        with pytest.raises(Exception, match=r"weights are incomplete.*dropped"):
            self.llm.wake_up()
        self.llm.wake_up(tags=["weights"])
        self.llm.collective_rpc("load_directly", args=(path, norm))
        with pytest.raises(Exception, match=f"lacks '{norm}'\\. "):
            self.llm.wake_up(tags=["kv_cache"])
        self.llm.collective_rpc("reload_weights")
        self.llm.wake_up(tags=["kv_cache"])
        assert self.serves(0)

    def an_update_while_awake_clears_the_prefix_cache_and_may_have_prefixed_names(self):
        assert self.serves(0, cached=True)
        state = small_model(3).state_dict()
        publish("policy", {f"module._orig_mod.{name}": x for name, x in state.items()}, version=3)
        self.update(3)
        assert self.serves(3)

    def each_rank_reads_only_its_slice(self):
        before = self.llm.collective_rpc("bytes_from_the_host")
        self.update(3)
        after = self.llm.collective_rpc("bytes_from_the_host")
        # The loader's copies are blocking, so they cast to the engine's dtype on the host.
        size = sum(parameter.nbytes for parameter in small_model(0).bfloat16().parameters())
        for first, last in zip(before, after, strict=True):
            assert last - first == pytest.approx(size / self.ranks, rel=0.15)
        assert self.serves(3)

    def a_second_version_on_the_gpus_is_loaded_as_the_first_was(self):
        self.llm.init_weight_transfer_engine({"init_info": {"device": "cuda"}})
        for seed in 2, 3:
            self.llm.sleep(level=2)
            self.llm.collective_rpc("publish_on_the_gpu", args=(seed,))
            self.llm.collective_rpc("wake_to_load", args=(3,))
            assert max(self.on_gpus()) < 64 * MiB, self.on_gpus()
            self.update(seed)
            self.llm.collective_rpc("unpublish_from_the_gpu")
            self.llm.wake_up()
            assert self.serves(seed)
        self.llm.init_weight_transfer_engine({"init_info": {"timeout": 0.5}})

    def an_awake_engine_keeps_its_weights_if_a_version_is_refused(self):
        state = small_model(4).state_dict()
        del state["model.layers.1.mlp.down_proj.weight"]
        publish("policy", state, version=4)
        with pytest.raises(Exception, match=r"lacks 'model\.layers\.1\.mlp\.down_proj\.weight'"):
            self.update(4)
        assert self.serves(3, cached=True)

    def a_failed_load_leaves_it_asleep_until_one_succeeds(self):
        self.llm.sleep(level=2)
        self.llm.wake_up(tags=["weights"])
        state = small_model(5).state_dict()
        key, norm = "model.layers.0.self_attn.k_proj.weight", "model.norm.weight"
        for change, version, words in (
            ({key: None}, 5, f"lacks '{key}'"),
            ({norm: None}, 5, f"lacks '{norm}'"),
            ({norm: None, "model.rotary_emb.inv_freq": torch.ones(1)}, 5, f"lacks '{norm}'"),
            ({norm: torch.ones(3)}, 5, r"\[3\]|size"),
            ({}, 4, "replaced by 5"),
            ({}, 6, "not newer than 5"),
        ):
            publish(
                "policy", {k: v for k, v in (state | change).items() if v is not None}, version=5
            )
            with pytest.raises(Exception, match=words):
                self.update(version)
            assert not any(self.on_gpus())
            with pytest.raises(Exception, match="weights are incomplete"):
                self.llm.wake_up(tags=["kv_cache"])
        self.update(None)
        self.llm.wake_up(tags=["kv_cache"])
        assert self.serves(5)

    def a_wake_up_that_finds_no_room_on_one_gpu_can_be_tried_again(self):
        self.llm.sleep(level=1)
        with commpool.connect() as other, other.claim(200 * MiB, f"cuda:{self.ranks - 1}"):
            with pytest.raises(Exception, match="timed out"):
                self.llm.wake_up()
            assert self.llm.llm_engine.is_sleeping()
            wait_until(lambda: sum(self.on_gpus()) == 200 * MiB)
        self.llm.wake_up()
        assert self.serves(5)

    def a_sleep_that_finds_no_room_on_the_host_loses_nothing(self):
        with a_full_host(), pytest.raises(Exception, match="timed out"):
            self.llm.sleep(level=1)
        self.llm.wake_up()
        assert self.serves(5)

    def at_level_2_it_then_needs_an_update(self):
        with a_full_host(), pytest.raises(Exception, match="timed out"):
            self.llm.sleep(level=2)
        with pytest.raises(Exception, match="weights are incomplete"):
            self.llm.collective_rpc("wake_up")
        self.update(5)
        self.llm.wake_up()
        assert self.serves(5)

    def an_awake_engine_that_is_half_loaded_can_be_repaired(self):
        state = small_model(6).state_dict()
        self.load_half_of(state, 6)
        publish("policy", state, version=6)
        self.update(6)
        assert self.serves(6)

    def a_request_stops_an_engine_that_is_half_loaded(self, state):
        from vllm.v1.engine.exceptions import EngineDeadError

        self.load_half_of(state, 6)
        with pytest.raises(EngineDeadError):
            self.serves(4)

    def it_can_exit_while_asleep(self):
        self.llm.sleep(level=2)


def tell(folder, ranks):
    story = Story(folder, int(ranks))
    story.a_sleep_at_level_1_keeps_the_weights()
    story.three_updates_after_a_sleep_at_level_2()
    story.dropped_weights_are_not_served_until_something_loads_them()
    story.an_update_while_awake_clears_the_prefix_cache_and_may_have_prefixed_names()
    story.each_rank_reads_only_its_slice()
    story.a_second_version_on_the_gpus_is_loaded_as_the_first_was()
    story.an_awake_engine_keeps_its_weights_if_a_version_is_refused()
    story.a_failed_load_leaves_it_asleep_until_one_succeeds()
    story.a_wake_up_that_finds_no_room_on_one_gpu_can_be_tried_again()
    story.a_sleep_that_finds_no_room_on_the_host_loses_nothing()
    if not IS_OLD:  # There a sleep at level 2 keeps nothing in the host pool.
        story.at_level_2_it_then_needs_an_update()
    story.an_awake_engine_that_is_half_loaded_can_be_repaired()
    story.it_can_exit_while_asleep()


# The older vLLM has one way to reload, and its mixture of experts below is on one GPU.
@pytest.mark.parametrize("ranks", [2] if IS_OLD else [1, 2])
def test_an_engine_sleeps_wakes_and_loads_versions(tmp_path, ranks):
    # Where vLLM has two ways to reload, each is used once.
    settings = {"COMMPOOL_TURN_TIMEOUT": "3", "VLLM_RELOAD_MODE": ["layerwise", "auto"][ranks - 1]}
    notes = Notes(tmp_path / "notes")
    settings |= notes.env
    with Daemon("--gpu-limit", "384MiB", "--host-limit", "1GiB", sim=True, env=settings) as daemon:
        source = "import sys, test_vllm; test_vllm.tell(*sys.argv[1:])"
        python(daemon, source, tmp_path, str(ranks))
        wait_until(lambda: {lease["kind"] for lease in daemon.leases()} == {"LEASE_KIND_VERSION"})
    notes.check_defaults()
    assert [note["loader"] for note in notes.having("loader")].count(False) == ranks


def tell_of_experts(folder):
    story = Story(folder, 1, small_mixture)
    publish("policy", small_mixture(3).state_dict(), version=3)  # This has the experts stacked.
    if IS_OLD:  # Its loader skips them, and says nothing.
        with pytest.raises(Exception, match=r"lacks '[^']*experts"):
            story.update(3)
    else:
        story.update(3)
        assert story.serves(3)

    small_mixture(4).save_pretrained(f"{folder}/next")  # A checkpoint has them one by one.
    state = safetensors.torch.load_file(f"{folder}/next/model.safetensors")
    publish("policy", state, version=4)
    story.llm.sleep(level=2)
    story.llm.wake_up(tags=["weights"])
    story.update(4)
    story.llm.wake_up(tags=["kv_cache"])
    assert story.serves(4)
    for gone in "layers.1.mlp.experts.2.up_proj", "layers.0.mlp.experts.0.", "experts.3.":
        publish("policy", {key: x for key, x in state.items() if gone not in key}, version=5)
        with pytest.raises(Exception, match=f"lacks '[^']*{gone}"):
            story.update(5)
    assert story.serves(4, cached=True)
    story.a_request_stops_an_engine_that_is_half_loaded(state)


def test_a_mixture_of_experts_loads_in_both_layouts_and_a_missing_expert_is_named(tmp_path):
    notes = Notes(tmp_path / "notes")
    with Daemon("--gpu-limit", "384MiB", sim=True, env=notes.env) as daemon:
        source = "import sys, test_vllm; test_vllm.tell_of_experts(sys.argv[1])"
        log = python(daemon, source, tmp_path)
    assert "weights are incomplete" in log, log[-6000:]  # Why the engine core has stopped.
    notes.check_defaults()


def with_an_adapter(seed):
    """An adapter in PEFT's form, and the model into which it is merged."""
    model, adapter = small_model(1), {}
    torch.manual_seed(seed)
    for name, layer in model.named_modules():
        if name.endswith(("v_proj", "down_proj")):
            a, b = torch.randn(8, layer.in_features) / 4, torch.randn(layer.out_features, 8) / 4
            adapter[f"base_model.model.{name}.lora_A.weight"] = a
            adapter[f"base_model.model.{name}.lora_B.weight"] = b
            layer.weight.data += 2 * b @ a
    return adapter, model


def tell_of_lora(folder):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    def load_the_adapter(tensors):
        config = {"r": 8, "lora_alpha": 16, "target_modules": ["v_proj", "down_proj"]}
        publish("adapter", tensors, version=1)
        llm.start_weight_update()
        llm.update_weights(
            {"update_info": {"name": "adapter", "lora": {"id": 7, "config": config}}}
        )
        llm.finish_weight_update()

    def serves(model):
        prompt, answer = clear_case(model)
        how = SamplingParams(temperature=0, max_tokens=LENGTH, ignore_eos=True, detokenize=False)
        request = LoRARequest("adapter", 7, "published")
        (output,) = llm.generate({"prompt_token_ids": prompt}, how, lora_request=request)
        return list(output.outputs[0].token_ids) == answer

    options = {"enable_lora": True, "max_lora_rank": 8, "enforce_eager": True, "dtype": "bfloat16"}
    story = Story(folder, 1, gpu_memory_utilization=None, **options)
    llm = story.llm
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    assert 440 * MiB < story.on_gpus()[0] <= 461 * MiB  # vLLM's own share is above the limit.
    publish("policy", small_model(1).state_dict(), version=1)
    story.update(1)
    llm.wake_up(tags=["kv_cache"])
    assert story.serves(1)
    for seed in 1, 2:
        adapter, merged = with_an_adapter(seed)
        load_the_adapter(adapter)
        assert serves(merged)
    with pytest.raises(Exception, match=r"lacks '[^']*lora_B"):
        load_the_adapter({name: x for name, x in adapter.items() if "lora_B" not in name})
    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    load_the_adapter(adapter)
    with pytest.raises(Exception, match="weights are incomplete"):
        llm.wake_up(tags=["kv_cache"])
    story.update(1)
    llm.wake_up(tags=["kv_cache"])
    assert serves(merged)


@pytest.mark.skipif(IS_OLD, reason="verl's tests load adapters into this release")
def test_an_engine_with_lora_and_no_share_set_loads_base_weights_and_adapters(tmp_path):
    with Daemon(sim=True, env={"COMMPOOL_SIM_GPU_BYTES": str(512 * MiB)}) as daemon:
        python(daemon, "import sys, test_vllm; test_vllm.tell_of_lora(sys.argv[1])", tmp_path)


def tell_of_a_draft(folder):
    small_model(9).bfloat16().save_pretrained(f"{folder}/draft")
    draft = {"method": "draft_model", "model": f"{folder}/draft", "num_speculative_tokens": 2}
    story = Story(folder, 1, enforce_eager=True, speculative_config=draft)
    (before,) = story.llm.collective_rpc("sums_of_the_draft")
    story.llm.sleep(level=2)
    publish("policy", small_model(1).state_dict(), version=1)
    story.llm.wake_up(tags=["weights"])
    story.update(1)
    story.llm.wake_up(tags=["kv_cache"])
    assert any(before)
    assert story.llm.collective_rpc("sums_of_the_draft") == [before]
    assert story.serves(1)


@pytest.mark.skipif(IS_OLD, reason="one release is enough")
def test_a_draft_model_survives_a_sleep_at_level_2_and_an_update(tmp_path):
    with Daemon("--gpu-limit", "384MiB", sim=True) as daemon:
        python(daemon, "import sys, test_vllm; test_vllm.tell_of_a_draft(sys.argv[1])", tmp_path)


def test_the_plug_in_imports_nothing_heavy_and_refuses_an_older_release():
    source = """
import sys, commpool.vllm
assert not {"torch", "vllm"} & sys.modules.keys()
import vllm.plugins
vllm.plugins.load_general_plugins()
assert "commpool.torch" not in sys.modules

import commpool, pytest, vllm
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
assert "commpool" in WeightTransferEngineFactory._registry
release, vllm.__version__ = vllm.__version__, "0.23.1"
with pytest.raises(commpool.Unsupported, match="0.24 or later, and this is 0.23.1"):
    commpool.vllm.Worker

vllm.__version__ = release
from vllm.v1.worker import gpu_worker
del gpu_worker.Worker._maybe_get_memory_pool_context
with pytest.raises(commpool.Unsupported, match="has no _maybe_get_memory_pool_context"):
    commpool.vllm.Worker
"""
    with Daemon(sim=True) as daemon:
        python(daemon, source)


def test_an_engine_begins_only_when_the_last_holder_has_left():
    """Otherwise vLLM sees the free memory grow while it measures what it needs."""
    trainer = """
import sys, time, torch
from commpool.torch import Region, Turn
state = Region("state")
turn = Turn(state)
turn.take()
tensor = state.empty(800 << 20, dtype=torch.uint8)
print(flush=True)
while not turn.wanted:
    time.sleep(0.05)
turn.release()
sys.stdin.read()
"""
    engine = """
import subprocess, sys, torch, torch.distributed as dist
from commpool.torch._engines.memory import EngineMemory
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
with subprocess.Popen([sys.executable, "-c", sys.argv[1]], **pipes) as trainer:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    trainer.stdout.readline()
    memory = EngineMemory("engine", torch.device("cuda:0"), 0.25, dist.group.WORLD)
    free, total = torch.cuda.mem_get_info()
assert total - free < 32 << 20, total - free
"""
    card = {"COMMPOOL_SIM_GPU_BYTES": str(1024 * MiB)}
    link = {"COMMPOOL_SIM_HOST_LINK_BYTES_PER_SECOND": str(200 * MiB)}
    with Daemon("--host-limit", "1GiB", sim=True, env=card | link) as daemon:
        python(daemon, engine, trainer)

"""SGLang's own engine and schedulers with the plug-in, on simulated GPUs."""

import importlib.metadata
from pathlib import Path

import pytest
import torch
from engine_setup import LENGTH, PROMPT, SHARE, a_full_host, greedy, leased, python, small_model

import commpool
import commpool.sglang
from commpool.torch import publish
from harness import Daemon, MiB, wait_until

pytestmark = pytest.mark.timeout(1200)

IS_OLD = importlib.metadata.version("sglang").startswith("0.5")


class Story:
    """One engine goes through every step, since it takes long to start."""

    def __init__(self, folder, ranks, **options):
        from sglang.srt.entrypoints.engine import Engine

        small_model(0).save_pretrained(folder)
        self.folder, self.ranks = folder, ranks
        self.engine = Engine(
            model_path=folder,
            tp_size=ranks,
            mem_fraction_static=SHARE,
            enable_memory_saver=True,
            custom_weight_loader=["commpool.sglang.load"],
            skip_tokenizer_init=True,
            dtype="float32",
            max_total_tokens=4096,
            max_running_requests=8,
            context_length=64,
            attention_backend="torch_native",
            sampling_backend="pytorch",
            grammar_backend="none",
            disable_cuda_graph=True,
            disable_overlap_schedule=True,
            disable_custom_all_reduce=True,
            sleep_on_idle=True,
            **options,
        )

    def on_gpus(self):
        return leased()[: self.ranks]

    def serves(self, seed):
        how = {"temperature": 0, "max_new_tokens": LENGTH, "ignore_eos": True}
        output = self.engine.generate(input_ids=PROMPT, sampling_params=how)
        return output["output_ids"] == greedy(small_model(seed), PROMPT, LENGTH)

    def update(self, version):
        """Returns the message of the reply."""
        if not IS_OLD:
            self.engine.begin_weight_update()
        request = commpool.sglang.update("policy", version, timeout=0.5)
        went_well, message = self.engine.update_weights_from_tensor(**request)
        if not IS_OLD:
            self.engine.end_weight_update()
        assert went_well == message.startswith("Loaded"), message
        return message

    def it_starts_with_the_turn_and_releases_it_with_the_last_part(self):
        assert min(self.on_gpus()) >= 272 * MiB
        assert self.serves(0)
        self.engine.release_memory_occupation(["kv_cache"])
        assert min(self.on_gpus()) >= 272 * MiB
        self.engine.release_memory_occupation(["weights", "cuda_graph"])
        assert not any(self.on_gpus())
        self.engine.resume_memory_occupation(["weights"])
        assert self.on_gpus() == pytest.approx([272 * MiB] * self.ranks, abs=8 * MiB)

    def dropped_weights_are_not_served_until_something_loads_them(self):
        with pytest.raises(commpool.Unavailable, match=r"weights are incomplete.*dropped"):
            self.engine.resume_memory_occupation()
        assert self.engine.update_weights_from_disk(self.folder)[0]

    def three_updates(self):
        for seed in 1, 2, 3:
            self.engine.release_memory_occupation()
            assert not any(self.on_gpus())
            publish("policy", small_model(seed).state_dict(), version=seed)
            self.engine.resume_memory_occupation(["weights"])
            assert self.update(seed) == f"Loaded version {seed}"
            self.engine.resume_memory_occupation(["kv_cache"])
            assert self.serves(seed)
        assert not self.serves(2)

    def each_rank_reads_only_its_slice(self):
        size = sum(parameter.nbytes for parameter in small_model(0).parameters())
        copied = [int(path.read_text()) for path in Path(self.folder).glob("*.copied")]
        assert copied == pytest.approx([size / self.ranks] * self.ranks, rel=0.15), (copied, size)

    def an_awake_engine_keeps_its_weights_if_a_version_is_refused(self):
        state = small_model(4).state_dict()
        del state["model.layers.1.mlp.down_proj.weight"]
        publish("policy", state, version=4)
        assert "lacks 'model.layers.1.mlp.down_proj.weight'" in self.update(4)
        assert self.serves(3)

    def a_failed_load_leaves_it_asleep_until_one_succeeds(self):
        self.engine.release_memory_occupation()
        state = small_model(5).state_dict()
        key, norm = "model.layers.0.self_attn.k_proj.weight", "model.norm.weight"
        for change, version, words in (
            ({key: None}, 5, f"lacks '{key}'"),
            ({norm: None, "model.rotary_emb.inv_freq": torch.ones(1)}, 5, f"lacks '{norm}'"),
            ({norm: torch.ones(3)}, 5, "SGLang cannot load version 5"),
            ({}, 4, "replaced by 5"),
            ({}, 6, "not newer than 5"),
        ):
            tensors = {name: x for name, x in (state | change).items() if x is not None}
            publish("policy", tensors, version=5)
            self.engine.resume_memory_occupation(["weights"])
            assert words in self.update(version)
            assert not any(self.on_gpus())
            with pytest.raises(commpool.Unavailable, match="weights are incomplete"):
                self.engine.resume_memory_occupation()
        assert "resume its weights first" in self.update(5)
        self.engine.resume_memory_occupation(["weights"])
        assert self.update(None) == "Loaded version 5"
        self.engine.resume_memory_occupation(["kv_cache"])
        assert self.serves(5)

    def a_resume_that_finds_no_room_on_one_gpu_can_be_tried_again(self):
        self.engine.release_memory_occupation()
        with commpool.connect() as other, other.claim(200 * MiB, f"cuda:{self.ranks - 1}"):
            with pytest.raises(commpool.Unavailable, match="timed out"):
                self.engine.resume_memory_occupation(["weights"])
            wait_until(lambda: sum(self.on_gpus()) == 200 * MiB)
        self.engine.resume_memory_occupation(["weights"])

    def a_release_that_finds_no_room_on_the_host_loses_nothing(self):
        with a_full_host(), pytest.raises(commpool.Unavailable, match="timed out"):
            self.engine.release_memory_occupation()
        self.engine.resume_memory_occupation()
        assert self.serves(0)

    def a_release_with_no_backup_needs_nothing_of_the_host(self):
        with a_full_host():
            self.engine.release_memory_occupation()
        assert not any(self.on_gpus())
        self.engine.resume_memory_occupation(["weights"])
        assert self.update(5) == "Loaded version 5"
        self.engine.resume_memory_occupation(["kv_cache", "cuda_graph"])

    def it_can_exit_while_asleep(self):
        self.engine.release_memory_occupation(["weights"])
        self.engine.shutdown()


def tell(folder, ranks):
    """The engine on one GPU has a backup of its weights, and that on two has none."""
    story = Story(folder, ranks, enable_weights_cpu_backup=ranks == 1)
    story.it_starts_with_the_turn_and_releases_it_with_the_last_part()
    if ranks == 2:
        story.dropped_weights_are_not_served_until_something_loads_them()
    story.engine.resume_memory_occupation(["kv_cache", "cuda_graph"])
    assert story.serves(0)
    if ranks == 1:
        story.a_release_that_finds_no_room_on_the_host_loses_nothing()
    story.three_updates()
    story.each_rank_reads_only_its_slice()
    story.an_awake_engine_keeps_its_weights_if_a_version_is_refused()
    if ranks == 2:
        story.a_failed_load_leaves_it_asleep_until_one_succeeds()
        story.a_release_with_no_backup_needs_nothing_of_the_host()
    story.a_resume_that_finds_no_room_on_one_gpu_can_be_tried_again()
    story.it_can_exit_while_asleep()


# The story on two GPUs reaches all that the plug-in does differently for the older SGLang.
@pytest.mark.parametrize("ranks", [2] if IS_OLD else [1, 2])
def test_an_engine_releases_resumes_and_loads_versions(tmp_path, ranks):
    settings = {"COMMPOOL_SGLANG": "1", "COMMPOOL_SGLANG_EXTRA": "16MiB"}
    settings |= {"COMMPOOL_TURN_TIMEOUT": "3", "NOTE_COPIES_IN": str(tmp_path)}
    with Daemon("--gpu-limit", "384MiB", "--host-limit", "1GiB", sim=True, env=settings) as daemon:
        python(daemon, f"import test_sglang; test_sglang.tell({str(tmp_path)!r}, {ranks})")
        wait_until(lambda: {lease["kind"] for lease in daemon.leases()} == {"LEASE_KIND_VERSION"})


def tell_of_a_draft(folder):
    """It never generates, since to check a draft's guesses takes compiled kernels."""
    small_model(9).save_pretrained(f"{folder}/draft")
    draft = {"algorithm": "STANDALONE", "draft_model_path": f"{folder}/draft"}
    draft |= {"num_steps": 1, "eagle_topk": 1, "num_draft_tokens": 2}
    story = Story(folder, 1, **{f"speculative_{name}": value for name, value in draft.items()})
    story.engine.release_memory_occupation()
    publish("policy", small_model(1).state_dict(), version=1)
    story.engine.resume_memory_occupation(["weights"])
    assert story.update(1) == "Loaded version 1"
    story.engine.resume_memory_occupation(["kv_cache", "cuda_graph"])
    story.engine.collective_rpc("save_remote_model", path=f"{folder}/both")
    for seed, held in zip((1, 9), torch.load(f"{folder}/both"), strict=True):
        wanted = small_model(seed).state_dict()
        assert len(unfused := held.keys() & wanted.keys()) > 5
        assert all(torch.equal(held[x][: len(wanted[x])], wanted[x]) for x in unfused), seed
    story.engine.shutdown()


@pytest.mark.skipif(IS_OLD, reason="the plug-in keeps a draft alike in both releases")
def test_a_draft_model_survives_a_release_with_no_backup_and_an_update(tmp_path):
    settings = {"COMMPOOL_SGLANG": "1", "COMMPOOL_SGLANG_EXTRA": "16MiB"}
    with Daemon("--gpu-limit", "384MiB", sim=True, env=settings) as daemon:
        python(daemon, f"import test_sglang; test_sglang.tell_of_a_draft({str(tmp_path)!r})")


def test_the_plug_in_does_nothing_until_it_is_turned_on_and_then_never_falls_back():
    source = """
import os, sys, pytest, commpool.sglang
commpool.sglang.register()
assert not {"torch", "sglang"} & sys.modules.keys()
with pytest.raises(commpool.FailedPrecondition, match="COMMPOOL_SGLANG=1"):
    commpool.sglang.load(None, [])

os.environ["COMMPOOL_SGLANG"] = "1"
import sglang
from sglang.srt import plugins
release, sglang.__version__ = sglang.__version__, "0.5.9"
with pytest.raises(SystemExit, match="0.5.12 or later, and this is 0.5.9"):
    plugins.load_plugins()

sglang.__version__ = release
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter
del TorchMemorySaverAdapter.create
with pytest.raises(SystemExit, match="has no create"):
    commpool.sglang.register()
"""
    with Daemon(sim=True) as daemon:
        python(daemon, source)

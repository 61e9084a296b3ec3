"""The command that docs/sglang.md begins with, driven over HTTP."""

import pytest
import transformers
from engine_setup import LENGTH, PROMPT, greedy, small_model
from serving import KEY, serving

import commpool.sglang
from commpool.torch import publish
from harness import Daemon
from tutorials import blocks

SMALL = f"""--admin-api-key {KEY}
    --mem-fraction-static 0.02 --dtype float32 --max-total-tokens 4096 --context-length 64
    --max-running-requests 8 --attention-backend torch_native --sampling-backend pytorch
    --grammar-backend none --disable-overlap-schedule --sleep-on-idle
    --disable-decode-cuda-graph --disable-prefill-cuda-graph"""


@pytest.mark.timeout(900)
def test_a_server_releases_resumes_and_loads_a_version(tmp_path):
    small_model(0, 384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    names = {"commpool": commpool, "ranks": 1}
    exec(blocks("sglang.md", "python")[0], names)
    with (
        Daemon(sim=True) as daemon,
        serving(daemon, "sglang.md", "sglang.cli.main", tmp_path, *SMALL.split()) as post,
    ):
        post("release_memory_occupation")
        assert daemon.pools()[1]["leased_bytes"] == 0
        publish("policy", small_model(1, 384).state_dict(), version=1, dir=daemon.dir)
        post("resume_memory_occupation", tags=["weights"])
        post("begin_weight_update")
        assert post("update_weights_from_tensor", **names["body"])["message"] == "Loaded version 1"
        post("end_weight_update")
        post("resume_memory_occupation", tags=["kv_cache"])
        how = {"temperature": 0, "max_new_tokens": LENGTH, "ignore_eos": True}
        output = post("generate", input_ids=PROMPT, sampling_params=how)
    assert output["output_ids"] == greedy(small_model(1, 384), PROMPT, LENGTH)

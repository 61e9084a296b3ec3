"""The command that docs/vllm.md begins with, driven over HTTP."""

import pytest
import transformers
from engine_setup import FLAGS, LENGTH, Notes, clear_case, small_model
from serving import serving

from commpool.torch import publish, unpublish
from harness import Daemon

SERVER = "vllm.md", "vllm.entrypoints.cli.main"
SMALL = "--gpu-memory-utilization", "0.02", *FLAGS


@pytest.mark.timeout(900)
def test_a_server_sleeps_wakes_and_loads_a_version(tmp_path):
    def serves(model):
        prompt, answer = clear_case(model)
        how = {"max_tokens": LENGTH, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        (choice,) = post("v1/completions", prompt=prompt, **how)["choices"]
        return choice["token_ids"] == answer

    old, new = small_model(0, 384), small_model(1, 384)
    small_model(0, 384).bfloat16().save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    notes = Notes(tmp_path / "notes")
    with (
        Daemon(sim=True, env=notes.env) as daemon,
        serving(daemon, *SERVER, tmp_path, *SMALL, VLLM_SERVER_DEV_MODE="1") as post,
    ):
        assert serves(old)
        post("sleep?level=2")
        assert daemon.pools()[1]["leased_bytes"] == 0
        publish("policy", new.state_dict(), version=1, dir=daemon.dir)
        post("wake_up?tags=weights")
        post("start_weight_update")
        post("update_weights", update_info={"name": "policy", "version": 1})
        post("finish_weight_update")
        post("wake_up?tags=kv_cache")
        unpublish("policy", dir=daemon.dir)
        assert serves(new)
        assert not serves(old)
        assert serves(new)  # From the prefix cache.
    notes.check_defaults()

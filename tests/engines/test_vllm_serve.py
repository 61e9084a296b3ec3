"""The command that docs/vllm.md begins with, driven over HTTP."""

import pytest
import transformers
from engine_setup import FLAGS, LENGTH, Notes, clear_case, small_mixture, small_model
from serving import serving

from client_process import Client
from commpool.torch import publish, unpublish
from harness import Daemon, wait_until

SERVER = "vllm.md", "vllm.entrypoints.cli.main"
SMALL = "--gpu-memory-utilization", "0.02", *FLAGS


def serves(post, model):
    prompt, answer = clear_case(model)
    how = {"max_tokens": LENGTH, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    (choice,) = post("v1/completions", prompt=prompt, **how)["choices"]
    return choice["token_ids"] == answer


@pytest.mark.timeout(900)
def test_a_server_sleeps_wakes_and_loads_a_version(tmp_path):
    old, new = small_model(0, 384), small_model(1, 384)
    small_model(0, 384).bfloat16().save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    notes = Notes(tmp_path / "notes")
    with (
        Daemon(sim=True, env=notes.env) as daemon,
        serving(daemon, *SERVER, tmp_path, *SMALL, VLLM_SERVER_DEV_MODE="1") as post,
    ):
        assert serves(post, old)
        post("sleep?level=2")
        assert daemon.pools()[1]["leased_bytes"] == 0
        publish("policy", new.state_dict(), version=1, dir=daemon.dir)
        post("wake_up?tags=weights")
        post("start_weight_update")
        post("update_weights", update_info={"name": "policy", "version": 1})
        post("finish_weight_update")
        post("wake_up?tags=kv_cache")
        unpublish("policy", dir=daemon.dir)
        assert serves(post, new)
        assert not serves(post, old)
        assert serves(post, new)  # From the prefix cache.
    notes.check_defaults()


@pytest.mark.timeout(900)
def test_engines_that_share_experts_take_one_turn_and_load_one_version(tmp_path):
    small_mixture(0).bfloat16().save_pretrained(tmp_path)
    flags = "--data-parallel-size=2", "--api-server-count=1", "--enforce-eager"
    flags += "--skip-tokenizer-init", *SMALL
    with (
        Daemon("--gpu-limit", "384MiB", sim=True, env={"COMMPOOL_TURN_TIMEOUT": "3"}) as daemon,
        serving(daemon, *SERVER, tmp_path, *flags, VLLM_SERVER_DEV_MODE="1") as post,
    ):
        assert serves(post, small_mixture(0))
        post("sleep?level=2")
        with Client(daemon) as other:
            other("claim = session.claim('200MiB', 'cuda:1')")
            with pytest.raises(OSError, match="500"):
                post("wake_up?tags=weights")
            wait_until(lambda: daemon.pools()[1]["leased_bytes"] == 0)  # Though it had room.
        publish("policy", small_mixture(1).state_dict(), version=1, dir=daemon.dir)
        post("wake_up?tags=weights")
        post("start_weight_update")
        post("update_weights", update_info={"name": "policy"})
        post("finish_weight_update")
        post("wake_up?tags=kv_cache")
        assert serves(post, small_mixture(1))

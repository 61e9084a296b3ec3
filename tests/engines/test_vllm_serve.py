"""The command that docs/vllm.md begins with, driven over HTTP."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest
import transformers
from engine_setup import FLAGS, greedy, small_model

from commpool.torch import publish, unpublish
from harness import REPO, Daemon, simulate, wait_until

PROMPT = [1, 5, 9, 200]


@contextlib.contextmanager
def serving(daemon, model):
    """Gives a function that posts to the server."""
    command = re.search(r"vllm (serve MODEL[^`]*)", (REPO / "docs/vllm.md").read_text())[1]
    words = shlex.split(command.replace("\\\n", "").replace("MODEL", str(model)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ours = "--host", "127.0.0.1", "--port", str(port), "--gpu-memory-utilization", "0.02", *FLAGS
    server = subprocess.Popen(
        [sys.executable, "-m", "vllm.entrypoints.cli.main", *words, *ours, "--max-model-len", "64"],
        env=daemon.env | simulate.torch_environment() | {"VLLM_SERVER_DEV_MODE": "1"},
        start_new_session=True,
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        url, headers = f"http://127.0.0.1:{port}/{path}", {"Content-Type": "application/json"}
        with direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as answer:
            return json.loads(answer.read() or "null")

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
            return True

    try:
        wait_until(is_up, 600)
        yield post
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.timeout(900)
def test_a_server_sleeps_wakes_and_loads_a_version(tmp_path):
    small_model(0, 384).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    with Daemon(sim=True) as daemon, serving(daemon, tmp_path) as post:
        post("sleep?level=2")
        assert daemon.pools()[1]["leased_bytes"] == 0
        publish("policy", small_model(1, 384).state_dict(), version=1, dir=daemon.dir)
        post("wake_up?tags=weights")
        post("start_weight_update")
        post("update_weights", update_info={"name": "policy", "version": 1})
        post("finish_weight_update")
        post("wake_up?tags=kv_cache")
        unpublish("policy", dir=daemon.dir)
        how = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        (choice,) = post("v1/completions", prompt=PROMPT, **how)["choices"]
    assert choice["token_ids"] == greedy(small_model(1, 384), PROMPT, 4)

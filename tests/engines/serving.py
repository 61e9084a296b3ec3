"""Starts an engine's server as its page of the manual says."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request

from harness import simulate, wait_until
from tutorials import blocks

KEY = "of-this-test"  # For a server that is started with one.


@contextlib.contextmanager
def serving(daemon, page, module, model, *flags, **variables):
    """Runs the page's first command through the engine's `module`. Gives a function that posts."""
    words = shlex.split(blocks(page, "sh")[0].replace("\\\n", "").replace("MODEL", str(model)))
    start = words.index("serve")
    variables |= dict(word.split("=") for word in words[: start - 1])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    main = [sys.executable, "-c", f"from {module} import main; main()"]
    server = subprocess.Popen(
        [*main, *words[start:], "--host", "127.0.0.1", "--port", str(port), *flags],
        env=daemon.env | simulate.torch_environment() | variables | {"no_proxy": "127.0.0.1"},
        start_new_session=True,
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        url, headers = f"http://127.0.0.1:{port}/{path}", {"Content-Type": "application/json"}
        headers["Authorization"] = f"Bearer {KEY}"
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

"""The real library in a process of its own, which a test can stop, interrupt and kill."""

import json
import select
import subprocess
import sys
from pathlib import Path

from harness import CallError, MiB


class Client:
    """Runs lines of Python, in which `commpool` and a `session` with the daemon are defined."""

    def __init__(self, daemon, **env):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("puppet.py")],
            env={**daemon.env, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self("os.getpid()")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.kill()

    def __call__(self, code):
        self.begin(code)
        return self.result()

    def begin(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def has_answered(self):
        return bool(select.select([self.process.stdout], [], [], 0)[0])

    def result(self):
        """The value of an expression, as JSON has it. An exception comes as a CallError whose code
        is the name of its class."""
        assert select.select([self.process.stdout], [], [], 60)[0], "the client does not answer"
        value, error = json.loads(self.process.stdout.readline())
        if error:
            raise CallError(*error)
        return value

    def hold(self, size=MiB):
        """Acquires `buffer`, and writes "kept" to it."""
        self(f"buffer = session.group('dp').acquire({size}); memoryview(buffer)[:4] = b'kept'")

    def held(self):
        return self("bytes(memoryview(buffer)[:4]).decode()")

    def kill(self):
        self.process.kill()
        self.process.wait()

"""The real library in a process of its own, which a test can stop, interrupt and kill."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from harness import CallError


class Client:
    """Runs lines of Python, in which `commpool` and a `session` with the daemon are defined."""

    def __init__(self, daemon, **env):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__)],
            env={**daemon.env, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self.process.pid
        self("import commpool; session = commpool.connect()")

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

    def result(self):
        """The value of an expression, as JSON has it. An exception comes as a CallError whose code
        is the name of its class."""
        assert select.select([self.process.stdout], [], [], 60)[0], "the client does not answer"
        value, error = json.loads(self.process.stdout.readline())
        if error:
            raise CallError(*error)
        return value

    def kill(self):
        self.process.kill()
        self.process.wait()


def _serve():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
    scope = {}
    for line in sys.stdin:
        code = json.loads(line)
        try:
            program = compile(code, "<test>", "eval")
        except SyntaxError:
            program = compile(code, "<test>", "exec")
        try:
            answer = eval(program, scope), None
        except (Exception, KeyboardInterrupt) as error:
            answer = None, [type(error).__name__, str(error)]
        os.write(1, json.dumps(answer, default=repr).encode() + b"\n")


if __name__ == "__main__":
    _serve()

"""A client that a test drives: code comes in, and values or errors go out, as lines of JSON."""

import json
import os
import signal
import sys

import commpool

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
names = {"os": os, "commpool": commpool, "session": commpool.connect()}
for line in sys.stdin:
    code = json.loads(line)
    try:
        program = compile(code, "<test>", "eval")
    except SyntaxError:
        program = compile(code, "<test>", "exec")
    try:
        answer = eval(program, names), None
    except (Exception, KeyboardInterrupt) as error:
        answer = None, (type(error).__name__, str(error))
    print(json.dumps(answer, default=repr), flush=True)
os._exit(0)  # Without giving anything back.

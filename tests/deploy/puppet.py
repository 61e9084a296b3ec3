"""What node.Client runs: code comes in, and values or errors go out, as lines of JSON."""

import json
import os
import sys

import commpool

names = {"os": os, "commpool": commpool, "session": commpool.connect()}
for line in sys.stdin:
    code = json.loads(line)
    try:
        program = compile(code, "<test>", "eval")
    except SyntaxError:
        program = compile(code, "<test>", "exec")
    try:
        answer = eval(program, names), None
    except commpool.Error as error:
        answer = None, (type(error).__name__, str(error))
    print(json.dumps(answer, default=repr), flush=True)
os._exit(0)

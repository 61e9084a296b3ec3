"""The commands that pip puts on the PATH. Each becomes the program of its name in bin/."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_BIN = Path(__file__).with_name("bin")


def commpoold() -> NoReturn:
    _become("commpoold")


def commpoolctl() -> NoReturn:
    _become("commpoolctl")


def _become(name: str) -> NoReturn:
    program = _BIN / name
    if not program.exists():
        why = (_BIN / "missing.txt").read_text().strip()
        sys.exit(f"{name}: this install of commpool has only the client library. {why}")
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores them, and exec would keep that.
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [name, *sys.argv[1:]])

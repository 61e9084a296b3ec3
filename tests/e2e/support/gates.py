"""Blocks a daemon's work on slabs of one size, as a hung driver would, through gates.cc."""

import contextlib

from harness import BUILD

# For the daemon.
ENV = {"LD_PRELOAD": str(BUILD / "tests" / "lib" / "libcommpool_gates.so")}


@contextlib.contextmanager
def shut(daemon, action, size):
    """Yields a function that says how many calls are blocked."""
    gate = daemon.dir / f"gate-{action}-{size}"
    gate.touch()
    try:
        yield lambda: gate.stat().st_size
    finally:
        gate.unlink()

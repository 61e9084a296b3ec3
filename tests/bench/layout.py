"""What the benchmarks borrow from the rest of the repository."""

import importlib
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
TRACES = REPO / "tests" / "traces"

sys.path.append(str(REPO / "tests/e2e/support"))
sys.path.append(str(REPO / "tests/gpu"))
sys.path.append(str(TRACES))
sys.path.append(str(REPO / "client" / "examples"))

answers = importlib.import_module("answers")
models = importlib.import_module("models")
harness = importlib.import_module("harness")
Daemon = harness.Daemon
PROGRAMS = harness.BUILD / "tests" / "bin"


def example(name):
    """A module of client/examples."""
    return importlib.import_module(name)

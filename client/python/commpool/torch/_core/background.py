"""Threads that call torch for as long as the process runs."""

import atexit
import threading
from collections.abc import Callable


def start(name: str, work: Callable[[], object], stop: Callable[[], object]) -> None:
    """``stop`` is called as the interpreter ends, and must make ``work`` return."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    # A thread that is inside torch when the interpreter ends would abort the process.
    atexit.register(thread.join, timeout=5)
    atexit.register(stop)  # The last to be registered runs first.

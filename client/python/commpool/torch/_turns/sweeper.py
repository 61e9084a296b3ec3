"""A thread that gives back the memory of tensors that have died, so that no free has to wait."""

import atexit
import contextlib
import functools
import os
import threading
from typing import Protocol

import commpool

_SECONDS = 0.1


class Sweepable(Protocol):
    def sweep(self) -> bool:
        """Returns whether there will never be more to do."""


def watch(thing: Sweepable) -> None:
    _watched(os.getpid()).add(thing)


@functools.cache
def _watched(_pid: int) -> set[Sweepable]:
    watched: set[Sweepable] = set()
    ending = threading.Event()

    def sweep() -> None:
        while not ending.wait(_SECONDS):
            for thing in list(watched):
                # The application's own next call will tell it if the GPU has failed.
                with contextlib.suppress(RuntimeError, commpool.Error):
                    if thing.sweep():
                        watched.discard(thing)

    sweeper = threading.Thread(target=sweep, name="commpool-sweeper", daemon=True)
    sweeper.start()
    # A thread that is inside torch when the interpreter ends would abort the process.
    atexit.register(sweeper.join, timeout=5)
    atexit.register(ending.set)  # The last to be registered runs first.
    return watched

"""A thread that gives back the memory of tensors that have died, so that no free has to wait."""

import contextlib
import functools
import os
import threading
from typing import Protocol

import commpool
from commpool.torch._core import background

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

    background.start("commpool-sweeper", sweep, ending.set)
    return watched

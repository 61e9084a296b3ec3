"""A process with a full region on a simulated GPU and no torch, driven through a Client."""

import contextlib
import ctypes
import functools
import resource
import time
from pathlib import Path

from client_process import Client
from harness import MiB, wait_until
from simulated import Driver

CHUNK = 2 * MiB  # In a small pool.


@functools.cache
def _driver():
    driver = Driver()
    return driver, driver.new_stream()


def count(name):
    counter = ctypes.CDLL("libcuda.so.1").commpool_sim_count
    counter.restype = ctypes.c_int64
    return counter(name.encode())


def host_work():
    """What a repeated switch must not do: pin, stage through pageable memory, or fault pages in."""
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    return {"pinned": count("pinned_bytes"), "staged": count("staged_bytes"), "faults": faults}


class Filled:
    """A region whose every chunk has bytes of its own, which follow from `seed`."""

    def __init__(self, session, name, chunks, seed=0, **options):
        _driver()  # The region may leave no room for its stream.
        self.region = session.region(name, "cuda:0", **options)
        self.buffer = self.region.allocate(chunks * CHUNK)
        self._chunks = range(chunks)
        self.fill(seed)

    def fill(self, seed):
        driver, stream = _driver()
        self._bytes = [(seed + i) % 255 + 1 for i in self._chunks]
        for i, byte in enumerate(self._bytes):
            driver.fill(self.buffer.address + i * CHUNK, CHUNK, byte, stream)

    def _ends(self):
        """The first and last byte of each chunk."""
        driver, stream = _driver()
        places = [i * CHUNK + at for i in self._chunks for at in (0, CHUNK - 1)]
        copies = [driver.read(self.buffer.address + place, 1, stream) for place in places]
        driver.synchronize(stream)
        return [copy.raw[0] for copy in copies]

    def is_intact(self):
        return self._ends() == [byte for byte in self._bytes for _ in range(2)]

    def is_zero(self):
        return not any(self._ends())


@contextlib.contextmanager
def side(daemon, name, chunks, env=None, **options):
    """A Client in which `it` is a Filled, and `region` its region."""
    with Client(daemon, **env or {}) as client:
        client("from switching import Filled, host_work")
        client(f"it = Filled(session, {name!r}, {chunks}, {ord(name[0])}, **{options})")
        client("region = it.region")
        yield client


def switch(control, leaver, arriver):
    """The one that resumes is waiting before the other suspends."""
    arriver.begin("region.resume(30)")
    wait_until(lambda: control.list("waiters"))
    leaver("region.suspend()")
    arriver.result()


def one_of_two(session, rank, folder):
    """A group whose ranks meet in files."""

    def exchange(round, mine, timeout):
        paths = [Path(folder, f"{round}.{each}") for each in (0, 1)]
        (draft := Path(folder, f"draft{rank}")).write_bytes(mine)
        draft.rename(paths[rank])
        end = time.monotonic() + timeout
        while not all(map(Path.exists, paths)) and time.monotonic() < end:
            time.sleep(0.001)
        return [path.read_bytes() if path.exists() else None for path in paths]

    return session.group("two", "cuda:0", rank=rank, size=2, registration="none", exchange=exchange)

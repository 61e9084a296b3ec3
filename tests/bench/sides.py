"""The two processes of a switch, each of which is told from outside what to do next."""

import importlib
import multiprocessing
import os
import re
from pathlib import Path

import torch

import commpool.torch

PEER = "torch_memory_saver"
PIECE = 256 << 20
# Then the simulated GPU's copies take their time and move nothing, so there is nothing to check.
HOLLOW = os.environ.get("COMMPOOL_SIM_HOLLOW") == "1"


class Side:
    """Has `data` on the GPU, in which every word differs, from the others and after each check."""

    def __init__(self, data):
        self._pieces = [] if HOLLOW else data.view(torch.int64).split(PIECE // 32)
        self._data, self._first = data, os.getpid() << 40
        self._fill()

    def _expected(self):
        start = self._first
        for piece in self._pieces:
            yield piece, torch.arange(start, start := start + len(piece), device=piece.device)

    def _fill(self):
        for piece, words in self._expected():
            piece.copy_(words)
        torch.cuda.synchronize()

    def check(self):
        if not all(piece.equal(words) for piece, words in self._expected()):
            raise RuntimeError("the bytes that came back are not those that left")
        self._first += 1
        self._fill()


class InRegion(Side):
    def __init__(self, total, keep=True):
        self._region = commpool.torch.Region("side", "cuda:0", keep=keep)
        super().__init__(self._region.empty(total, dtype=torch.uint8))
        # For plain copies, which a side can make while it is suspended.
        self._on_gpu = torch.empty(min(total, PIECE), dtype=torch.uint8, device="cuda:0")
        self._on_host = torch.empty_like(self._on_gpu, device="cpu", pin_memory=True)

    def suspend(self):
        self._region.suspend()

    def resume(self):
        self._region.resume(timeout=600)

    def _copy(self, to, source):
        for _ in range(self._data.nbytes // to.nbytes):
            to.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    def copy_out(self):
        self._copy(self._on_host, self._on_gpu)

    def copy_in(self):
        self._copy(self._on_gpu, self._on_host)

    def host_slabs(self):
        """A page can be faulted in, pinned or copied only through a mapping."""
        maps = Path("/proc/self/maps").read_text()
        return set(re.findall(r"(?m)^(\S+) .* (\d+) +/memfd:commpool-slab", maps))

    def chunk_bytes(self):
        return self._region.stats().chunk_bytes


class InLazyTurn(InRegion):
    def __init__(self, total):
        self._region = commpool.torch.Region("side", "cuda:0")
        self._turn = commpool.torch.Turn(self._region, size=total, lazy=True)
        self.take()
        Side.__init__(self, self._region.empty(total, dtype=torch.uint8))

    def take(self):
        self._turn.take(timeout=600)

    def release(self):
        self._turn.release()

    def copied_out(self):
        return self._region.stats().parked_bytes


class Cache(InRegion):
    """As a KV cache: it is dropped, and comes back as zeros."""

    def __init__(self, total):
        super().__init__(total, keep=False)

    def check(self):
        if any(piece.any() for piece in self._pieces):
            raise RuntimeError("a region that keeps nothing did not come back as zeros")
        self._fill()


class InPeer(Side):
    """torch_memory_saver at its best: it keeps its pinned copy between switches."""

    def __init__(self, total):
        peer = importlib.import_module(PEER).torch_memory_saver
        peer.hook_mode = "torch"
        peer.retain_cpu_backup = True
        with peer.region(enable_cpu_backup=True):
            data = torch.empty(total, dtype=torch.uint8, device="cuda:0")
        super().__init__(data)
        self.suspend, self.resume = peer.pause, peer.resume


def _serve(pipe, settings, kind, total):
    os.environ.update(settings)
    pipe.send(None)
    pipe.recv()
    side = kind(total)
    pipe.send(None)
    while True:
        pipe.send(getattr(side, pipe.recv())())


class Remote:
    """A side in a process of its own. It takes no memory until `start`."""

    def __init__(self, stack, settings, kind, total):
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, settings, kind, total)
        )
        self.process.start()
        theirs.close()
        stack.enter_context(self._pipe)
        stack.callback(self.process.join)
        stack.callback(self.process.kill)

    def start(self):
        self.end()
        self("start")

    def begin(self, name):
        self._pipe.send(name)

    def end(self):
        return self._pipe.recv()

    def __call__(self, name):
        self.begin(name)
        return self.end()

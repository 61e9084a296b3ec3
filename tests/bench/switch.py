"""The switch between two processes that share a GPU, and what a region costs a training step."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import re
import statistics
from pathlib import Path
from unittest import mock

import on_simulated_gpus
import torch
from layout import Daemon, example, harness
from table import Row, Table, Target, at_most, faster, seconds, size
from turns import paired_ratio, seconds_of, take_turns

import commpool.torch

GiB, MiB = harness.GiB, harness.MiB
PEER = "torch_memory_saver"
# A chunk of a small pool then takes as long as one of an 80 GB card does at 24 GiB/s. At that speed
# the simulation's own copying would be the slower.
SIMULATED_LINK = 200 * MiB


class Side:
    """A process of its own, with `total` bytes in a region and as many in the peer's."""

    def __init__(self, total, with_peer):
        self.region = commpool.torch.Region("side", "cuda:0")
        self._tensors = [self.region.empty(total, dtype=torch.uint8)]
        if with_peer:
            self._peer = importlib.import_module(PEER).torch_memory_saver
            self._peer.hook_mode = "torch"
            self._peer.retain_cpu_backup = True
            with self._peer.region(enable_cpu_backup=True):
                self._tensors.append(torch.empty(total, dtype=torch.uint8, device="cuda:0"))

    def suspend(self):
        self.region.suspend()

    def resume(self):
        self.region.resume(timeout=600)

    def pause_peer(self):
        self._peer.pause()

    def resume_peer(self):
        self._peer.resume()

    def copy_seconds(self):
        """Of the slower direction, from pinned memory and with nothing else going on."""
        gpu = self._tensors[0]
        host = torch.empty(gpu.shape, dtype=gpu.dtype, pin_memory=True).copy_(gpu)
        return max(
            seconds_of(functools.partial(to.copy_, source))
            for to, source in [(host, gpu), (gpu, host)]
        )

    def host_slabs(self):
        """A page can be faulted in, pinned or copied only through a mapping."""
        return set(
            re.findall(
                r"(?m)^(\S+) .* (\d+) +/memfd:commpool-slab", Path("/proc/self/maps").read_text()
            )
        )

    def chunk_bytes(self):
        return self.region.stats().chunk_bytes

    def touched_bytes(self):
        return 1024 * int(re.search(r"RssShmem:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _serve(pipe, settings, *arguments):
    os.environ.update(settings)
    side = Side(*arguments)
    pipe.send(None)
    while name := pipe.recv():
        pipe.send(getattr(side, name)())


class Remote:
    def __init__(self, stack, daemon, *arguments):
        self._pipe, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(theirs, daemon.settings, *arguments)
        )
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        self.end()

    def begin(self, name):
        self._pipe.send(name)

    def end(self):
        return self._pipe.recv()

    def __call__(self, name):
        self.begin(name)
        return self.end()


class Pair:
    """Two sides under a daemon whose GPU fits one. The first is resident between calls."""

    def __init__(self, stack, flags, total, limit=None, with_peer=False):
        limits = ["--gpu-limit", limit or total, "--host-limit", 3 * (limit or total)]
        self.daemon = stack.enter_context(Daemon(*limits, *flags))
        if limit and limit > total:  # The same chunks, and fewer of them.
            stack.enter_context(commpool.connect(self.daemon.dir)).claim(limit - total, "cuda:0")
        self.second = Remote(stack, self.daemon, total, with_peer)
        self.second("suspend")
        if with_peer:
            self.second("pause_peer")
        self.first = Remote(stack, self.daemon, total, with_peer)

    def _there_and_back(self, switch):
        return statistics.mean([switch(self.first, self.second), switch(self.second, self.first)])

    def ours(self):
        def switch(leaver, arriver):
            arriver.begin("resume")
            harness.wait_until(self.daemon.waiters)
            return seconds_of(lambda: (leaver("suspend"), arriver.end()))

        return self._there_and_back(switch)

    def peers(self):
        return self._there_and_back(
            lambda leaver, arriver: seconds_of(
                lambda: (leaver("pause_peer"), arriver("resume_peer"))
            )
        )

    def one_after_the_other(self):
        return self._there_and_back(
            lambda leaver, arriver: seconds_of(lambda: (leaver("suspend"), arriver("resume")))
        )


def measure(flags, total, rounds):
    """On whichever GPU this process sees. `flags` are for the daemon."""
    with_peer = importlib.util.find_spec(PEER) is not None
    with contextlib.ExitStack() as stack:
        pair = Pair(stack, flags, total, with_peer=with_peer)
        sides = pair.first, pair.second
        for _ in range(2):  # After which each side has met every host slab.
            pair.ours()
        before = [side("host_slabs") for side in sides]
        ours = statistics.median(pair.ours() for _ in range(rounds))
        new = sum(len(side("host_slabs") - old) for side, old in zip(sides, before, strict=True))
        host = pair.daemon.pool()  # An idle slab stays, so this is also the most that there was.
        peer = pair.peers if with_peer else pair.one_after_the_other
        peer()
        return {
            "total": total,
            "chunk": pair.first("chunk_bytes"),
            "ours": ours,
            "new_slabs": new,
            "host_bytes": host["leased_bytes"] + host["idle_bytes"],
            "peer": PEER if with_peer else "our own regions, one after the other",
            "peer_seconds": statistics.median(peer() for _ in range(rounds)),
            "copy": pair.first("copy_seconds"),
        }


def switch_rows(found):
    what = f"A switch of two kept regions of {size(found['total'])}"
    bound = found["total"] + 4 * found["chunk"]
    none = Target("none", lambda row: row.value == 0)
    return [
        Row(what, seconds, found["ours"], "the slower copy alone", found["copy"], at_most(1.15)),
        Row("The same", seconds, found["ours"], found["peer"], found["peer_seconds"], faster(1)),
        Row(
            "Host memory newly mapped in those switches",
            size,
            found["new_slabs"] * found["chunk"],
            target=none,
        ),
        Row(
            "The host's peak", size, found["host_bytes"], "one side and 4 chunks", bound, at_most(1)
        ),
    ]


def own_seconds(flags, totals, rounds):
    """REQUIRES: a simulated GPU whose copies and fills do nothing."""
    with contextlib.ExitStack() as stack:
        trial = Pair(stack, flags, 64 * MiB)
        touched = trial.first("touched_bytes")
        trial.ours()
        if max(touched, trial.first("touched_bytes")) > 16 * MiB:
            raise RuntimeError(
                "a switch touches its memory, and `totals` may be more than there is"
            )
    times = []
    for total in totals:
        with contextlib.ExitStack() as stack:
            pair = Pair(stack, flags, total, limit=max(totals))
            times.append(statistics.median([pair.ours() for _ in range(2 + rounds)][2:]))
    return times


def step_row(device, rounds):
    """REQUIRES: $COMMPOOL_DIR names a daemon."""
    llama = example("llama")
    shape = llama.Shape(vocabulary=512, width=128, hidden=352, layers=3)
    tokens = torch.randint(shape.vocabulary, (4, 65), device=device)
    region = commpool.torch.Region("state", device)

    def trainer(in_region):
        torch.manual_seed(0)
        model = llama.Llama(shape).to(device)
        adam = torch.optim.Adam(model.parameters())
        if in_region:
            region.adopt(model, adam)

        def step():
            model(tokens).backward()
            adam.step()
            adam.zero_grad()
            torch.get_device_module(device).synchronize()

        return functools.partial(seconds_of, step)

    rivals = {"ours": trainer(True), "stock": trainer(False)}
    take_turns(rivals, 3)
    ours, stock = take_turns(rivals, rounds).values()
    region.close()
    where = "the host" if device == "cpu" else "the GPU"
    medians = statistics.median(ours), "the same with no region", statistics.median(stock)
    measure = f"A training step on {where} with its state in a region, {rounds} pairs"
    return Row(measure, seconds, *medians, at_most(1.01), paired_ratio(ours, stock))


def host_step_row(rounds):
    torch.set_num_threads(1)
    with Daemon() as daemon, mock.patch.dict(os.environ, daemon.settings):
        return step_row("cpu", rounds)


def switch(quick):
    flags = ["--device-nodes", str(harness.SIM / "dev")]
    rounds = 1 if quick else 5
    total, link = (16 * MiB, 24 * GiB) if quick else (256 * MiB, SIMULATED_LINK)
    found = on_simulated_gpus.call(
        "switch:measure", flags, total, rounds, COMMPOOL_SIM_HOST_LINK_BYTES_PER_SECOND=link
    )
    totals = [16 * MiB, 32 * MiB] if quick else [16 * GiB, 64 * GiB]
    few, many = on_simulated_gpus.call(
        "switch:own_seconds",
        flags,
        totals,
        3 * rounds,
        COMMPOOL_SIM_FAIL="cuMemcpyDtoHAsync:0:0,cuMemcpyHtoDAsync:0:0,cuMemsetD8Async:0:0",
        COMMPOOL_SIM_HOST_LINK_BYTES_PER_SECOND=1e18,
        COMMPOOL_SIM_GPU_BYTES=2048 * GiB,
    )
    times = totals[1] // totals[0]
    quickly = Target("under 100 ms", lambda row: row.value < 0.1)
    own = f"A switch of {size(totals[1])} each way, copies aside"
    return Table.of(
        [
            *switch_rows(found),
            Row(own, seconds, many, target=quickly),
            Row(
                "The same",
                seconds,
                many,
                f"{times} times a switch of {size(totals[0])}",
                times * few,
                at_most(1.2),
            ),
            host_step_row(2 if quick else 600),
        ],
        on_simulated_gpus.DEVICE,
    )

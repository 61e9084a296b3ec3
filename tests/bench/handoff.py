"""Hands tensors to another process, through commpool and through torch.multiprocessing."""

import contextlib
import functools
import re
import statistics
import time
from pathlib import Path

import torch
import torch.multiprocessing
from layout import Daemon, harness
from table import Row, Table, at_most, faster, seconds, size
from turns import paired_ratio, paired_row, seconds_of, take_turns

from commpool.torch import receive, send

MiB, GiB = harness.MiB, harness.GiB
DEFAULT_BUCKET = 256 * MiB  # In a pool of 2 GiB or more.


def _state(count, total, device="cpu"):
    length = total // count // 8
    return {f"layers.{i}.weight": torch.full((length,), i, device=device) for i in range(count)}


def _read(tensors):
    """Reads every byte."""
    return sum(int(tensor.sum()) for tensor in tensors)


def private_bytes(pid):
    """A process's resident memory, less what it shares."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def _serve(pipe):
    """The reader. The pipe pickles tensors as torch.multiprocessing's queues do."""
    torch.set_num_threads(1)
    flat = None
    while True:
        match pipe.recv():
            case "commpool", directory:
                total = _read(tensor for _, tensor in receive("bench", views=True, dir=directory))
            case "owned", directory:
                total = _read(tensor for _, tensor in receive("bench", dir=directory))
            case "tensors", state:
                total = _read(state.values())
                pipe.send(total)  # Before the time that unmapping takes.
                del state
            case "share", flat:
                total = 0
            case "flat", lengths:
                total = _read(flat.split(lengths))
            case "look", directory, device:
                views = receive("bench", device=device, views=True, dir=directory)
                total = sum(tensor.nbytes for _, tensor in views)
        pipe.send(total)


class _Reader:
    def __init__(self, start_method):
        context = torch.multiprocessing.get_context(start_method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def close(self):
        self.process.kill()
        self.process.join()

    def time(self, start, expected):
        """The seconds until the reader answers, which it must do rightly."""
        began = time.perf_counter()
        start()
        total = self.pipe.recv()
        took = time.perf_counter() - began
        if total != expected:
            raise RuntimeError(f"the reader's checksum is {total}, not {expected}")
        return took


def _times(reader, state, rounds):
    expected, lengths = _read(state.values()), [len(tensor) for tensor in state.values()]
    flat = torch.empty(sum(lengths), dtype=torch.int64).share_memory_()
    reader.time(lambda: reader.pipe.send(("share", flat)), 0)

    def through(daemon, how="commpool"):
        def start():
            reader.pipe.send((how, daemon.dir))
            send("bench", state, dir=daemon.dir)

        return reader.time(start, expected)

    def first():
        with Daemon("--host-limit", "4GiB") as fresh:
            return through(fresh)

    def tensors():
        fresh = {name: tensor.clone() for name, tensor in state.items()}  # Sending moves them.
        took = reader.time(lambda: reader.pipe.send(("tensors", fresh)), expected)
        reader.pipe.recv()
        return took

    def start_flat():
        for part, tensor in zip(flat.split(lengths), state.values(), strict=True):
            part.copy_(tensor)
        reader.pipe.send(("flat", lengths))

    with Daemon("--host-limit", "4GiB") as daemon:
        rivals = {
            "repeated": functools.partial(through, daemon),
            "owned": functools.partial(through, daemon, "owned"),
            "first": first,
            "tensors": tensors,
            "flat": lambda: reader.time(start_flat, expected),
        }
        take_turns(rivals, 1)
        return take_turns(rivals, rounds)


def _memory(reader, total):
    """The most that the daemon has leased, and what a hand-off adds to the memory in use."""
    leased = used = 0
    pids = "self", reader.process.pid

    def in_slabs(daemon):
        fds = Path(f"/proc/{daemon.pid}/fd").iterdir()
        with contextlib.suppress(FileNotFoundError):
            return sum(512 * fd.stat().st_blocks for fd in fds if "memfd:" in str(fd.readlink()))
        return 0

    def items(daemon):
        nonlocal leased, used
        for i in range(count):
            yield str(i), tensor
            used = max(used, in_slabs(daemon) + sum(map(private_bytes, pids)) - before)
        leased = daemon.pool()["leased_bytes"]

    count = 128
    tensor = torch.ones(total // count // 8, dtype=torch.int64)
    with Daemon("--host-limit", "4GiB") as daemon:
        before = sum(map(private_bytes, pids))
        reader.pipe.send(("commpool", daemon.dir))
        reader.time(lambda: send("bench", items(daemon), dir=daemon.dir), total // 8)
    return leased, used


def handoff(quick):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    total, large = (3 * MiB, 16 * MiB) if quick else (256 * MiB, 2 * GiB)
    with contextlib.closing(_Reader("fork")) as reader:
        leased, used = _memory(reader, large)
        times = _times(reader, _state(300, total), 1 if quick else 21)
    torch.set_num_threads(threads)

    row = functools.partial(paired_row, times)
    those = "`torch.multiprocessing`, those tensors"
    buckets = "two buckets", 2 * DEFAULT_BUCKET, at_most(1.05)
    return Table.of(
        [
            row(
                f"Repeated hand-off of 300 tensors, {size(total)}",
                "repeated",
                those,
                "tensors",
                faster(7),
            ),
            row(
                "The same",
                "repeated",
                "`torch.multiprocessing`, one reused flat tensor",
                "flat",
                faster(1),
            ),
            row("The same, without `views=True`", "owned", those, "tensors", None),
            row("The first hand-off", "first", those, "tensors", faster(2)),
            Row(f"Leased during a hand-off of {size(large)}", size, leased, *buckets),
            Row("Resident memory that it adds", size, used, *buckets),
        ]
    )


def device_row(daemon, device, total, rounds, start_method="spawn"):
    """A hand-off to a reader that copies nothing, beside one copy of as many bytes."""
    source = torch.ones(total, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    state = {str(i): part for i, part in enumerate(source.chunk(128))}
    synchronize = torch.get_device_module(device).synchronize

    def copy():
        target.copy_(source)
        synchronize()

    def start():
        reader.pipe.send(("look", daemon.dir, device))
        send("bench", state, device=device, dir=daemon.dir)

    with contextlib.closing(_Reader(start_method)) as reader:
        rivals = {"ours": lambda: reader.time(start, total), "copy": lambda: seconds_of(copy)}
        take_turns(rivals, 2)
        times = take_turns(rivals, rounds)
    ours, theirs = map(statistics.median, times.values())
    measure, peer = f"Hand-off of {size(total)}", "one device-to-device copy"
    return Row(measure, seconds, ours, peer, theirs, at_most(1.5), paired_ratio(*times.values()))

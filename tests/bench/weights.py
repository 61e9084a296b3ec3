"""Publishes weights and loads them in another process, beside the other ways to do so."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import on_simulated_gpus
import safetensors.torch
import torch
import torch.distributed as dist
import torch.multiprocessing
from handoff import private_bytes
from layout import Daemon, harness
from table import Row, Table, at_most, faster, size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from turns import paired_row, seconds_of, take_turns

from commpool.torch import fetch, publish, unpublish

MiB, GiB = harness.MiB, harness.GiB
COUNT, WIDTH = 300, 256
READERS = 4
PAGEABLE_COST = 5  # A model: how many times as long a pageable byte takes as a pinned one.


def _state(total):
    rows = total // COUNT // WIDTH // 4
    return {f"layers.{i}.weight": torch.full((rows, WIDTH), float(i)) for i in range(COUNT)}


def _copy(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _parts(flat, state):
    return flat.view(COUNT, *next(iter(state.values())).shape).unbind()


@contextlib.contextmanager
def _process(function, *arguments):
    """Gives a pipe to it, which pickles tensors as torch.multiprocessing's queues do."""
    context = torch.multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours, process.pid
    finally:
        process.kill()
        process.join()


def _engine(pipe, directory, total):
    """Loads its model from where it is told, and answers with a value that it has loaded."""
    model, flat = _state(total), None
    while True:
        with contextlib.ExitStack() as stack:
            match pipe.recv():
                case "commpool":
                    source = stack.enter_context(fetch("bench", dir=directory))
                case "flat":
                    source = dict(zip(model, _parts(flat, model), strict=True))
                case torch.Tensor() as flat:
                    continue
                case Path() as path:
                    source = safetensors.torch.load_file(path)
            _copy(model.values(), (source[name] for name in model))
            pipe.send(source[next(reversed(model))][-1, -1].item())
            del source
        pipe.send(None)  # It has unmapped what it will, which is not timed.


def _times(daemon, total, rounds):
    with (
        _process(_engine, daemon.dir, total) as (engine, _),
        tempfile.TemporaryDirectory(dir="/dev/shm") as scratch,
    ):
        state, path = _state(total), Path(scratch, "model.safetensors")
        last = state[next(reversed(state))]
        flat = torch.zeros(COUNT * last.numel()).share_memory_()
        parts = _parts(flat, state)
        engine.send(flat)
        to_pool = functools.partial(publish, "bench", state, version=1, dir=daemon.dir)
        to_flat = functools.partial(_copy, parts, state.values())

        def loaded(write, where):
            expected = last[-1, -1].add_(1).item()

            def both():
                write()
                engine.send(where)
                if engine.recv() != expected:
                    raise RuntimeError(f"the engine has loaded old weights from {where}")

            took = seconds_of(both)
            engine.recv()
            path.unlink(missing_ok=True)
            return took

        def fetched():
            kept = []
            return seconds_of(lambda: kept.extend(fetch("bench", dir=daemon.dir).values()))

        to_file = functools.partial(safetensors.torch.save_file, state, path)
        rivals = {
            "publish": functools.partial(seconds_of, to_pool),
            "copy": functools.partial(seconds_of, to_flat),
            "fetch": fetched,
            "loaded": functools.partial(loaded, to_pool, "commpool"),
            "file": functools.partial(loaded, to_file, path),
            "flat": functools.partial(loaded, to_flat, "flat"),
        }
        to_pool()
        take_turns(rivals, 1)
        times = take_turns(rivals, rounds)
    unpublish("bench", dir=daemon.dir)
    return times


def _rank(pipe, rank, directory, total, rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    model = torch.nn.ParameterList(_state(total).values())
    state = fully_shard(model, mesh=init_device_mesh("cpu", (2,))).state_dict()
    copies = list(_state(total).values()) if rank == 0 else []

    def gather():
        for i, tensor in enumerate(state.values()):
            whole = tensor.full_tensor()
            if copies:
                copies[i].copy_(whole)

    def timed(work):
        dist.barrier()
        return seconds_of(work)

    to_pool = functools.partial(publish, "sharded", state, version=1, dir=directory)
    rivals = {"sharded": lambda: timed(to_pool), "gathered": lambda: timed(gather)}
    take_turns(rivals, 2)
    pipe.send(take_turns(rivals, rounds))


def _sharded_times(daemon, total, rounds):
    with (
        _process(_rank, 0, daemon.dir, total, rounds) as (first, _),
        _process(_rank, 1, daemon.dir, total, rounds) as (second, _),
    ):
        times, _ = first.recv(), second.recv()
    unpublish("sharded", dir=daemon.dir)
    return times


def _reader(pipe, directory):
    """Reads from every page of each version, and keeps it until it has the next."""
    while True:
        weights = fetch("bench", newer_than=pipe.recv(), dir=directory)
        pipe.send(sum(tensor[::4, 0].sum().item() for tensor in weights.values()))


def _memory(daemon, total, versions):
    """After each version, the slabs' pages and what the processes have grown by."""
    with contextlib.ExitStack() as stack:
        readers = [stack.enter_context(_process(_reader, daemon.dir)) for _ in range(READERS)]
        state = _state(total)
        pids = [os.getpid(), daemon.pid, *(pid for _, pid in readers)]
        before, used = sum(map(private_bytes, pids)), []
        for version in range(versions):
            publish("bench", state, version=version, dir=daemon.dir)
            for pipe, _ in readers:
                pipe.send(version - 1)
            if len({pipe.recv() for pipe, _ in readers}) != 1:
                raise RuntimeError("the readers have read different weights")
            slabs = {}
            for fd in Path(f"/proc/{daemon.pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if "memfd:" in str(fd.readlink()):
                        slabs[fd.stat().st_ino] = 512 * fd.stat().st_blocks
            used.append(sum(slabs.values()) + sum(map(private_bytes, pids)) - before)
    unpublish("bench", dir=daemon.dir)
    return used, sum(tensor.nbytes for tensor in state.values())


def _one_of_many(daemon, count, rounds):
    state = {f"layers.{i // 1000}.experts.{i % 1000}.weight": torch.zeros(64) for i in range(count)}
    name, path = next(reversed(state)), Path(daemon.dir, "many.safetensors")
    publish("many", state, version=1, dir=daemon.dir)
    safetensors.torch.save_file(state, path)
    reads = {
        "one": lambda: fetch("many", dir=daemon.dir)[name],
        "safe_open": lambda: safetensors.safe_open(path, "pt").get_tensor(name),
    }
    rivals = {key: functools.partial(seconds_of, read) for key, read in reads.items()}
    times = take_turns(rivals, rounds)
    unpublish("many", dir=daemon.dir)
    return times


def _stream(pipe, directory, each):
    """Publishes an iterator that makes each tensor anew. Answers with the most that it grew by."""

    def tensors():
        for i in range(16):
            tensor = torch.full((each // 4,), float(i))
            yield str(i), tensor
            grown.append(private_bytes(os.getpid()) - before)
            del tensor

    before, grown = private_bytes(os.getpid()), []
    for version in range(2):
        publish("stream", tensors(), version=version, dir=directory)
    unpublish("stream", dir=directory)
    pipe.send(max(grown))


def link_bytes(total):
    """What an update moves over the link, and how much of that is pageable. For a simulated GPU."""
    import simulated_gpu

    state = {name: tensor.cuda() for name, tensor in _state(total).items()}
    served = {name: tensor.bfloat16() for name, tensor in state.items()}
    counters = "bytes_to_host", "bytes_to_gpu", "staged_bytes"
    for version in range(3):
        before = [*map(simulated_gpu.count, counters)]
        publish("bench", state, version=version, dtype=torch.bfloat16)
        with fetch("bench") as weights:
            for name, tensor in served.items():
                tensor.copy_(weights[name], non_blocking=True)
        torch.cuda.synchronize()
    out, back, staged = (simulated_gpu.count(c) - n for c, n in zip(counters, before, strict=True))
    return out + back, staged, 2 * sum(tensor.nbytes for tensor in served.values())


def weights(quick):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    total, rounds, versions = (3 * MiB, 1, 4) if quick else (GiB, 15, 100)
    many = 300 if quick else 30_000
    with Daemon("--host-limit", "4GiB") as daemon:
        used, one = _memory(daemon, total, versions)
        times = _sharded_times(daemon, total, rounds) | _times(daemon, total, rounds)
        times |= _one_of_many(daemon, many, rounds)
        with _process(_stream, daemon.dir, total // 16) as (streamer, _):
            grown = streamer.recv()
    moved, staged, narrow = on_simulated_gpus.call("weights:link_bytes", total // 16 + 3 * MiB)
    cost = moved + (PAGEABLE_COST - 1) * staged
    torch.set_num_threads(threads)

    row = functools.partial(paired_row, times)
    copy, flat = "one copy of the bytes", "`torch.multiprocessing`, one reused flat tensor"
    gathers, file = "`full_tensor()` of each, and a copy", "safetensors through `/dev/shm`"
    link = "From GPU to GPU through the host pool: bytes on a simulated link"
    pinned, private = (
        "one pinned copy each way, in bfloat16",
        "Private memory to publish an iterator",
    )
    most = f"Most memory with {READERS} readers, over {versions} versions"
    return Table.of(
        [
            row(f"A repeated `publish` of {size(total)}", "publish", copy, "copy", at_most(1.2)),
            row("`publish` from 2 FSDP2 ranks", "sharded", gathers, "gathered", faster(2)),
            row("`fetch`, until every tensor is in hand", "fetch", copy, "copy", at_most(0.1)),
            row("From trainer to a loaded model", "loaded", file, "file", faster(2.5)),
            row("The same", "loaded", flat, "flat", at_most(1.35)),
            row(
                f"`fetch` of one tensor in {many:,}", "one", "`safe_open`", "safe_open", at_most(2)
            ),
            Row(link, size, cost, pinned, narrow, at_most(1.15)),
            Row(private, size, grown, "the largest tensor", total // 16, at_most(2)),
            Row(most, size, max(used), "one version", one, at_most(2.05)),
            Row("Memory after the last", size, used[-1], "after the third", used[2], at_most(1.01)),
        ]
    )

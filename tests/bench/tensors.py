"""What it costs to make a tensor and drop it."""

import contextlib
import statistics

import torch
from layout import Daemon
from table import Row, Table, at_most, seconds
from turns import paired_ratio, seconds_of, take_turns

import commpool.torch

# About as many as a step of Llama-3-8B makes, but small: large ones slow torch's CPU allocator.
SHAPES = [(1024 * (1 + i % 4),) for i in range(128)]


def compare_empty(pool, rounds, peer, target, scope=contextlib.nullcontext):
    """Times steps of `pool.empty`, boundary included, and of `torch.empty` inside `scope()`."""
    dtype, device = torch.bfloat16, pool.device

    def ours():
        for shape in SHAPES:
            pool.empty(shape, dtype=dtype)
        pool.mark_step()

    def theirs_on_host():
        for shape in SHAPES:
            torch.empty(shape, dtype=dtype)

    def theirs_on_gpu():
        for shape in SHAPES:
            torch.empty(shape, dtype=dtype, device=device)

    def time_theirs():
        with scope():
            return seconds_of(theirs_on_host if device.type == "cpu" else theirs_on_gpu)

    rivals = {"ours": lambda: seconds_of(ours), "theirs": time_theirs}
    take_turns(rivals, 3)
    planned = pool.stats().planned_acquires
    times = take_turns(rivals, rounds)
    if pool.stats().planned_acquires - planned != rounds * len(SHAPES):
        raise RuntimeError(f"some tensors left the plan:\n{pool.report()}")
    each = {name: statistics.median(times[name]) / len(SHAPES) for name in times}
    paired = paired_ratio(times["ours"], times["theirs"])
    measure = "`pool.empty` and its release"
    return Row(measure, seconds, each["ours"], peer, each["theirs"], target, paired)


def empty(quick):
    with Daemon() as daemon, commpool.torch.Pool(device="cpu", dir=daemon.dir) as pool:
        return Table.of([compare_empty(pool, 10 if quick else 5000, "`torch.empty`", at_most(2))])

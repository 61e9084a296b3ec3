"""The switch between two processes that share a GPU, and what a region costs a training step."""

import contextlib
import functools
import importlib.util
import os
import statistics
from unittest import mock

import on_simulated_gpus
import torch
from layout import Daemon, answers, example, harness
from sides import PEER, Cache, InPeer, InRegion, Remote
from table import Row, Table, Target, at_most, faster, seconds, size
from turns import paired_ratio, seconds_of, take_turns

import commpool.torch

GiB, MiB = harness.GiB, harness.MiB


def _there_and_back(switch, first, second):
    return statistics.mean([switch(first, second), switch(second, first)])


def _one_after_the_other(leaver, arriver):
    took = seconds_of(lambda: (leaver("suspend"), arriver("resume")))
    arriver("check")
    return took


class Pair:
    """Two sides under a daemon whose pool has room for one. The first is resident between calls."""

    def __init__(self, stack, flags, total):
        self.daemon = stack.enter_context(Daemon(*flags))
        self.first, self.second = (
            Remote(stack, self.daemon.settings, InRegion, total) for _ in range(2)
        )
        self.second.start()
        self.first_suspend = seconds_of(lambda: self.second("suspend"))
        self.first.start()
        gpus = (pool for pool in self.daemon.pools() if pool["name"] != "host")
        self._limit = next(pool["limit_bytes"] for pool in gpus if pool["leased_bytes"])
        self._rest = stack.enter_context(commpool.connect(self.daemon.dir)).claim(1, "cuda:0")
        self.leave_room_for(total)

    def leave_room_for(self, size):
        self._rest.resize((self._limit - size) // (2 * MiB) * 2 * MiB)

    def _arrival(self, arriver, leave):
        """From `leave` until a resume that was already waiting returns."""
        arriver.begin("resume")
        harness.wait_until(self.daemon.waiters)
        took = seconds_of(lambda: (leave(), arriver.end()))
        arriver("check")
        return took

    def switch(self, leaver, arriver):
        return self._arrival(arriver, lambda: leaver("suspend"))

    def there_and_back(self):
        return _there_and_back(self.switch, self.first, self.second)

    def kill_the_first(self):
        return self._arrival(self.second, self.first.process.kill)

    def copy_both_ways(self):
        self.first.begin("copy_out")
        self.second("copy_in")
        self.first.end()


def _ours(stack, flags, total, rounds):
    pair = Pair(stack, flags, total)
    first, second = sides = pair.first, pair.second
    yield "sizes", "each side of the switch", total
    yield "sizes", "a chunk", first("chunk_bytes")
    yield "times", "the first suspend", pair.first_suspend
    # On a card that is nearly full, a new chunk has to wait for the driver to clear an old one.
    free = torch.cuda.mem_get_info()[0]
    ballast = torch.empty(max(free - 2 * GiB, 0), dtype=torch.uint8, device="cuda:0")
    yield "times", "the first switch", pair.switch(first, second)
    yield "times", "the second switch", pair.switch(second, first)
    pair.there_and_back()  # After which each side has met every host slab.
    before = [side("host_slabs") for side in sides]
    rivals = {
        "a later switch": pair.there_and_back,
        "two plain copies at once": lambda: seconds_of(pair.copy_both_ways),
        "a plain copy out": lambda: seconds_of(lambda: first("copy_out")),
        "a plain copy in": lambda: seconds_of(lambda: second("copy_in")),
    }
    for name, times in take_turns(rivals, rounds).items():
        yield "times", name, statistics.median(times)
    new = sum(len(side("host_slabs") - old) for side, old in zip(sides, before, strict=True))
    yield "sizes", "host memory newly mapped in later switches", new * first("chunk_bytes")
    host = pair.daemon.pool()  # An idle slab stays, so this is also the most that there was.
    yield "sizes", "the host's peak", host["leased_bytes"] + host["idle_bytes"]

    cache = Remote(stack, pair.daemon.settings, Cache, total * 3 // 2)
    yield "times", "a resume, from the kill of the other side", pair.kill_the_first()
    del ballast
    torch.cuda.empty_cache()
    pair.leave_room_for(total * 3 // 2)
    second("suspend")
    cache.start()
    times = [(pair.switch(cache, second), pair.switch(second, cache)) for _ in range(rounds)]
    back, away = map(statistics.median, zip(*times, strict=True))
    yield "times", "a switch from a cache", back
    yield "times", "a switch to a cache", away


def peers(stack, total, rounds):
    first, second = (Remote(stack, {}, InPeer, total) for _ in range(2))
    second.start()
    second("suspend")
    first.start()
    times = [_there_and_back(_one_after_the_other, first, second) for _ in range(1 + rounds)]
    yield "times", PEER, statistics.median(times[1:])


def measure(flags, total, rounds):
    """Yields each result as it is known, with its section of answers.json and its name.

    It uses whichever GPU this process sees. `flags` are for the daemon.
    """
    with contextlib.ExitStack() as stack:
        yield from _ours(stack, flags, total, rounds)
    if importlib.util.find_spec(PEER):
        with contextlib.ExitStack() as stack:
            yield from peers(stack, total, rounds)


def measured(*arguments):
    return {name: value for _, name, value in measure(*arguments)}


def rows(found):
    def row(measure, name, peer, target=None):
        return Row(measure, seconds, found[name], peer, found[peer], target)

    total, later = found["each side of the switch"], "a later switch"
    cache = f"a `keep=False` region of {size(total * 3 // 2)}"
    bound = "one side and 4 chunks", total + 4 * found["a chunk"], at_most(1)
    none = Target("none", lambda row: row.value == 0)
    new = found["host memory newly mapped in later switches"]
    return [
        row(
            f"A switch of two kept regions of {size(total)}",
            later,
            "two plain copies at once",
            at_most(1.1),
        ),
        row("The same", later, "a plain copy out"),
        *([row("The same", later, PEER, faster(2))] if PEER in found else []),
        row(f"A switch from one of them to {cache}", "a switch to a cache", "a plain copy out"),
        row("The switch back", "a switch from a cache", "a plain copy in"),
        row(
            "The first suspend, which makes and pins the host memory",
            "the first suspend",
            "a plain copy out",
        ),
        row("The first switch, in which the other side pins it", "the first switch", later),
        row(
            "A resume, from a `kill -9` of the other side",
            "a resume, from the kill of the other side",
            "a plain copy in",
        ),
        Row("Host memory newly mapped in later switches", size, new, target=none),
        Row("The host's peak", size, found["the host's peak"], *bound),
    ]


def later_switches(flags, totals, rounds):
    """The seconds of a switch of each size, in chunks of one size."""
    times = []
    for total in totals:
        with contextlib.ExitStack() as stack:
            pair = Pair(stack, flags, total)
            times.append(statistics.median([pair.there_and_back() for _ in range(2 + rounds)][2:]))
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


def hollow(function, *arguments, **settings):
    """On a simulated card of 80 GiB, whose copies take their time and move nothing."""
    flags = ["--device-nodes", str(harness.SIM / "dev"), "--host-limit", "80GiB"]
    card = {"COMMPOOL_SIM_HOLLOW": 1, "COMMPOOL_SIM_GPU_BYTES": 80 * GiB}
    return on_simulated_gpus.call(function, flags, *arguments, **card | settings)


def _beside_the_card(rounds):
    card = answers.read()
    if not (total := card["sizes"].get("each side of the switch")):
        return
    (took,) = hollow(
        "switch:later_switches", [total], rounds, COMMPOOL_SIM_COSTS=answers.costs(card)
    )
    near = Target("0.80x to 1.20x", lambda row: 0.8 <= row.ratio <= 1.2)
    measure = f"A switch of {size(total)}, with the costs that were measured on a real card"
    yield Row(measure, seconds, took, "that card", card["times"]["a later switch"], near)


def switch(quick):
    rounds = 1 if quick else 3
    free = {"COMMPOOL_SIM_SLOWDOWN": 0}
    found = hollow("switch:measured", 40 * GiB, rounds, **(free if quick else {}))
    # The simulation is slow to count a card's memory again, which it does whenever one seems full.
    roomy = free | {"COMMPOOL_SIM_GPU_BYTES": 4096 * GiB}
    few, many = hollow("switch:later_switches", [16 * GiB, 64 * GiB], 3 * rounds, **roomy)
    quickly = Target("under 100 ms", lambda row: row.value < 0.1)
    own = "A switch of 64 GiB each way, if the driver and the link took no time"
    return Table.of(
        [
            *rows(found),
            *_beside_the_card(rounds),
            Row(own, seconds, many, target=quickly),
            Row("The same", seconds, many, "4 times a switch of 16 GiB", 4 * few, at_most(1.2)),
            host_step_row(2 if quick else 600),
        ],
        on_simulated_gpus.DEVICE,
    )

"""What a lazy turn copies and costs, and what it costs to put many tensors into a region."""

import contextlib
import gc
import importlib.util
import statistics

import on_simulated_gpus
import switch
import torch
from layout import Daemon, harness
from sides import PEER, InLazyTurn, Remote
from table import Row, Table, Target, at_most, seconds, size
from turns import paired_row, seconds_of, take_turns

import commpool
from commpool.torch import Region, Turn

GiB, MiB = harness.GiB, harness.MiB
HALF = "a lazy switch in which half leaves"


def measure(flags, total, rounds):
    """Yields results as `switch.measure` does. The pool has room for one side and a half."""
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(*flags, "--gpu-limit", total * 3 // 2))
        first, second = (Remote(stack, daemon.settings, InLazyTurn, total) for _ in range(2))
        first.start()
        for call in ("release", "take", "release"):
            first(call)
        yield "sizes", "copied out with nobody waiting", first("copied_out")
        second.start()

        def one_way(leaver, arriver):
            took = seconds_of(lambda: (leaver("release"), arriver("take")))
            arriver("check")
            return took

        times = [(one_way(second, first) + one_way(first, second)) / 2 for _ in range(2 + rounds)]
        yield "times", HALF, statistics.median(times[2:])
        yield "sizes", "copied out in that switch", first("copied_out")
        yield "sizes", "a chunk of that switch", first("chunk_bytes")


def measured(flags, total, rounds):
    found = {name: value for _, name, value in measure(flags, total, rounds)}
    if importlib.util.find_spec(PEER):
        with contextlib.ExitStack() as stack:
            found |= {name: value for _, name, value in switch.peers(stack, total, rounds)}
    return found


def calls(rounds):
    region = Region("state")
    kept = region.empty(64 * MiB, dtype=torch.uint8)
    session = commpool.connect()
    plain = session.region("plain", "cuda:0")
    buffer = plain.allocate(kept.nbytes)
    turns = {"torch": Turn(region, lazy=True), "library": session.turn(plain, lazy=True)}

    def hundred(work):
        return lambda: seconds_of(lambda: [work() for _ in range(100)]) / 100

    rivals = {
        name: hundred(lambda turn=turn: (turn.release(), turn.take()))
        for name, turn in turns.items()
    }
    rivals["lease"] = hundred(lambda: session.claim(2 * MiB, "cuda:0").release())
    times = take_turns(rivals, rounds)
    del buffer
    return times


def _clear_up():
    """Or a rival would be charged for freeing the 20,000 tensors that the one before it left."""
    gc.collect()
    torch.cuda.empty_cache()


def _in_blocks(blocks, each):
    _clear_up()
    region, kept = Region("experts", keep=False), []

    def fill():
        for _ in range(blocks):
            with region:
                kept.extend(torch.empty(MiB * 12, dtype=torch.uint8, device=0) for _ in range(each))

    took = seconds_of(fill)
    kept.clear()
    region.close()
    return took


def _adopting(count, by_hand):
    _clear_up()
    region = Region("state")
    module = torch.nn.ParameterList(torch.empty(256, device=0) for _ in range(count))

    def copy_each():
        for parameter in module.parameters():
            parameter.data = region.empty(parameter.shape).copy_(parameter.data)

    took = seconds_of(copy_each if by_hand else lambda: region.adopt(module))
    region.close()
    return took


def filling(blocks, parameters, rounds):
    rivals = {
        "blocks": lambda: _in_blocks(blocks, 1),
        "one block": lambda: _in_blocks(1, blocks),
        "adopt": lambda: _adopting(parameters, by_hand=False),
        "by hand": lambda: _adopting(parameters, by_hand=True),
    }
    return take_turns(rivals, rounds)


def lazy(quick):
    total, (blocks, parameters) = 40 * GiB, (4, 200) if quick else (400, 20_000)
    free = {"COMMPOOL_SIM_SLOWDOWN": 0} if quick else {}
    found = switch.hollow("lazy:measured", total, 1 if quick else 3, **free)
    times = on_simulated_gpus.call("lazy:calls", 2 if quick else 30)
    times |= on_simulated_gpus.call(
        "lazy:filling", blocks, parameters, 1 if quick else 7, COMMPOOL_SIM_HOLLOW=1
    )
    bound = "the shortfall and a chunk", total // 2 + found["a chunk of that switch"], at_most(1)
    none = Target("none", lambda row: row.value == 0)
    peer = (PEER, found[PEER], at_most(0.4)) if PEER in found else ()
    idle = "`take` and `release` of a lazy turn with nobody waiting"
    lease = "making and releasing a claim", "lease", at_most(5)
    rows = [
        Row(
            f"Copied out of {size(total)}, if half must leave",
            size,
            found["copied out in that switch"],
            *bound,
        ),
        Row(
            "Copied out if nobody waits", size, found["copied out with nobody waiting"], target=none
        ),
        Row(
            f"A lazy switch of {size(total)} in which half must leave", seconds, found[HALF], *peer
        ),
        paired_row(times, f"{idle}, for torch", "torch", *lease),
        paired_row(times, "The same without torch", "library", *lease),
        paired_row(
            times,
            f"{blocks} blocks of one tensor",
            "blocks",
            "one block of them all",
            "one block",
            at_most(3),
        ),
        paired_row(
            times,
            f"`adopt` of {parameters:,} parameters",
            "adopt",
            "copying each into `region.empty`",
            "by hand",
            at_most(1.5),
        ),
    ]
    return Table.of(rows, on_simulated_gpus.DEVICE)

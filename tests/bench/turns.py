"""Times rivals in turns, so that whatever else the machine does falls on all of them alike."""

import math
import random
import statistics
import time

from table import Row, seconds


def take_turns(rivals, rounds):
    """Calls each of the named functions once a round, and returns what each call returned.

    The order is shuffled for each round, in the same way in every process.
    """
    order, shuffler = list(rivals), random.Random(0)
    results = {name: [] for name in rivals}
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            results[name].append(rivals[name]())
    return results


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def paired_ratio(ours, theirs):
    """The median of the pairs' ratios, between the ends of its 95% interval.

    The ends are order statistics (the sign test's), so one stalled step does not move them.
    """
    ratios = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    outside = max(math.floor((len(ratios) - 1.96 * math.sqrt(len(ratios))) / 2) - 1, 0)
    return ratios[outside], statistics.median(ratios), ratios[-1 - outside]


def paired_row(times, measure, ours, peer, theirs, target):
    """The row of two rivals, by their names in the seconds that `take_turns` returned."""
    mine, other = statistics.median(times[ours]), statistics.median(times[theirs])
    return Row(
        measure, seconds, mine, peer, other, target, paired_ratio(times[ours], times[theirs])
    )

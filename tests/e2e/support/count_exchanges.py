"""Prints how many exchanges each step costs the ranks of a registered group, on a simulated GPU.

PyTorch does not run on the simulated driver, so the ranks are threads and meet at a barrier.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import commpool
from communicators import destroy, join, new_id

RANKS = 3
MiB = 1 << 20

barrier = threading.Barrier(RANKS)
votes = {}


def train(rank, unique_id, steps, change_at):
    rounds = []

    def exchange(round, mine, timeout):
        rounds.append(round)
        votes[round, rank] = mine
        barrier.wait(timeout)
        return [votes[round, other] for other in range(RANKS)]

    communicator = join(unique_id, rank, RANKS)
    with commpool.connect() as session:
        group = session.group("dp", "cuda:0", rank=rank, size=RANKS, exchange=exchange, timeout=30)
        group.add_communicator(communicator)
        costs = {"open": len(rounds)}
        for step in range(1, steps + 1):
            rounds.clear()
            for _ in range(10):
                group.acquire(MiB if step < change_at else 4 * MiB).release()
            group.mark_step()
            if rounds:
                costs[step] = len(rounds)
        stats = group.stats()
    destroy(communicator)
    return {"exchanges": costs, "plans": stats.plans, "registrations": stats.registrations}


if __name__ == "__main__":
    unique_id = new_id()
    with ThreadPoolExecutor(RANKS) as threads:
        ranks = [threads.submit(train, r, unique_id, *map(int, sys.argv[1:])) for r in range(RANKS)]
        print(json.dumps([rank.result() for rank in ranks]))

"""Prints how many exchanges each step costs the ranks of a registered group, on a simulated GPU.

PyTorch does not run on the simulated driver, so the ranks are threads and meet at a barrier.
"""

import ctypes
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import commpool

RANKS = 3
MiB = 1 << 20


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


cuda, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnccl.so.2")
barrier = threading.Barrier(RANKS)
votes = {}


def join(rank, unique_id):
    context, communicator = ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert nccl.ncclCommInitRank(ctypes.byref(communicator), RANKS, unique_id, rank) == 0
    return communicator


def train(rank, unique_id, steps, change_at):
    rounds = []

    def exchange(round, mine, timeout):
        rounds.append(round)
        votes[round, rank] = mine
        barrier.wait(timeout)
        return [votes[round, other] for other in range(RANKS)]

    communicator = join(rank, unique_id)
    with commpool.connect() as session:
        group = session.group("dp", "cuda:0", rank=rank, size=RANKS, exchange=exchange, timeout=30)
        group.add_communicator(communicator.value)
        costs = {"open": len(rounds)}
        for step in range(1, steps + 1):
            rounds.clear()
            for _ in range(10):
                group.acquire(MiB if step < change_at else 4 * MiB).release()
            group.mark_step()
            if rounds:
                costs[step] = len(rounds)
        stats = group.stats()
    assert nccl.ncclCommDestroy(communicator) == 0
    return {"exchanges": costs, "plans": stats.plans, "registrations": stats.registrations}


if __name__ == "__main__":
    unique_id = UniqueId()
    assert cuda.cuInit(0) == nccl.ncclGetUniqueId(ctypes.byref(unique_id)) == 0
    with ThreadPoolExecutor(RANKS) as threads:
        ranks = [threads.submit(train, r, unique_id, *map(int, sys.argv[1:])) for r in range(RANKS)]
        print(json.dumps([rank.result() for rank in ranks]))

"""What agreement costs the store: simulated for many ranks, and counted for a few real ones."""

import itertools
import json
import random
import sys

import pytest
import torch

import commpool.torch
from commpool.torch._core.exchange import StoreExchange
from harness import REPO, MiB, run
from ranks import run_ranks
from simulated_store import Store, simulate

SIZES = [16, 1024, 16384]
VOTE = random.Random(0).randbytes(48)  # Real votes are as long, and compress better.
ODD_VOTE = VOTE[::-1]


def one_exchange(size, absent=(), odd=()):
    """Returns the store after a round of an open pool, having checked what every rank saw."""
    expected = [None if r in absent else ODD_VOTE if r in odd else VOTE for r in range(size)]
    sample = [0, size // 2, size - 1, *absent, *odd]

    def program(store, rank):
        votes = StoreExchange(store, rank, size)(1, expected[rank], 60)
        # Comparing every vote on every rank would itself be quadratic.
        looked_at = range(size) if rank in sample else sample
        return len(votes) == size and all(votes[r] == expected[r] for r in looked_at)

    store = Store()
    ranks = [rank for rank in range(size) if rank not in absent]
    assert simulate(store, ranks, program) == dict.fromkeys(ranks, True)
    print(f"{size} ranks: {store.operations} operations, {store.bytes} bytes")
    return store


@pytest.mark.parametrize("size", SIZES)
def test_an_exchange_costs_five_operations_for_each_rank_and_leaves_no_key(size):
    store = one_exchange(size)
    assert store.operations == 5 * size + 9
    assert store.bytes < 350 * size
    assert not store.keys


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("absent", [0, 7])
def test_the_cost_stays_linear_when_a_rank_is_missing(size, absent):
    store = one_exchange(size, absent=[absent])
    assert store.operations <= 7 * size
    assert store.bytes < 420 * size


@pytest.mark.parametrize("size", SIZES)
def test_the_cost_stays_linear_when_a_rank_disagrees(size):
    store = one_exchange(size, odd=[7])
    assert store.operations == 5 * size + 9
    assert store.bytes < 420 * size


@pytest.mark.parametrize("size", [16, 1024])
def test_opening_also_tells_every_rank_about_every_node(size):
    nodes = size // 8
    daemons = [random.Random(node).randbytes(8) for node in range(nodes)]
    votes = [VOTE[:40] + daemons[rank // 8] for rank in range(size)]
    store = Store()
    opened = simulate(store, range(size), lambda s, r: StoreExchange(s, r, size)(0, votes[r], 60))
    print(f"{size} ranks: {store.operations} operations, {store.bytes} bytes")
    assert opened == dict.fromkeys(range(size), votes)
    assert store.operations <= 13 * size
    assert store.bytes < (750 + 12 * nodes) * size


def attempt(name):
    def program(store, rank):
        exchange = StoreExchange(store, rank, 3)
        return [exchange(round, f"{name}{round}{rank}".encode(), 60) for round in range(2)]

    return program


@pytest.mark.parametrize("killed_when_stuck", [True, False])
@pytest.mark.parametrize("victim", range(3))
def test_a_restart_reads_no_stale_key_wherever_a_rank_died(victim, killed_when_stuck):
    fresh = [[f"new{round}{rank}".encode() for rank in range(3)] for round in range(2)]
    orders = list(itertools.permutations(range(3)))
    # After two failed attempts, a rank can be two openings behind.
    histories = [[orders[0]], [orders[-1], orders[2]]]
    for lifetime, before, after in itertools.product(range(36), histories, orders):
        store = Store()
        for order in before:
            simulate(store, order, attempt("old"), {victim: lifetime}, killed_when_stuck)
        seen = simulate(store, after, attempt("new"))
        assert seen == dict.fromkeys(range(3), fresh), (lifetime, before, after)


def test_a_rank_that_opens_after_the_others_gave_up_names_itself():
    def program(store, rank):
        return StoreExchange(store, rank, 3)(0, VOTE, 60)

    store = Store()
    seen = simulate(store, [0, 2], program) | simulate(store, [1], program)
    assert [seen[rank] for rank in range(3)] == [[VOTE, None, VOTE]] * 3


def exchanges_in_each_step():
    # A host pool meets only with `check`, which adds one exchange to each acquire and boundary.
    with commpool.torch.Pool(check=True) as pool:
        counts = [pool.stats().exchanges]
        for _ in range(4):
            pool.empty(MiB, dtype=torch.uint8)
            pool.mark_step()
            counts.append(pool.stats().exchanges)
        return [counts[0], *(b - a for a, b in itertools.pairwise(counts))]


def test_check_adds_an_exchange_to_each_acquire_and_boundary(daemon):
    assert run_ranks(daemon, 2, exchanges_in_each_step) == [[1, 4, 2, 2, 2]] * 2


def test_a_registered_group_meets_for_each_plan_and_at_the_roll_calls_only(start_daemon):
    script = REPO / "tests/e2e/support/count_exchanges.py"
    done = run(sys.executable, script, 400, 200, env=start_daemon(sim=True).env)
    assert done.returncode == 0, done.stderr
    # Step 200 grows: a departure, a second plan, and two exchanges to deregister the first.
    exchanges = {"open": 1, "1": 5, "128": 1, "200": 8, "256": 1, "384": 1}
    expected = {"exchanges": exchanges, "plans": 2, "registrations": 2}
    assert json.loads(done.stdout) == [expected] * 3

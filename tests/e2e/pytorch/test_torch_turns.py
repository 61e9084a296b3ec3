"""Pool.suspend and resume under FSDP2 and DDP, and jobs that want the same room."""

import contextlib
import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist

import commpool.torch
from harness import MiB
from ranks import run_ranks
from training import ddp_model, new_model, outcome, plain_steps


def take_a_break(pool):
    """Suspends, has rank 0 take the whole pool of 8 MiB, and resumes."""
    before = pool.stats()
    pool.suspend()
    assert pool.stats().reserved_bytes == 0
    dist.barrier()
    if dist.get_rank() == 0:
        with commpool.connect() as session:
            session.claim(8 * MiB)
    dist.barrier()
    pool.resume(timeout=60)
    return before


def training_with_breaks(make):
    stock, model = outcome(make(), lambda model: plain_steps(model, 6)), make()
    history = []
    with commpool.torch.install(model, poison=True, check=True) as pool:

        def train(model):
            take_a_break(pool)
            for loss in plain_steps(model, 6):
                history.append(take_a_break(pool))
                yield loss

        assert outcome(model, train) == stock
    settled, last = history[3], history[-1]
    assert (last.plans, last.plan, last.departures) == (
        settled.plans,
        settled.plan,
        settled.departures,
    )
    assert last.acquires > settled.acquires
    if make is new_model:  # DDP's buckets last, and so need no plan.
        assert last.planned_acquires - settled.planned_acquires == last.acquires - settled.acquires


@pytest.mark.parametrize("make", [new_model, ddp_model])
def test_training_with_a_break_after_each_step_equals_stock_and_keeps_its_plan(start_daemon, make):
    run_ranks(start_daemon("--host-limit", "8MiB"), 2, training_with_breaks, make)


def suspending_with_a_live_tensor():
    pool = commpool.torch.Pool()
    tensor = pool.empty(1234, dtype=torch.uint8).fill_(5)
    if dist.get_rank() == 0:
        del tensor
    with pytest.raises(
        commpool.FailedPrecondition, match=["rank 1", "1234 bytes"][dist.get_rank()]
    ):
        pool.suspend()
    if dist.get_rank() == 1:
        assert tensor.eq(5).all()
        del tensor
    cycle = [pool.empty(8)]
    cycle.append(cycle)
    dist.all_reduce(cycle[0])
    del cycle
    pool.suspend()
    with pytest.raises(commpool.FailedPrecondition, match="suspended"):
        pool.empty(1)


def test_a_live_tensor_on_one_rank_fails_suspend_on_all_and_garbage_does_not(daemon):
    run_ranks(daemon, 2, suspending_with_a_live_tensor)


def resuming_into_a_full_pool(directories):
    os.environ["COMMPOOL_DIR"] = directories[dist.get_rank()]
    stock, model = new_model(), new_model()
    pool, session = commpool.torch.install(model, poison=True), commpool.connect()
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    pool.suspend()
    before = pool.stats()
    for full in range(2):
        dist.barrier()
        with contextlib.ExitStack() as claims:
            if dist.get_rank() == full:  # On one daemon, this leaves room for one rank.
                room = before.suspended_bytes if len(set(directories)) == 1 else 0
                claims.enter_context(session.claim(8 * MiB - room, job="rollout"))
            dist.barrier()
            for timeout, error in (None, commpool.OutOfMemory), (0.2, commpool.Timeout):
                with pytest.raises(error) as raised:
                    pool.resume(timeout)
                messages = [None, None]
                dist.all_gather_object(messages, str(raised.value))
                assert "rollout" in str(messages)
                stats = pool.stats()
                assert (stats.reserved_bytes, stats.suspended_bytes) == (0, before.suspended_bytes)
    pool.resume(timeout=60)
    assert outcome(model, plain_steps) == outcome(stock, plain_steps)
    assert (pool.stats().plans, pool.stats().departures) == (before.plans, before.departures)


@pytest.mark.parametrize("daemons", [1, 2])
def test_a_failed_resume_leaves_every_rank_suspended(start_daemon, daemons):
    daemons = [start_daemon("--host-limit", "8MiB") for _ in range(daemons)]
    run_ranks(daemons[0], 2, resuming_into_a_full_pool, [str(daemons[i].dir) for i in (0, -1)])


def start_again(store):
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)


def training_across_process_groups(make, scratch):
    stock, model = outcome(make(), plain_steps), make()
    pool = commpool.torch.install(model, poison=True, check=True)
    assert outcome(model, plain_steps) == stock
    for life in range(2):
        pool.suspend()
        before = pool.stats()
        start_again(scratch / str(life))
        pool.resume(timeout=60)
        model = make()
        assert commpool.torch.install(model, pool=pool) is pool
        assert outcome(model, plain_steps) == stock
    after = pool.stats()
    assert after.plans == before.plans
    assert (after.departures, after.acquires > before.acquires) == (before.departures, True)
    assert len(after.process_groups) == len(before.process_groups)
    with pytest.raises(commpool.InvalidArgument, match="takes no options: check"):
        commpool.torch.install(make(), pool=pool, check=True)
    pool.close()


@pytest.mark.parametrize("make", [new_model, ddp_model])
def test_a_pool_and_its_plan_outlive_the_process_group(daemon, tmp_path, make):
    run_ranks(daemon, 2, training_across_process_groups, make, tmp_path)
    assert not daemon.leases()


def subgroups_across_process_groups(scratch):
    pair, _ = dist.new_subgroups(2)
    pool = commpool.torch.Pool(pair, check=True)
    pool.reserve(MiB)
    if dist.get_rank() < 2:  # The other pair takes no part.
        pool.suspend()
        pool.resume()
    pool.suspend()
    start_again(scratch / "store")
    with pytest.raises(commpool.FailedPrecondition, match="process_group="):
        pool.resume()
    with pytest.raises(commpool.InvalidArgument, match=r"of 2, but .* of 4"):
        pool.resume(process_group=dist.group.WORLD)
    pair, _ = dist.new_subgroups(2)
    pool.resume(process_group=pair)
    total = pool.empty(1).fill_(dist.get_rank())
    dist.all_reduce(total, group=pair)
    return total.item(), pool.stats().reserved_bytes


def test_a_pool_of_a_subgroup_resumes_on_the_one_that_it_is_given(daemon, tmp_path):
    results = run_ranks(daemon, 4, subgroups_across_process_groups, tmp_path)
    assert results == [(1, MiB), (1, MiB), (5, MiB), (5, MiB)]


def contend(directories, size, way):
    """Ranks 0 and 1 are one job, and 2 and 3 another. Only one fits at a time."""
    rank = dist.get_rank()
    job, _ = dist.new_subgroups(2)
    store = dist.group.WORLD.get_group_store()
    # The second job has its ranks on the daemons the other way round.
    pool = commpool.torch.Pool(job, dir=directories[rank in (1, 2)], job=f"job{rank // 2}")
    if way == "claim":
        size //= 2  # The claim is the other half.
    if way in ("resume", "claim"):
        pool.reserve(size, timeout=60)
        pool.suspend()
    for trial, order in enumerate(itertools.permutations(range(4))):
        dist.barrier()
        if place := order.index(rank):
            store.wait([f"{trial}/{place - 1}"])
            time.sleep(0.005)  # For the one before to get as far as it can.
        store.set(f"{trial}/{place}", "")
        if way == "reserve":
            pool.reserve(size, timeout=60)
        elif way == "resume":
            pool.resume(timeout=60)
        elif way == "claim":
            claim = pool.claim(size, timeout=60)
        tensor = pool.empty(size, dtype=torch.uint8, timeout=60 if way == "empty" else 0)
        assert store.add(f"inside/{rank // 2}", 1) > 0 == store.add(f"inside/{1 - rank // 2}", 0)
        dist.barrier(job)  # As a collective would, this needs both ranks to have their memory.
        store.add(f"inside/{rank // 2}", -1)
        dist.barrier(job)
        del tensor
        pool.suspend() if way in ("resume", "claim") else pool.trim()
        if way == "claim":
            claim.release()


@pytest.mark.parametrize("way", ["reserve", "resume", "claim", "empty"])
@pytest.mark.parametrize("daemons", [1, 2])
def test_two_jobs_never_deadlock_in_any_order_of_arrival(start_daemon, daemons, way):
    size = 3 * MiB * daemons  # On one daemon, a rank of each job would fit.
    daemons = [start_daemon("--host-limit", "8MiB") for _ in range(daemons)]
    run_ranks(daemons[0], 4, contend, [daemons[0].dir, daemons[-1].dir], size, way)

"""Quotas, waiting, claims and the admission of groups, through the Python package."""

import contextlib
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import commpool
from control import Control
from harness import MiB, refused, wait_until
from raw_session import Holder

LONG = 60


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--host-limit", "80MiB")


@pytest.fixture
def control(daemon):
    with Control(daemon) as control:
        yield control


@pytest.fixture
def threads():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def await_waiters(control, count):
    wait_until(lambda: len(control.list("waiters")) == count, timeout=30)


def set_own_quota(control, session, limit):
    with session.claim(1):
        tenant = control.list("leases", pid=os.getpid())[0].tenant
    control.call("SetQuota", "Quota", pool="host", tenant=tenant, limit_bytes=limit)


def step(group, size, **options):
    group.acquire(size, **options).release()
    group.mark_step()


def test_a_trainer_grows_past_a_waiter_after_a_larger_slab_was_refused(daemon, control, session):
    group = session.group("dp")
    for size in [*range(MiB, 2 * MiB, 16384), 56 * MiB]:
        step(group, size)
    with Holder(daemon.client_socket) as other, Holder(daemon.client_socket) as waiter:
        other.lease(16 * MiB)
        waiter.ask(40 * MiB, timeout_ms=LONG * 1000)
        await_waiters(control, 1)
        step(group, 60 * MiB)


GROWTH = {
    "a buffer": lambda group: step(group, 45 * MiB),
    "a buffer, waiting": lambda group: step(group, 45 * MiB, timeout=0.2),
    "a reserve": lambda group: group.reserve(45 * MiB),
    "a reserve, waiting": lambda group: group.reserve(45 * MiB, timeout=0.2),
}


@pytest.mark.parametrize("obstacle", ["quota", "waiter"])
@pytest.mark.parametrize("marks_steps", [True, False])
@pytest.mark.parametrize("name", GROWTH)
def test_growth_that_fails_costs_a_group_no_slab(
    daemon, control, session, name, marks_steps, obstacle
):
    group = session.group("dp")
    group.acquire(40 * MiB).release()
    if marks_steps:
        group.mark_step()
    with Holder(daemon.client_socket) as other, Holder(daemon.client_socket) as waiter:
        if obstacle == "quota":
            set_own_quota(control, session, 32 * MiB)
        else:
            other.lease(38 * MiB)
            waiter.ask(40 * MiB, timeout_ms=LONG * 1000)
            await_waiters(control, 1)
        with pytest.raises((commpool.OutOfMemory, commpool.Timeout), match=r"45.0 MiB on host"):
            GROWTH[name](group)
        assert group.stats().reserved_bytes == 40 * MiB
        step(group, 40 * MiB)


def test_a_new_plan_under_a_lowered_quota_is_paid_for_by_the_old_slabs(control, session):
    group = session.group("dp")
    step(group, 40 * MiB)
    with group.acquire(40 * MiB), group.acquire(MiB):
        set_own_quota(control, session, 32 * MiB)
    group.mark_step()
    assert group.stats().reserved_bytes == 41 * MiB
    step(group, 40 * MiB)


def test_two_groups_that_wait_to_grow_take_turns(daemon, control, session, threads):
    def grow(group):
        with group:
            group.acquire(60 * MiB, timeout=LONG)

    with commpool.connect(daemon.dir) as other:
        groups = [each.group("dp") for each in (session, other)]
        for group in groups:
            group.acquire(30 * MiB).release()
        first = threads.submit(grow, groups[0])
        await_waiters(control, 1)
        grow(groups[1])
        first.result()


def test_the_line_keeps_its_order_through_restarts(daemon, control, threads):
    sizes = [70, 65, 20, 75, 25]
    with contextlib.ExitStack() as stack:
        holder, *others = (stack.enter_context(commpool.connect(daemon.dir)) for _ in range(6))
        claims = [holder.claim(45 * MiB)]
        granted = []

        def take_turn(session, size):
            with session.claim(size * MiB, timeout=LONG):
                granted.append(size)

        turns = []
        for session, size in zip(others, sizes, strict=True):
            turns.append(threads.submit(take_turn, session, size))
            await_waiters(control, len(turns))
        for how in (signal.SIGKILL, signal.SIGTERM):
            daemon.end(how)
            daemon.start()
            with Control(daemon) as again:
                await_waiters(again, len(sizes))
        claims.pop().release()
        for turn in turns:
            turn.result()
    assert granted == sizes


def test_a_claim_lasts_until_it_is_released_though_nothing_refers_to_it(daemon, session):
    session.claim(70 * MiB, job="rollout")
    with pytest.raises(commpool.Timeout, match=rf"job rollout \(pid {os.getpid()}, 70.0 MiB\)"):
        session.claim(20 * MiB, timeout=0.05)
    session.close()
    assert daemon.pool()["leased_bytes"] == 0


def test_a_drained_pool_lets_its_holders_go_on_until_they_are_revoked(daemon, session):
    group = session.group("dp")
    held = group.acquire(MiB)
    claim = session.claim(MiB)
    daemon.grpcurl("DrainPool", {"pool": "host"})
    with Holder(daemon.client_socket) as newcomer, refused("UNAVAILABLE", "draining host"):
        newcomer.lease(MiB)
    group.acquire(4 * MiB).release()
    assert not held.revoked

    daemon.grpcurl("DrainPool", {"pool": "host", "revoke": True})
    wait_until(lambda: held.revoked and claim.revoked)
    with pytest.raises(commpool.Unavailable, match="draining host"):
        group.acquire(8 * MiB)
    daemon.grpcurl("UndrainPool", {"pool": "host"})
    group.acquire(8 * MiB)


class Meeting:
    """An exchange between threads."""

    def __init__(self, size):
        self._barrier = threading.Barrier(size)
        self._votes = [None] * size

    def exchange(self, rank, before=lambda: None):
        def call(_round, mine, timeout):
            self._votes[rank] = mine
            self._barrier.wait(timeout)
            votes = list(self._votes)
            self._barrier.wait(timeout)
            before()
            return votes

        return call


def reserve(group, size):
    group.reserve(size, timeout=LONG)
    return group.trim


def first_acquire(group, size):
    group.acquire(size, timeout=LONG).release()
    return group.trim


def claim(group, size):
    return group.claim(size, LONG).release


def claim_and_resume(group, size):
    """Both jobs' claims would fit together, and leave no room for either's slabs."""
    if not group.stats().suspended_bytes:
        group.reserve(size // 3, timeout=LONG)
        group.suspend()
    held = group.claim(size * 2 // 3, LONG)
    assert group.stats().reserved_bytes == size // 3
    return lambda: (group.suspend(), held.release())


@pytest.mark.parametrize("take", [reserve, first_acquire, claim, claim_and_resume])
@pytest.mark.parametrize("nodes", [1, 2, 3])
def test_jobs_that_each_need_most_of_the_pools_never_deadlock(start_daemon, threads, nodes, take):
    """Each job has two ranks on each node, in its own order of nodes, and each rank is delayed at
    random before each call to its daemon."""
    daemons = [start_daemon("--host-limit", "8MiB") for _ in range(nodes)]
    size = 2 * nodes

    def rank_main(job, rank, meeting, together):
        dice = random.Random(100 * job + rank)
        exchange = meeting.exchange(rank, lambda: threading.Event().wait(dice.random() / 200))
        with commpool.connect(daemons[(rank + job) % nodes].dir) as session:
            group = session.group("dp", rank=rank, size=size, job=str(job), exchange=exchange)
            for _ in range(15):
                give_back = take(group, 3 * MiB)
                together.wait(LONG)  # As in a collective: no rank lets go until all have theirs.
                give_back()

    jobs = [(job, Meeting(size), threading.Barrier(size)) for job in range(2)]
    ranks = [threads.submit(rank_main, j, rank, *ways) for j, *ways in jobs for rank in range(size)]
    for rank in ranks:
        rank.result()


def test_a_group_waits_at_one_daemon_holding_room_only_at_those_before_it(start_daemon, threads):
    """With each daemon full in turn, exactly one of the two orders finds the other one held."""
    daemons = [start_daemon("--host-limit", "8MiB") for _ in range(2)]
    held_elsewhere = []
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(commpool.connect(daemon.dir)) for daemon in daemons]
        controls = [stack.enter_context(Control(daemon)) for daemon in daemons]

        def rank_main(rank, meeting):
            options = {"rank": rank, "size": 2, "exchange": meeting.exchange(rank)}
            with sessions[rank].group("dp", **options) as group:
                group.reserve(6 * MiB, timeout=LONG)

        for full in range(2):
            with sessions[full].claim(8 * MiB):
                meeting = Meeting(2)
                ranks = [threads.submit(rank_main, rank, meeting) for rank in range(2)]
                await_waiters(controls[full], 1)
                held_elsewhere.append(daemons[1 - full].pool()["leased_bytes"])
            for rank in ranks:
                rank.result()
    assert sorted(held_elsewhere) == [0, 6 * MiB]


def test_a_group_that_holds_slabs_waits_for_a_claim_which_ends_with_the_session(
    daemon, control, session, threads
):
    meeting = Meeting(2)

    def open_rank(rank):
        options = {"rank": rank, "size": 2, "job": "trainer", "exchange": meeting.exchange(rank)}
        group = session.group("dp", **options)
        group.reserve(MiB)
        return group

    groups = list(threads.map(open_rank, range(2)))
    with session.claim(50 * MiB):
        claims = [threads.submit(group.claim, 20 * MiB, LONG) for group in groups]
        await_waiters(control, 2)
        assert daemon.pool()["leased_bytes"] == 52 * MiB
    assert not any(claim.result().revoked for claim in claims)
    leases = control.list("leases", kind="LEASE_KIND_CLAIM")
    assert sorted((lease.job, lease.group, lease.rank) for lease in leases) == [
        ("trainer", "dp", rank) for rank in range(2)
    ]
    session.close()
    assert daemon.pool()["leased_bytes"] == 0


def test_one_rank_that_claims_while_another_resumes_is_a_mismatch(session, threads):
    meeting = Meeting(2)

    def rank_main(rank):
        group = session.group("dp", rank=rank, size=2, exchange=meeting.exchange(rank))
        group.suspend()
        with pytest.raises(commpool.RankMismatch, match="rank 1 is claiming room"):
            group.claim(MiB, LONG) if rank else group.resume(LONG)

    list(threads.map(rank_main, range(2)))


def test_ranks_wait_together_again_after_one_has_timed_out_alone(session, threads):
    first, second = Meeting(2), Meeting(2)

    def rank_main(rank):
        def exchange(round, mine, timeout):
            return first.exchange(rank)(round, mine, timeout) if round == 0 else [mine, None]

        with session.group("dp", rank=rank, size=2, check=True, exchange=exchange) as group:
            if rank == 0:
                with pytest.raises(commpool.Timeout):
                    group.mark_step()
            group.rebind(second.exchange(rank))
            group.claim(MiB, LONG).release()
            for _ in range(3):
                step(group, MiB)

    list(threads.map(rank_main, range(2)))


def test_a_dry_run_cannot_claim():
    with pytest.raises(commpool.Unsupported, match="dry run"):
        commpool.dry_run().claim(MiB)


def test_ranks_that_could_never_fit_together_fail_at_once(daemon, session, threads):
    meeting = Meeting(2)

    def rank_main(rank):
        group = session.group("dp", rank=rank, size=2, exchange=meeting.exchange(rank))
        with pytest.raises(commpool.OutOfMemory, match=r"need 100.0 MiB of host together"):
            group.reserve(50 * MiB, timeout=3600)

    list(threads.map(rank_main, range(2)))
    assert daemon.pool()["leased_bytes"] == 0

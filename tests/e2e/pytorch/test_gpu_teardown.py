"""Every order of abort, timeout, destroy, close, garbage collection and exit is safe.

The simulated driver fails a test that calls a communicator after its end, destroys one that has
registrations, or unmaps memory under queued work.
"""

import contextlib
import gc
import itertools
import json
import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from simulated_gpu import count

import commpool.torch
from commpool.torch._core import communicators
from harness import COMMPOOLCTL, run, wait_until
from ranks import context, device, join, run_ranks
from training import batches, new_model, plain_steps

pytestmark = pytest.mark.oldest


def used_pool(**options):
    """One whose slab is registered, and has been through collectives that have ended."""
    pool = commpool.torch.Pool(**options)
    for _ in range(2):
        tensor = pool.empty(1024).fill_(1)
        dist.all_reduce(tensor)
        assert tensor.tolist() == [2] * 1024
        del tensor
        pool.mark_step()
    assert pool.stats().registered_bytes > 0
    dist.barrier()
    return pool


def leave_by_exception(pools):
    with contextlib.suppress(KeyError), pools[0]:
        raise KeyError


def collect(pools):
    pools.clear()
    gc.collect()


def refused(call):
    def act(pools):
        with pytest.raises(commpool.FailedPrecondition, match="so the pool is closed"):
            call(pools[0])

    return act


# What a script may do to its pool and to its process group.
POOL = {
    "close": lambda pools: pools[0].close(),
    "uninstall": lambda pools: pools[0].uninstall(),
    "exception": leave_by_exception,
    "collect": collect,
}
GROUP = {
    "destroy": lambda _: dist.destroy_process_group(),
    "abort": lambda _: dist.group.WORLD.abort(),
    "abort_all": lambda _: dist.distributed_c10d._abort_process_group(),
    "abort_backend": lambda _: dist.group.WORLD._get_backend(device()).abort(),
}
AFTER_THE_GROUP = {
    "mark_step": refused(commpool.torch.Pool.mark_step),
    "trim": refused(commpool.torch.Pool.trim),
    "reserve": refused(lambda pool: pool.reserve(4096)),
}
ACTS = POOL | GROUP | AFTER_THE_GROUP
ORDERS = [
    *itertools.product(POOL, GROUP),
    *itertools.product(GROUP, [*POOL, *AFTER_THE_GROUP]),
]


def in_every_order(registration):
    """Each has a process group of its own. Returns those that left a lease."""
    warnings.filterwarnings("error", "commpool")
    leaky = []
    for order in ORDERS:
        join()
        pools = [used_pool(registration=registration)]
        for act in order:
            ACTS[act](pools)
        collect(pools)
        if dist.is_initialized():
            dist.destroy_process_group()
        if own_leases():
            leaky.append(order)
    return leaky


def own_leases():
    leases = json.loads(run(COMMPOOLCTL, "leases", "--json").stdout)["leases"]
    return [x for x in leases if any(holder["pid"] == os.getpid() for holder in x["holders"])]


@pytest.mark.parametrize("registration", ["local", "symmetric"])
def test_a_pool_and_its_group_may_end_in_any_order(start_gpus, registration):
    gpus = start_gpus(COMMPOOL_SIM_NCCL_VERSION=23007)
    assert run_ranks(gpus, 2, in_every_order, registration, joined=False) == [[], []]
    wait_until(lambda: not gpus.leases())


def closing_after_an_abort():
    join()
    pool = used_pool()
    GROUP["abort_backend"](None)
    pool.close()
    return count("ncclCommDeregister")


def test_nothing_is_deregistered_after_an_abort(gpus):
    assert run_ranks(gpus, 2, closing_after_an_abort, joined=False) == [0, 0]


def timing_out():
    join(seconds=2)
    pool = used_pool()
    backend = dist.group.WORLD._get_backend(device())
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1, device=device()), async_op=True)
        wait_until(lambda: backend.get_error().name != "SUCCESS", 60)
        assert "has failed" in pool.report()
        pool.close()
        backend.abort()
    return count("ncclCommDeregister")


def test_a_pool_may_be_closed_after_a_collective_has_timed_out(start_gpus):
    gpus = start_gpus(TORCH_NCCL_ASYNC_ERROR_HANDLING=2, TORCH_NCCL_DUMP_ON_TIMEOUT=0)
    assert run_ranks(gpus, 2, timing_out, joined=False) == [0, 0]


def aborting_while_the_ranks_meet():
    join()
    pool, backend = used_pool(timeout=2), dist.group.WORLD._get_backend(device())
    leave = commpool.torch._core.exchange.StoreExchange._leave
    commpool.torch._core.exchange.StoreExchange._leave = lambda *a: [leave(*a), backend.abort()][0]
    with pytest.raises(commpool.Error) as raised:
        pool.trim()
    assert "failed while the ranks were synchronizing" in str(raised.value.__cause__)
    pool.close()
    return count("ncclCommDeregister")


def test_a_communicator_that_is_aborted_while_the_ranks_meet_is_not_called(gpus):
    assert run_ranks(gpus, 2, aborting_while_the_ranks_meet, joined=False) == [0, 0]


def resuming_after_an_abort():
    join()
    pool = used_pool()
    dist.group.WORLD.abort()
    pool.suspend()
    dist.destroy_process_group()
    join()
    pool.resume()
    dist.all_reduce(pool.empty(1024).fill_(1))
    torch.cuda.synchronize()
    return count("registered_collectives"), pool.stats().communicators


def test_a_pool_moves_from_an_aborted_group_to_a_new_one(gpus):
    assert run_ranks(gpus, 2, resuming_after_an_abort, joined=False) == [(2, 1)] * 2


def reconfiguring():
    join(enable_reconfigure=True)
    store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()

    def reconfigure(uuid):
        store.set(f"handle/{uuid}/{rank}", dist._get_reconfigure_handle())
        dist._reconfigure(uuid, [store.get(f"handle/{uuid}/{r}").decode() for r in (0, 1)]).wait()

    reconfigure(1)
    pool = used_pool()
    reconfigure(2)
    pool.mark_step()
    before = count("registered_collectives")
    for _ in range(2):
        dist.all_reduce(pool.empty(1024).fill_(1))
        pool.mark_step()
    pool.close()
    return count("registered_collectives") - before


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="not in this torch")
def test_a_pool_registers_with_the_communicator_that_replaces_its_own(gpus):
    assert run_ranks(gpus, 2, reconfiguring, joined=False) == [2, 2]


def destroying_behind_its_back():
    join()
    communicators.Communicator._deregister = lambda _: None
    with used_pool():
        dist.destroy_process_group()


def test_a_destroy_with_registrations_left_would_be_caught(gpus):
    run_ranks(gpus, 2, destroying_behind_its_back, joined=False)
    assert "still has a registration that was used" in gpus.take_violations()


def destroying_in_an_exception(aborted):
    join()
    communicators._TIMEOUT = 0.2
    used_pool()
    if dist.get_rank() == 1:
        dist.group.WORLD.abort()
        return aborted.set()
    try:
        raise Overflow
    except Overflow:
        aborted.wait()
        with pytest.warns(RuntimeWarning, match="not every rank came"):
            dist.destroy_process_group()
    assert count("ncclCommDeregister") == 0


def test_a_rank_that_has_raised_does_not_wait_long_for_a_peer_that_failed(gpus):
    run_ranks(gpus, 2, destroying_in_an_exception, context().Event(), joined=False)


def destroying_late():
    join()
    communicators._TIMEOUT = 0.2
    pool = used_pool()
    time.sleep(1.5 * dist.get_rank())  # As a rank does that saves the model first.
    dist.destroy_process_group()
    pool.close()
    return count("ncclCommDeregister")


def test_a_rank_may_destroy_its_group_long_after_the_others(gpus):
    assert run_ranks(gpus, 2, destroying_late, joined=False) == [1, 1]


class Overflow(Exception):
    pass


def fail(*_):
    raise Overflow


def dropping_with_collectives_queued(make, then):
    """An exception in the backward pass leaves a prefetch under way."""
    model = make()
    pool = commpool.torch.install(model, poison=True)
    list(plain_steps(model, 3))
    tokens = next(batches())
    blocks = model.blocks
    with blocks[1].up.register_full_backward_hook(fail), pytest.raises(Overflow):
        model(tokens).backward()
    assert pool.stats().live_buffers > 0
    assert count("queued") > 0
    if then == "abandon":
        leave_by_exception([pool])
    pool._core.unhook()
    del model, blocks
    # Autograd's thread lets go of the failed pass a moment after it has raised.
    wait_until(lambda: gc.collect() >= 0 and pool.stats().live_buffers == 0)
    if then == "reuse":
        sevens = pool.empty(pool.stats().planned_bytes // 4).fill_(7)
        torch.cuda.current_stream().synchronize()
        torch.cuda.synchronize()
        assert set(sevens.tolist()) == {7}
    elif then != "abandon":
        getattr(pool, then)()


def gathering_on_the_backends_stream():
    model = new_model()
    model._set_unshard_async_op(True)
    return model


@pytest.mark.parametrize("then", ["abandon", "reuse", "trim"])
@pytest.mark.parametrize("make", [new_model, gathering_on_the_backends_stream])
def test_a_dropped_models_memory_waits_for_its_collectives(start_gpus, make, then):
    run_ranks(start_gpus(COMMPOOL_SIM_SEED=0), 2, dropping_with_collectives_queued, make, then)


def dropping_with_only_a_gather_queued():
    """No reduction follows it, so nothing but the gather's own stream can order the trim."""
    model = new_model()
    pool = commpool.torch.install(model)
    first, second = model.blocks[:2]
    first.set_modules_to_forward_prefetch([second])
    with torch.no_grad(), first.up.register_forward_hook(fail), pytest.raises(Overflow):
        model(next(batches()))
    assert pool.stats().live_buffers > 0
    assert count("queued") > 0
    pool._core.unhook()
    del model, first, second
    gc.collect()
    pool.trim()
    assert pool.stats().reserved_bytes == 0


def test_a_dropped_models_memory_waits_for_a_gather_that_it_never_used(start_gpus):
    run_ranks(start_gpus(COMMPOOL_SIM_SEED=0), 2, dropping_with_only_a_gather_queued)


def held_and_charged(meet):
    """The MiB of this rank's GPU that torch does not account for, and that the daemon does."""
    meet()
    free, total = torch.cuda.mem_get_info()
    pool = json.loads(run(COMMPOOLCTL, "status", "--json").stdout)["pools"][1 + device().index]
    meet()
    return (total - free - torch.cuda.memory_reserved()) >> 20, pool["leased_bytes"] >> 20


def abandoning(registration, barrier):
    join()
    meet = barrier.wait
    leave_by_exception([used_pool(registration=registration)])
    abandoned = held_and_charged(meet)
    dist.distributed_c10d._abort_process_group()
    return abandoned, held_and_charged(meet)


@pytest.mark.parametrize("registration", ["local", "symmetric"])
@pytest.mark.parametrize(("version", "left"), [(22902, 2), (22907, 0)])
def test_an_abandoned_slab_is_charged_for_as_long_as_nccl_holds_it(
    start_gpus, registration, version, left
):
    gpus = start_gpus("--warm-for=0", COMMPOOL_SIM_NCCL_VERSION=version)
    barrier = context().Barrier(2)
    assert (
        run_ranks(gpus, 2, abandoning, registration, barrier, joined=False)
        == [((2, 2), (left, left))] * 2
    )
    wait_until(lambda: not gpus.leases())

"""Scripts that finish on stock PyTorch finish with commpool, with the same results."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commpool.torch
from ranks import run_ranks
from training import batches, bits, ddp_model, new_model, outcome, plain_steps


def gradients(model):
    return [bits(p.grad.to_dense() if p.grad.is_sparse else p.grad) for p in model.parameters()]


# Each script is given `install`, which may do nothing, and returns what must not differ.


def joining(install, divide_by_initial_world_size=False):
    install(model := ddp_model())
    list(plain_steps(model, 2))
    with model.join(divide_by_initial_world_size=divide_by_initial_world_size):
        list(plain_steps(model, 1 + 2 * (dist.get_rank() > 0)))
    return outcome(model, plain_steps)


def joining_over_all_ranks(install):
    return joining(install, divide_by_initial_world_size=True)


def evaluating_on_one_rank(install):
    install(model := ddp_model())
    list(plain_steps(model, 1))
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(next(batches()))
    dist.barrier()
    return outcome(model, plain_steps)


def finalizing_by_hand(install):
    install(model := ddp_model())
    model.require_manual_backward_finalization = True
    results = []
    for _, tokens in zip(range(4), batches(), strict=False):
        model.zero_grad()
        model(tokens).backward()
        model.finalize_backward()
        results.append(gradients(model))
    return results


def copying_in_batches(install):
    install(model := ddp_model(batched_grad_copy=True))
    return outcome(model, plain_steps)


def sparse_gradients(install):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Embedding(50, 8, sparse=True), nn.Linear(8, 2))
    install(model := DistributedDataParallel(layers))
    for step in range(3):
        model.zero_grad()
        model(torch.tensor([dist.get_rank(), 7 + step])).sum().backward()
    return gradients(model)


def saving_and_copying(install):
    install(model := ddp_model())
    list(plain_steps(model, 2))
    model.zero_grad()
    torch.save(model, file := io.BytesIO())
    assert b"commpool.torch" not in file.getvalue()
    return outcome(copy.deepcopy(model), plain_steps), outcome(model, plain_steps)


def compiling_the_wrapper(install):
    model = ddp_model()
    install(torch.compile(model, backend="eager"))
    return outcome(model, plain_steps)


def generating_unevenly(install):
    install(model := new_model(reshard_after_forward=False))
    losses = []
    for loss in plain_steps(model, 3):
        with torch.no_grad():
            losses += [loss, *(model(next(batches())) for _ in range(2 + dist.get_rank()))]
    return list(map(bits, losses))


def needs(name):
    there = name in DistributedDataParallel.__init__.__code__.co_varnames
    return pytest.mark.skipif(not there and not hasattr(DistributedDataParallel, name), reason=name)


ANYWHERE = [
    joining,
    joining_over_all_ranks,
    evaluating_on_one_rank,
    pytest.param(finalizing_by_hand, marks=needs("finalize_backward")),
    pytest.param(copying_in_batches, marks=needs("batched_grad_copy")),
    saving_and_copying,
    compiling_the_wrapper,
    generating_unevenly,
]


def with_and_without(script):
    # On the host, `check` is what makes the ranks meet as registration does on a GPU.
    install = functools.partial(commpool.torch.install, poison=True, check=True, timeout=20)
    return script(install) == script(lambda model: None)


@pytest.mark.parametrize("script", [*ANYWHERE, sparse_gradients])
def test_on_three_ranks_of_gloo(daemon, script):
    assert run_ranks(daemon, 3, with_and_without, script) == [True] * 3


@pytest.mark.parametrize("script", ANYWHERE)
def test_on_two_simulated_gpus(gpus, script):
    assert run_ranks(gpus, 2, with_and_without, script) == [True] * 2


def report_after_joining():
    pools = []
    joining(lambda model: pools.append(commpool.torch.install(model)))
    return pools[0].report()


@pytest.mark.oldest
def test_the_report_says_what_was_left_to_stock_ddp(gpus):
    assert "all-reduce: no: under join()" in run_ranks(gpus, 2, report_after_joining)[0]


def calling_a_frozen_model():
    model = new_model(reshard_after_forward=True).requires_grad_(False)
    pool, tokens = commpool.torch.install(model), next(batches())
    return [[model(tokens), pool.stats()][1] for _ in range(4)]


def test_a_frozen_model_settles_without_no_grad(daemon):
    first, *_, last = run_ranks(daemon, 2, calling_a_frozen_model)[0]
    assert (last.steps, last.daemon_calls) == (4, first.daemon_calls)
    assert last.planned_acquires == 3 * first.acquires


def on_the_fake_backend():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model = new_model()
    with pytest.raises(commpool.Unsupported, match="fake backend"):
        commpool.torch.install(model)
    model(next(batches())).backward()


def test_the_fake_backend_is_refused_by_name_and_the_model_left_as_it_was(daemon):
    run_ranks(daemon, 1, on_the_fake_backend, joined=False)


@pytest.mark.parametrize("size", [None, 4])
def test_an_estimate_leaves_no_tensor_without_data_in_a_models_caches(size):
    @functools.lru_cache(size)
    def positions(length):
        return {"of": (torch.arange(length),)}

    class Positional(nn.Linear):
        def forward(self, x):
            return super().forward(x) + positions(4)["of"][0]

    model, x = nn.Sequential(Positional(4, 4)), torch.ones(4)
    commpool.torch.estimate(model, x, world_size=2)
    assert type(model(x)) is torch.Tensor

"""Gathering inside one pool tensor, and the pool under torch.compile."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import commpool.torch
from commpool.torch import _internals, all_gather_in_place
from harness import wait_until
from loops import settles
from ranks import run_ranks
from training import BUFFERS_IN_A_STEP, bits, new_model, plain_steps

functional = torch.ops._c10d_functional
ROWS, WIDTH = 2 * 16, 64
WHOLE = ROWS * WIDTH * 4


def part_of(rank):
    return torch.randn(ROWS // 2, WIDTH, generator=torch.Generator().manual_seed(rank))


def my_part(whole):
    return whole.chunk(2)[dist.get_rank()]


def half_filled(pool):
    whole = pool.empty(ROWS, WIDTH)
    my_part(whole).copy_(part_of(dist.get_rank()))
    return whole


def stock_gather():
    whole = torch.empty(ROWS, WIDTH)
    dist.all_gather(list(whole.chunk(2)), part_of(dist.get_rank()))
    return whole


def gather_out(whole):
    name = dist.group.WORLD.group_name
    pending = functional.all_gather_into_tensor_out(my_part(whole), 2, name, out=whole)
    return functional.wait_tensor(pending)


def allocated_by(function, *arguments):
    """Returns the function's result, and the bytes that it took from torch's allocator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function(*arguments)
    events = profiler.profiler.kineto_results.events()
    return result, sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


def staged_by_gloo():
    """Gloo copies through a temporary whatever its operands are."""
    whole = torch.zeros(ROWS, WIDTH)
    return allocated_by(_internals.fsdp.stock_all_gather, whole, my_part(whole), dist.group.WORLD)[
        1
    ]


class Operands(TorchDispatchMode):
    """Notes the addresses of each gather's output and input."""

    def __init__(self):
        super().__init__()
        self.addresses = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is functional.all_gather_into_tensor_out.default:
            self.addresses.append((kwargs["out"].data_ptr(), args[0].data_ptr()))
        return operator(*args, **kwargs or {})


def gathering_with_the_out_variant():
    with commpool.torch.Pool(poison=True, check=True) as pool:
        whole = half_filled(pool)
        with Operands() as operands:
            result, allocated = allocated_by(gather_out, whole)
        assert operands.addresses == [(whole.data_ptr(), my_part(whole).data_ptr())]
        assert result.data_ptr() == whole.data_ptr()
        assert allocated == staged_by_gloo()
        assert bits(result) == bits(stock_gather())
        assert (pool.stats().acquires, pool.stats().peak_live_bytes) == (1, WHOLE)
        del whole, result
        # Gloo's thread may hold the last reference for a moment. all_gather_in_place avoids that.
        wait_until(lambda: pool.stats().live_bytes == 0)


@pytest.mark.oldest
def test_the_out_variant_gathers_inside_one_pool_tensor(daemon):
    run_ranks(daemon, 2, gathering_with_the_out_variant)


def tracing_the_out_variant():
    compiled = torch.compile(gather_out, backend="aot_eager")
    try:
        compiled(torch.zeros(ROWS, WIDTH))
    except torch._dynamo.exc.BackendCompilerFailed:
        return False
    with commpool.torch.Pool(poison=True) as pool:
        whole = half_filled(pool)
        compiled(whole)
        assert bits(whole) == bits(stock_gather())
    return True


def test_a_traced_out_variant_still_leaves_its_result_in_the_pool_tensor(daemon):
    if not any(run_ranks(daemon, 2, tracing_the_out_variant)):
        pytest.skip("this torch cannot trace the operator on any tensor")


def gather_and_multiply(whole, weights):
    all_gather_in_place(whole)
    return whole @ weights


def gathering_in_place(compiled, cache):
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
    operands, gather = [], _internals.groups.all_gather_out

    def watched(output, shard, *rest):
        operands.append((output.data_ptr(), shard.data_ptr()))
        gather(output, shard, *rest)

    _internals.groups.all_gather_out = watched
    function = gather_and_multiply
    if compiled:  # Probing for vector instructions would take most of the test's time.
        options = {"cpp.vec_isa_ok": False}
        function = torch.compile(function, backend="inductor", fullgraph=True, options=options)
    weights, stock = torch.ones(WIDTH, 2), stock_gather()
    with commpool.torch.Pool(poison=True, check=True) as pool:
        function(half_filled(pool), weights)
        whole = half_filled(pool)
        product, allocated = allocated_by(function, whole, weights)
        assert operands[1:] == [(whole.data_ptr(), my_part(whole).data_ptr())]
        assert allocated - staged_by_gloo() <= product.nbytes < WHOLE // 2
        assert (bits(whole), bits(product)) == (bits(stock), bits(stock @ weights))
        del whole
    with commpool.torch.Pool(poison=True) as pool:
        for _ in range(200):
            function(half_filled(pool), weights)
            assert pool.stats().live_bytes == 0
            pool.mark_step()
        assert (pool.stats().planned_bytes, pool.stats().departures) == (WHOLE, 0)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "inductor"])
def test_gathering_in_place_takes_no_second_buffer_and_releases_at_once(daemon, compiled, tmp_path):
    run_ranks(daemon, 2, gathering_in_place, compiled, str(tmp_path))


def unusual_tensors():
    for tensor in (torch.empty(3), torch.empty(4, 2).t()):
        with pytest.raises(commpool.InvalidArgument, match="cannot gather 2 equal parts"):
            all_gather_in_place(tensor)
    all_gather_in_place(torch.empty(0))
    with commpool.torch.Pool() as pool:
        tensor = pool.empty(6, dtype=torch.int64).fill_(dist.get_rank() + 1)
        all_gather_in_place(tensor[1:5], dist.new_group([0, 1]))
        return tensor.tolist()


def test_gathering_in_place_takes_a_slice_and_refuses_what_does_not_divide(daemon):
    assert run_ranks(daemon, 2, unusual_tensors) == [[1, 1, 1, 2, 2, 1], [2, 1, 1, 2, 2, 2]]


def training_compiled(whole_model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def train(model):
        if whole_model:
            return plain_steps(torch.compile(model, backend=backend))
        for block in model.blocks:
            block.compile(backend=backend)
        return plain_steps(model)

    stats = settles(train, new_model)
    assert graphs
    return stats


@pytest.mark.parametrize("whole_model", [False, True], ids=["each_block", "whole_model"])
def test_a_compiled_model_trains_as_stock(daemon, whole_model):
    for stats in run_ranks(daemon, 2, training_compiled, whole_model):
        assert (stats.steps, stats.plans, len(stats.plan)) == (4, 1, BUFFERS_IN_A_STEP)

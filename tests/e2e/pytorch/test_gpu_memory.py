"""A pool beside torch's own allocator on a GPU that fills up, and inside CUDA graphs."""

import contextlib
import importlib
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from simulated_gpu import count

import commpool.torch
from commpool.torch._core import baselines
from commpool.trace import Trace
from harness import REPO, GiB, MiB
from loops import in_pieces
from ranks import device, run_ranks
from training import batches, bits, ddp_model, new_model

pytestmark = pytest.mark.oldest

GPU = 256 * MiB


def beside_a_cache(keep):
    ballast = [torch.empty(200 * MiB, dtype=torch.uint8, device=device())]
    if not keep:
        ballast.clear()
    with commpool.torch.Pool() as pool:
        try:
            pool.empty(100 * MiB, dtype=torch.uint8)
        except torch.OutOfMemoryError as error:
            return isinstance(error, commpool.OutOfMemory), str(error)
        pool.mark_step()
    return torch.cuda.memory_reserved()


def test_torchs_cache_is_emptied_to_make_room_for_a_slab(start_gpus):
    assert run_ranks(start_gpus(COMMPOOL_SIM_GPU_BYTES=GPU), 2, beside_a_cache, False) == [0, 0]


def test_a_full_gpu_raises_what_torch_would(start_gpus):
    for is_ours, words in run_ranks(
        start_gpus(COMMPOOL_SIM_GPU_BYTES=GPU), 2, beside_a_cache, True
    ):
        assert is_ours
        assert words.startswith("CUDA out of memory. ")


def reserving_beside_one_ranks_cache(size):
    if dist.get_rank() == 1:
        torch.empty(200 * MiB, dtype=torch.uint8, device=device())
    with commpool.torch.Pool() as pool:
        try:
            pool.reserve(size)
        except torch.OutOfMemoryError:
            return "refused", torch.cuda.memory_reserved() >= 200 * MiB
        return "reserved", torch.cuda.memory_reserved() >= 200 * MiB


@pytest.mark.parametrize("reexport", ["allow", "refuse"])
def test_ranks_stay_in_step_when_only_one_must_empty_its_cache(start_gpus, reexport):
    gpus = start_gpus(COMMPOOL_SIM_GPU_BYTES=GPU, COMMPOOL_SIM_REEXPORT=reexport)
    outcomes = run_ranks(gpus, 2, reserving_beside_one_ranks_cache, 100 * MiB)
    assert outcomes == [("reserved", False)] * 2


def test_the_pools_own_limit_leaves_the_cache_alone(start_gpus):
    outcomes = run_ranks(start_gpus("--gpu-limit=8MiB"), 2, reserving_beside_one_ranks_cache, GPU)
    assert outcomes == [("refused", False), ("refused", True)]


def capturing_a_step(make, registration):
    side = torch.cuda.Stream()
    torch.cuda.set_stream(side)
    model, data = make(), batches()
    pool = commpool.torch.install(model, registration=registration, poison=True)
    tokens, samples = next(data), [next(data), next(data)]

    def step():
        model.zero_grad()
        model(tokens).backward()

    def gradients():
        return [bits(parameter.grad) for parameter in model.parameters()]

    for _ in range(11 if make is ddp_model else 1):  # DDP times its first ten steps.
        step()
    eager = []
    for sample in samples:
        tokens.copy_(sample)
        step()
        eager.append(gradients())
    torch.cuda.synchronize()
    before, graph = pool.stats(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    captured = pool.stats()
    assert captured.acquires > before.acquires or make is ddp_model
    assert captured.reserved_bytes == before.reserved_bytes

    bystander = pool.empty(1000).fill_(7)
    for sample, expected in zip(samples, eager, strict=True):
        tokens.copy_(sample)
        graph.replay()
        assert gradients() == expected
    assert set(bystander.tolist()) == {7}

    del bystander
    if before.live_buffers:  # DDP's buckets, whose addresses the graph has.
        with pytest.raises(commpool.FailedPrecondition):
            pool.suspend()
    del graph
    pool.unpin()
    assert pool.stats().live_buffers == before.live_buffers
    step()
    assert gradients() == eager[-1]
    pool.close()
    return count("leaked_handles"), pool.stats().reserved_bytes


def split_model():
    SPLITTING.enter_context(in_pieces())
    return new_model()


SPLITTING = contextlib.ExitStack()


@pytest.mark.parametrize(
    ("make", "registration"),
    [(new_model, "local"), (new_model, "symmetric"), (split_model, "none"), (ddp_model, "local")],
)
def test_a_captured_step_runs_in_the_eager_steps_slab(start_gpus, make, registration):
    gpus = start_gpus(COMMPOOL_SIM_REEXPORT="refuse", TORCH_NCCL_ASYNC_ERROR_HANDLING=0)
    assert run_ranks(gpus, 2, capturing_a_step, make, registration) == [(0, 0)] * 2


def capturing_with_no_plan():
    pool = commpool.torch.Pool()
    dist.all_reduce(pool.empty(1024).fill_(1))
    torch.cuda.synchronize()
    with (
        warnings.catch_warnings(record=True, action="always") as warned,
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        dist.all_reduce(pool.empty(1024).fill_(1))
    return count("leaked_handles") > 0, any("NCCL_GRAPH_REGISTER" in str(w.message) for w in warned)


@pytest.mark.parametrize("registers", [0, 1])
def test_a_capture_that_would_make_nccl_keep_a_slab_gets_a_warning(start_gpus, registers):
    gpus = start_gpus(NCCL_GRAPH_REGISTER=registers)
    assert run_ranks(gpus, 2, capturing_with_no_plan) == [(bool(registers), bool(registers))] * 2


def by_the_model_and_by_torch(paths):
    sys.path.append(str(REPO / "tests/bench"))
    traces = map(Trace.read, paths)
    modelled = [(baselines.mem_pool_bytes(t), baselines.stock_bytes(t)) for t in traces]
    return modelled, importlib.import_module("allocator").reserved_by_torch(paths)


def test_the_model_that_reports_and_estimates_use_equals_torchs_allocator(start_gpus):
    gpus = start_gpus(COMMPOOL_SIM_GPU_BYTES=80 * GiB, COMMPOOL_SIM_MULTICAST=1)
    paths = sorted((REPO / "tests/traces").glob("*.csv"))
    ((modelled, real),) = run_ranks(gpus, 1, by_the_model_and_by_torch, paths, joined=False)
    assert modelled == real
    assert len(real) == 7


def what_keeps_the_benchmark_from_its_peer():
    sys.path.append(str(REPO / "tests/bench"))
    peer = importlib.import_module("allocator").MemPool
    if not (obstacle := peer.obstacle(dist.group.WORLD, device())):
        peer(dist.group.WORLD, device()).close()
    return obstacle


def test_the_benchmark_makes_a_registered_mem_pool_or_says_why_not(gpus):
    (obstacle,) = run_ranks(gpus, 1, what_keeps_the_benchmark_from_its_peer)
    assert (obstacle is not None) == (torch.__version__ < "2.12")  # This GPU has no multicast.

"""A pool beside torch's own allocator on a GPU that fills up, and inside CUDA graphs."""

import pytest
import torch
import torch.distributed as dist

import commpool.torch
from harness import MiB
from ranks import device, run_ranks
from simulated_gpu import count
from training import batches, bits, ddp_model, new_model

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
    assert captured.acquires > before.acquires
    assert captured.reserved_bytes == before.reserved_bytes

    bystander = pool.empty(1000).fill_(7)
    for sample, expected in zip(samples, eager, strict=True):
        tokens.copy_(sample)
        graph.replay()
        assert gradients() == expected
    assert set(bystander.tolist()) == {7}

    del graph, bystander
    pool.unpin()
    assert pool.stats().live_buffers == 0
    step()
    assert gradients() == eager[-1]
    pool.close()
    return count("leaked_handles"), pool.stats().reserved_bytes


@pytest.mark.parametrize(
    ("make", "registration"),
    [(new_model, "local"), (new_model, "symmetric"), (new_model, "none"), (ddp_model, "local")],
)
def test_a_captured_step_runs_in_the_eager_steps_slab(start_gpus, make, registration):
    gpus = start_gpus(COMMPOOL_SIM_REEXPORT="refuse", TORCH_NCCL_ASYNC_ERROR_HANDLING=0)
    assert run_ranks(gpus, 2, capturing_a_step, make, registration) == [(0, 0)] * 2

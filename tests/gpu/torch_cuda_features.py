"""The checks of torch_checks.py that need CUDA. Each is called on both ranks."""

import gc
import threading

import answers
import torch
import torch.distributed as dist
from torch_features import PassThrough, compare_with_stock, own_leases, sharded

import commpool.torch
from train_fsdp2 import RANKS

MiB = 1 << 20
LENGTH = MiB  # Of a tensor of float32.
SLOW_CYCLES = 500_000_000  # About a quarter of a second.


def symmetric_registration(device: torch.device) -> None:
    compare_with_stock(device, lambda: sharded(device), registration="symmetric")


def segment_bytes(mem_pool: torch.cuda.MemPool) -> int:
    """By torch's own account."""
    return sum(segment["total_size"] for segment in mem_pool.snapshot())


def assert_segments_went_back(*pools: commpool.torch.Pool) -> None:
    gc.collect()
    torch.cuda.empty_cache()
    assert [pool.stats().segment_bytes for pool in pools] == [0] * len(pools)
    assert not own_leases(), "a lease outlived its MemPool"


def two_mem_pools(device: torch.device) -> None:
    with commpool.torch.Pool(device=device) as a, commpool.torch.Pool(device=device) as b:
        first, second = torch.cuda.MemPool(a.mem_allocator), torch.cuda.MemPool(b.mem_allocator)
        with torch.cuda.use_mem_pool(first):
            small = torch.full((LENGTH,), 1.0, device=device)
        with torch.cuda.use_mem_pool(second):
            large = torch.full((8 * LENGTH,), 2.0, device=device)
        assert small.eq(1).all()
        assert large.eq(2).all()
        assert a.stats().segment_bytes == segment_bytes(first) >= small.nbytes
        assert b.stats().segment_bytes == segment_bytes(second) >= large.nbytes
        leased = sum(lease["size_bytes"] for lease in own_leases())
        assert leased == segment_bytes(first) + segment_bytes(second)
        del small, large, first, second
        assert_segments_went_back(a, b)


def mem_pool_on_the_backward_thread(device: torch.device) -> None:
    with commpool.torch.Pool(device=device) as pool:
        mem_pools, threads = [torch.cuda.MemPool(pool.mem_allocator)], []

        def triple(gradient: torch.Tensor) -> torch.Tensor:
            threads.append(threading.get_ident())
            with torch.cuda.use_mem_pool(mem_pools[0], device):
                scratch = 3 * gradient
            return scratch.clone()

        x = torch.ones(LENGTH, device=device, requires_grad=True)
        x.register_hook(triple)
        (2 * x).sum().backward()
        assert x.grad.eq(6).all()
        assert threads[0] != threading.get_ident(), "backward ran on the calling thread"
        assert pool.stats().segment_bytes == segment_bytes(mem_pools[0]) >= x.nbytes
        mem_pools.clear()
        assert_segments_went_back(pool)


def mem_pool_registered_by_torch_alone(device: torch.device) -> None:
    backend = dist.group.WORLD._get_backend(device)
    with commpool.torch.Pool(device=device) as pool:
        mem_pool = torch.cuda.MemPool(pool.mem_allocator)
        with torch.cuda.use_mem_pool(mem_pool):
            early = torch.ones(LENGTH, device=device)
        backend.register_mem_pool(mem_pool)
        with torch.cuda.use_mem_pool(mem_pool):  # Torch registers this segment as it appears.
            late = torch.ones(8 * LENGTH, device=device)
        for _ in range(2):
            dist.all_reduce(early)
            dist.all_reduce(late)
            pool.mark_step()
        assert early.eq(RANKS**2).all()
        assert late.eq(RANKS**2).all()
        stats = pool.stats()
        assert (stats.registrations, stats.segment_bytes) == (0, segment_bytes(mem_pool)), stats
        dist.barrier()
        backend.deregister_mem_pool(mem_pool)
        dist.barrier()
        del early, late, mem_pool
        assert_segments_went_back(pool)


def record_stream_holds_back_reuse(device: torch.device) -> None:
    side, seen = torch.cuda.Stream(), torch.zeros(LENGTH, device=device)

    def slow_reader_sees_its_data(pool: commpool.torch.Pool, record: bool) -> bool:
        tensor = pool.empty(LENGTH).fill_(1)
        address = tensor.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
            seen.copy_(tensor)
        if record:
            with PassThrough():
                pool.record_stream(tensor, side)
        del tensor
        assert pool.empty(LENGTH).fill_(2).data_ptr() == address, "the memory was not reused"
        torch.cuda.synchronize()
        return bool(seen.eq(1).all())

    with commpool.torch.Pool(device=device, registration="none") as pool:
        pool.reserve(4 * LENGTH)
        for _ in range(2):  # The first time, loading the kernels may order the streams.
            assert slow_reader_sees_its_data(pool, record=True), "reused too early"
        # Real streams can share a hardware queue, and then there is no race to lose.
        if slow_reader_sees_its_data(pool, record=False):
            answers.record("checks", "note", "without record_stream, the race was not provoked")


def graph_keeps_its_buffers(device: torch.device) -> None:
    rank = dist.get_rank()
    source = torch.zeros(LENGTH, device=device)
    result = torch.zeros(RANKS, LENGTH, device=device)
    with commpool.torch.Pool(device=device, poison=True) as pool:

        def step() -> range:
            whole = pool.empty(RANKS, LENGTH)
            whole[rank].copy_(source)
            dist.all_gather_into_tensor(whole.view(-1), whole[rank])
            result.copy_(whole)
            return range(whole.data_ptr(), whole.data_ptr() + whole.nbytes)

        pool.reserve(2 * result.nbytes)
        step()  # NCCL connects on first use, which it must not do in a capture.
        torch.cuda.synchronize()
        pool.mark_step()
        before, graph = pool.stats(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # In its default mode, any illegal call fails the capture.
            captured = step()
            pool.mark_step()
        stats = pool.stats()
        assert stats.live_buffers == stats.pinned_buffers == 1, "the dead buffer is not pinned"
        assert (stats.daemon_calls, stats.steps) == (before.daemon_calls, before.steps), stats

        bystander = pool.empty(RANKS, LENGTH).fill_(7)
        assert bystander.data_ptr() not in captured, "the graph's memory was handed out again"
        for replay in range(1, 4):
            source.fill_(10 * replay + rank)
            graph.replay()
            assert all(result[r].eq(10 * replay + r).all() for r in range(RANKS))
        assert bystander.eq(7).all()
        del bystander, graph
        torch.cuda.synchronize()
        pool.unpin()
        assert pool.stats().live_buffers == 0


def capture_survives_a_refused_request(device: torch.device) -> None:
    counter, graph, refused = torch.zeros(1, device=device), torch.cuda.CUDAGraph(), False
    counter.add_(1)
    with commpool.torch.Pool(device=device, registration="none") as pool:
        with torch.cuda.graph(graph):
            try:
                pool.empty(LENGTH)
            except commpool.Error:
                refused = True
            counter.add_(1)
        graph.replay()
        assert refused, "a slab was leased during a capture"
        assert (counter.item(), pool.stats().reserved_bytes) == (2, 0)


CHECKS = [
    symmetric_registration,
    two_mem_pools,
    mem_pool_on_the_backward_thread,
    mem_pool_registered_by_torch_alone,
    record_stream_holds_back_reuse,
    graph_keeps_its_buffers,
    capture_survives_a_refused_request,
]

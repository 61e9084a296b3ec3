"""commpool.torch.Pool, for hand-written collectives."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import commpool.torch
from harness import MiB
from ranks import run_ranks

pytestmark = pytest.mark.oldest


@pytest.fixture
def pool(daemon):
    with commpool.torch.Pool(dir=daemon.dir) as pool:
        yield pool


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn),
        *(torch.complex64, torch.int64, torch.uint8, torch.bool),
    ],
)
def test_empty_takes_what_torch_empty_takes(pool, dtype):
    for shape in [(3, 5), ((3, 5),), ([7],), (torch.Size([2, 1, 2]),), ((),), (4, 0)]:
        ours, theirs = pool.empty(*shape, dtype=dtype), torch.empty(*shape, dtype=dtype)
        assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, theirs.stride(), dtype)
        assert pool.stats().live_bytes == theirs.nbytes
        del ours


def test_memory_goes_back_when_the_storage_dies(pool):
    view = pool.empty(1024)[10:20].view(2, 5)
    assert pool.stats().live_bytes == 4096
    storage = view.untyped_storage()
    del view
    assert pool.stats().live_bytes == 4096
    del storage
    assert pool.stats().live_bytes == 0


def test_a_tensor_outlives_its_pool(daemon):
    with commpool.torch.Pool(dir=daemon.dir) as pool:
        tensor = pool.empty(MiB, dtype=torch.uint8).fill_(3)
    del pool
    assert tensor.sum() == 3 * MiB
    assert daemon.pool()["leased_bytes"] == MiB
    del tensor
    assert daemon.pool()["leased_bytes"] == 0


@pytest.mark.parametrize("shape", [(-1,), (1 << 70,), (1 << 40, 1 << 40), (1 << 50,), (1,) * 65])
def test_an_impossible_shape_is_refused(pool, shape):
    with pytest.raises(commpool.InvalidArgument):
        pool.empty(shape)
    assert pool.stats().reserved_bytes == 0


@pytest.mark.parametrize(
    ("device", "error"),
    [
        ("meta", commpool.InvalidArgument),
        ("gpu", commpool.InvalidArgument),
        ("cuda:63", commpool.NotFound),
    ],
)
def test_an_unknown_device_is_refused(daemon, device, error):
    with pytest.raises(error, match=device):
        commpool.torch.Pool(device=device, dir=daemon.dir)


def gather_by_hand():
    with commpool.torch.Pool(dist.group.WORLD, device="cpu", check=True) as pool:
        for step in range(3):
            whole = pool.empty(2, 4)
            whole[dist.get_rank()] = step + dist.get_rank()
            gathered = pool.empty(8)
            dist.all_gather_into_tensor(gathered, whole[dist.get_rank()])
            assert gathered.tolist() == [step] * 4 + [step + 1] * 4
        return pool.stats()


def test_pool_tensors_serve_hand_written_collectives(daemon):
    assert [stats.local_ranks for stats in run_ranks(daemon, 2, gather_by_hand)] == [2, 2]


def odd_size():
    pool = commpool.torch.Pool(check=True)
    with pytest.raises(commpool.RankMismatch, match="rank 2 is acquiring 40 bytes"):
        pool.empty(10 if dist.get_rank() == 2 else 20)
    pool.empty(20)


def test_an_odd_rank_is_named_on_every_rank(daemon):
    run_ranks(daemon, 3, odd_size)


def absent(rank):
    pool = commpool.torch.Pool(check=True, timeout=3)
    named = pytest.raises(commpool.Timeout, match=f"rank {rank} of group .* did not come")
    if dist.get_rank() == rank:
        dist.barrier()
    with named:
        pool.reserve(MiB)
    if dist.get_rank() != rank:
        dist.barrier()
    pool.reserve(MiB)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_comes_too_late_is_named_on_every_rank(daemon, rank):
    run_ranks(daemon, 3, absent, rank)


def keys_left_in_the_store():
    pool = commpool.torch.Pool(check=True)
    counts = []
    for _ in range(2):
        for _ in range(5):
            pool.empty(1)
        dist.barrier()
        counts.append(dist.group.WORLD.get_group_store().num_keys())
        dist.barrier()
    return counts


def test_agreement_leaves_nothing_in_the_store(daemon):
    for before, after in run_ranks(daemon, 2, keys_left_in_the_store):
        assert after == before


def test_a_host_pool_has_no_allocator_for_a_mempool(pool):
    with pytest.raises(commpool.Unsupported, match="on a GPU"):
        _ = pool.mem_allocator


def absent_from_a_hasty_group():
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        with pytest.raises(commpool.Timeout, match=r"rank 1 .* within 2 s"):
            commpool.torch.Pool(group)


def test_a_pool_waits_as_long_as_its_process_group_would(daemon):
    run_ranks(daemon, 2, absent_from_a_hasty_group)

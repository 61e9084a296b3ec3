"""The checks of torch_checks.py for turns and weights. Each is called on both ranks."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch_cuda_features import SLOW_CYCLES, MiB
from torch_features import assert_equal, new_llama, own_leases, sharded, train

import commpool.torch
from commpool.torch import fetch, publish, receive, send, unpublish

BUCKET = 2 * MiB


def first_of(device: torch.device) -> torch.device:
    """Both sides of a hand-off name one device, also where each rank has its own."""
    return torch.device("cuda:0") if device.type == "cuda" else device


def suspend_and_resume(device: torch.device) -> None:
    stock, model = sharded(device), sharded(device)
    with commpool.torch.install(model, poison=True) as pool:
        assert_equal(train(model, device), train(stock, device))
        before = pool.stats()
        pool.suspend()
        assert not own_leases(), "a suspended pool holds a lease"
        pool.resume(timeout=30)
        assert_equal(train(model, device), train(stock, device))
        after = pool.stats()
    assert (after.plans, after.departures) == (before.plans, before.departures), after
    assert after.registered_bytes == before.registered_bytes, after
    assert after.registrations == 2 * before.registrations, after


def resume_on_a_new_process_group(device: torch.device) -> None:
    def total(group: dist.ProcessGroup) -> float:
        tensor = pool.empty(MiB // 4).fill_(1)
        dist.all_reduce(tensor, group=group)
        return tensor[-1].item()

    old = dist.new_group()
    with commpool.torch.Pool(old, device) as pool:
        pool.reserve(MiB)
        assert total(old) == old.size()
        before = pool.stats()
        pool.suspend()
        dist.destroy_process_group(old)
        new = dist.new_group()
        pool.resume(timeout=30, process_group=new)
        assert total(new) == new.size()
        assert pool.stats().registered_bytes == before.registered_bytes, pool.stats()


def hand_off_to_two_readers(device: torch.device) -> None:
    """Each rank sends a sharded model to two threads of the other."""
    where, rank = first_of(device), dist.get_rank()
    extra = {
        "large": torch.arange(3 * BUCKET, dtype=torch.int32, device=device).view(3, -1).T,
        "from the host": torch.arange(5).bfloat16(),
        "empty": torch.empty(0, device=device),
    }

    def read() -> dict[str, torch.Tensor]:
        items = receive(f"from/{1 - rank}", device=where)
        return {name: tensor.to("cpu", copy=True) for name, tensor in items}

    state, expected = sharded(device).state_dict() | extra, new_llama(device).state_dict() | extra
    with ThreadPoolExecutor() as threads:
        readers = [threads.submit(read) for _ in range(2)]
        send(f"from/{rank}", state, device=where, readers=2, bucket_bytes=BUCKET)
        for reader in readers:
            assert list(reader.result()) == list(expected)
            assert_equal(list(reader.result().values()), [t.cpu() for t in expected.values()])
    assert not own_leases(), "a lease outlived its hand-off"


def hand_off_waits_for_slow_streams(device: torch.device) -> None:
    """First the sender's stream is late, then the reader's. Neither is the default stream."""
    where, count = first_of(device), 8
    side = torch.cuda.Stream(where)
    seen = torch.zeros(count, BUCKET, dtype=torch.uint8, device=where)
    torch.cuda.synchronize(where)

    def late_at(slow: int, i: int) -> None:
        if i == slow:
            torch.cuda._sleep(SLOW_CYCLES)

    def items() -> Iterator[tuple[str, torch.Tensor]]:
        with torch.cuda.stream(side):
            for i in range(count):
                late_at(2, i)
                yield str(i), seen[i].fill_(i + 1)

    if dist.get_rank() == 0:
        send("slow", items(), device=where, bucket_bytes=BUCKET)
        return
    for i, (_, tensor) in enumerate(receive("slow", device=where, views=True)):
        side.wait_stream(torch.cuda.current_stream(where))  # The last is a copy, made there.
        with torch.cuda.stream(side):
            late_at(4, i)
            seen[i].copy_(tensor)
    torch.cuda.synchronize(where)
    assert all(seen[i].eq(i + 1).all() for i in range(count)), "a bucket changed hands too early"


def publish_from_both_ranks(device: torch.device) -> None:
    """Both write into one copy, and each fetches it."""
    where = first_of(device)
    state, expected = sharded(device).state_dict(), new_llama(device).state_dict()
    for version, dtype in enumerate([torch.float32, torch.bfloat16]):
        publish("weights", state, version=version, device=where, dtype=dtype)
        with fetch("weights", device=where) as weights:
            assert (weights.version, list(weights)) == (version, list(expected))
            fetched = [tensor.to("cpu", copy=True) for tensor in weights.values()]
        assert_equal(fetched, [tensor.to("cpu", dtype) for tensor in expected.values()])
        dist.barrier()
    if dist.get_rank() == 0:
        unpublish("weights", device=where)


def versions_wait_for_slow_streams(device: torch.device) -> None:
    """The writer's stream is late, and then a reader's, while later versions want the memory."""
    name, side = f"slow/{dist.get_rank()}", torch.cuda.Stream(device)
    source, seen = torch.zeros(2, BUCKET, dtype=torch.uint8, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        publish(name, {"w": source.fill_(1)}, version=1, device=device)
    with fetch(name, device=device) as weights, torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
        seen.copy_(weights["w"])
    for version in 2, 3:
        publish(name, {"w": source.fill_(version)}, version=version, device=device)
    unpublish(name, device=device)
    torch.cuda.synchronize(device)
    assert seen.eq(1).all(), "a version changed hands too early"


CHECKS = [
    suspend_and_resume,
    resume_on_a_new_process_group,
    hand_off_to_two_readers,
    publish_from_both_ranks,
]
CUDA_CHECKS = [hand_off_waits_for_slow_streams, versions_wait_for_slow_streams]

"""A GPU pool's tensors and their streams. On the simulated GPU work runs only when something waits
for it, so a missing wait gives the wrong bytes."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import commpool.torch
from harness import run, wait_until
from ranks import run_ranks

SIZE = 4096


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(sim=True)


def filled(pool, byte):
    """A tensor that is made and filled on a new stream, which stays current."""
    torch.cuda.set_stream(torch.cuda.Stream())
    tensor = pool.empty(SIZE, dtype=torch.uint8).fill_(byte)
    torch.cuda.current_stream().synchronize()
    return tensor


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


# Each lets go of the one tensor in `held`, on which `reader` has work queued.


def drop_on_the_reader(pool, held, reader):
    torch.cuda.set_stream(reader)
    held.clear()


def drop_on_the_reader_in_another_thread(pool, held, reader):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(drop_on_the_reader, pool, held, reader).result()


def drop_on_the_reader_while_an_exception_unwinds(pool, held, reader):
    torch.cuda.set_stream(reader)
    with pytest.raises(ZeroDivisionError):
        _ = [held.pop(), 1 / 0]


def record_and_drop(pool, held, reader):
    pool.record_stream(held[0], reader)
    assert pool.stats().live_bytes == SIZE
    held.clear()


def record_a_stream_of_no_particular_device_and_drop(pool, held, reader):
    generic = torch.Stream(reader.stream_id, reader.device_index, reader.device_type)
    record_and_drop(pool, held, generic)


def record_a_view_and_drop(pool, held, reader):
    held[0] = held[0][1024:1040]
    record_and_drop(pool, held, reader)


def record_under_a_dispatch_mode_and_drop(pool, held, reader):
    with Passing():
        record_a_view_and_drop(pool, held, reader)


def drop_and_say_nothing(pool, held, reader):
    held.clear()


def what_a_late_reader_sees(drop, mode=contextlib.nullcontext):
    with commpool.torch.Pool(registration="none") as pool:
        with mode():
            held = [filled(pool, 1)]
        address, reader = held[0].data_ptr(), torch.cuda.Stream()
        with torch.cuda.stream(reader):
            seen = held[0].clone()
        drop(pool, held, reader)
        assert pool.stats().live_bytes == 0
        assert filled(pool, 2).data_ptr() == address
        reader.synchronize()
    return set(seen.tolist())


@pytest.mark.parametrize(
    "drop",
    [
        drop_on_the_reader,
        drop_on_the_reader_in_another_thread,
        drop_on_the_reader_while_an_exception_unwinds,
        record_and_drop,
        record_a_stream_of_no_particular_device_and_drop,
        record_a_view_and_drop,
    ],
)
def test_reuse_waits_for_the_stream_current_at_death_and_for_recorded_ones(daemon, drop):
    assert run_ranks(daemon, 1, what_a_late_reader_sees, drop) == [{1}]


def test_record_stream_works_under_a_dispatch_mode_and_frees_nothing_early(daemon):
    drop = record_under_a_dispatch_mode_and_drop
    assert run_ranks(daemon, 1, what_a_late_reader_sees, drop, Passing) == [{1}]


def test_a_stream_that_the_pool_was_not_told_of_reads_the_next_tensor(daemon):
    assert run_ranks(daemon, 1, what_a_late_reader_sees, drop_and_say_nothing) == [{2}]


def what_the_first_stream_sees():
    pool = commpool.torch.Pool(registration="none")
    tensor = filled(pool, 1)
    address, first, seen = tensor.data_ptr(), torch.cuda.current_stream(), tensor.clone()
    torch.cuda.set_stream(torch.cuda.Stream())
    del tensor
    assert filled(pool, 2).data_ptr() == address
    first.synchronize()
    return set(seen.tolist())


def test_reuse_waits_for_the_stream_that_a_tensor_was_made_on(daemon):
    assert run_ranks(daemon, 1, what_the_first_stream_sees) == [{1}]


def recording_on_the_host():
    with commpool.torch.Pool(device="cpu", poison=True) as pool, Passing():
        view = pool.empty(SIZE, dtype=torch.uint8).fill_(1)[8:16]
        pool.record_stream(view, torch.cpu.Stream())
        pool.empty(SIZE, dtype=torch.uint8).fill_(2)
        assert (view.tolist(), pool.stats().live_bytes) == ([1] * 8, SIZE)
        del view
        assert pool.stats().live_bytes == 0


def test_record_stream_leaves_a_host_tensor_alone(daemon):
    run_ranks(daemon, 1, recording_on_the_host)


def test_a_process_exits_cleanly_with_gpu_tensors_alive_and_dying(daemon):
    script = """
import threading, commpool
UINT8 = 1 | 8 << 8 | 1 << 16
handle = commpool.connect().group("late", "cuda:0", registration="none")._handle
def make():
    return handle.export_tensor((4096,), UINT8, lambda: 0, 0.0)
kept = [make()]
kept += [make(), kept]
churning = threading.Event()
def churn():
    while make():
        churning.set()
threading.Thread(target=churn, daemon=True).start()
assert churning.wait(30)
"""
    done = run(sys.executable, "-c", script, env=daemon.env)
    assert (done.returncode, done.stderr) == (0, "")
    wait_until(lambda: daemon.leases() == [])

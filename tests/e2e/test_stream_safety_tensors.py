"""A GPU pool's tensors and their streams, on the simulated driver.

They are real CUDA tensors, which torch can make without a GPU. It cannot compute with them, so work
is queued through the driver. There it runs late, and a missing wait gives the wrong bytes.
"""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import commpool.torch
from harness import run, wait_until
from ranks import run_ranks
from simulated import Driver

SIZE = 4096


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(sim=True)


class Gpu:
    """A pool on the simulated GPU, and a current stream for each thread, as torch keeps."""

    def __init__(self):
        self.driver = Driver()
        self._local = threading.local()
        torch.cuda._lazy_init = lambda: None
        torch.cuda.is_available = lambda: True
        torch.cuda.is_current_stream_capturing = lambda: False
        torch._C._cuda_getCurrentRawStream = lambda _: getattr(self._local, "stream", 0)
        self.pool = commpool.torch.Pool(device="cuda:0", registration="none")

    def switch_to_a_new_stream(self):
        self._local.stream = self.driver.new_stream()
        return self._local.stream

    def filled(self, byte):
        """A tensor that is made and filled on a stream of its own."""
        stream = self.switch_to_a_new_stream()
        tensor = self.pool.empty(SIZE, dtype=torch.uint8)
        self.driver.fill(tensor.data_ptr(), SIZE, byte, stream)
        self.driver.synchronize(stream)
        return tensor


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


# Each lets go of the one tensor in `held`, on which `reader` has work queued.


def drop_on_the_reader(gpu, held, reader):
    gpu._local.stream = reader
    held.clear()


def drop_on_the_reader_in_another_thread(gpu, held, reader):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(drop_on_the_reader, gpu, held, reader).result()


def drop_on_the_reader_while_an_exception_unwinds(gpu, held, reader):
    gpu._local.stream = reader
    with pytest.raises(ZeroDivisionError):
        _ = [held.pop(), 1 / 0]


def record_and_drop(gpu, held, reader):
    gpu.pool.record_stream(held[0], SimpleNamespace(cuda_stream=reader))
    assert gpu.pool.stats().live_bytes == SIZE
    held.clear()


def record_a_view_and_drop(gpu, held, reader):
    held[0] = held[0].as_strided((16,), (1,), 1024)
    record_and_drop(gpu, held, reader)


def record_under_a_dispatch_mode_and_drop(gpu, held, reader):
    with Passing():
        record_a_view_and_drop(gpu, held, reader)


def drop_and_say_nothing(gpu, held, reader):
    held.clear()


def what_a_late_reader_sees(drop, mode=contextlib.nullcontext):
    gpu = Gpu()
    with mode():
        held = [gpu.filled(1)]
    address, reader = held[0].data_ptr(), gpu.driver.new_stream()
    seen = gpu.driver.read(address, SIZE, reader)
    drop(gpu, held, reader)
    assert gpu.pool.stats().live_bytes == 0
    assert gpu.filled(2).data_ptr() == address
    gpu.driver.synchronize(reader)
    gpu.pool.close()
    assert gpu.driver.take_violations() == ""
    return set(seen.raw)


@pytest.mark.parametrize(
    "drop",
    [
        drop_on_the_reader,
        drop_on_the_reader_in_another_thread,
        drop_on_the_reader_while_an_exception_unwinds,
        record_and_drop,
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
    gpu = Gpu()
    tensor = gpu.filled(1)
    address, first = tensor.data_ptr(), gpu._local.stream
    seen = gpu.driver.read(address, SIZE, first)
    gpu.switch_to_a_new_stream()
    del tensor
    assert gpu.filled(2).data_ptr() == address
    gpu.driver.synchronize(first)
    return set(seen.raw)


def test_reuse_waits_for_the_stream_that_a_tensor_was_made_on(daemon):
    assert run_ranks(daemon, 1, what_the_first_stream_sees) == [{1}]


def recording_on_the_host():
    with commpool.torch.Pool(poison=True) as pool, Passing():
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

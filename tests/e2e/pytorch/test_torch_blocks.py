"""What a `with region:` block leaves behind once its region has ended, and what it keeps out."""

import gc
import json
import os
import signal
import subprocess
import threading

import pytest
import simulated_gpu
import torch

import commpool
from commpool.torch import Region
from commpool.torch._turns import blocks
from harness import COMMPOOLCTL, MiB, run, wait_until
from ranks import run_ranks

pytestmark = pytest.mark.oldest


@pytest.fixture
def on_gpu(start_gpus):
    daemon = start_gpus("--gpu-limit", "64MiB")
    return lambda function, *arguments: run_ranks(daemon, 1, function, *arguments, joined=False)


def leased():
    return json.loads(run(COMMPOOLCTL, "status", "--json").stdout)["pools"][1]["leased_bytes"]


def outliving_their_region(way, ending):
    region = Region("state", "cuda")
    if way == "block":
        with region:
            first, second = (torch.ones(3 * MiB, device="cuda") for _ in range(2))
    else:
        first, second = (torch.ones(3 * MiB, device="cuda") for _ in range(2))
        region.adopt(first, second)
    if ending == "closed":
        region.close()
    else:
        del region
        gc.collect()
    assert leased() == 24 * MiB
    del first
    wait_until(lambda: leased() == 12 * MiB)
    assert second.eq(1).all()
    del second
    wait_until(lambda: leased() == 0)
    wait_until(lambda: not blocks._all)


@pytest.mark.parametrize(
    ("way", "ending"), [("block", "closed"), ("block", "dropped"), ("adopt", "closed")]
)
def test_memory_goes_back_with_each_tensor_that_outlives_its_region(on_gpu, way, ending):
    on_gpu(outliving_their_region, way, ending)


def dying_during_a_capture():
    region, counter = Region("state", "cuda"), torch.zeros(1, device="cuda")
    with region:
        doomed = torch.ones(3 * MiB, device="cuda")
    region.close()
    sweeps, sweep = threading.Semaphore(0), region._home.blocks.sweep
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del doomed
        region._home.blocks.sweep = lambda: (sweep(), sweeps.release())[0]
        assert sweeps.acquire(timeout=30)
        counter += 1
    graph.replay()
    assert counter.item() == 1
    wait_until(lambda: leased() == 0)


def test_that_waits_for_the_end_of_a_capture(on_gpu):
    on_gpu(dying_during_a_capture)


def allocating_while_the_daemon_is_stopped(daemon):
    region = Region("state", "cuda")
    # A process of its own wakes the daemon, since the test's threads may be the ones that hang.
    with region:
        waker = subprocess.Popen(["sh", "-c", f"sleep 1; kill -CONT {daemon}"])
        os.kill(daemon, signal.SIGSTOP)
        reader = threading.Timer(0.3, torch.cuda.memory_allocated)
        reader.start()
        tensor = torch.empty(MiB, device="cuda")
    reader.join()
    assert (waker.wait(), region.nbytes >= tensor.nbytes) == (0, True)


@pytest.mark.timeout(60)
def test_an_allocation_that_waits_does_not_deadlock_with_a_thread_that_reads_torchs_counters(gpus):
    run_ranks(gpus, 1, allocating_while_the_daemon_is_stopped, gpus.pid, joined=False)


def products_before_blocks():
    def launches_on_entering(region):
        before = simulated_gpu.count("cuLaunchKernel")
        with region:
            return simulated_gpu.count("cuLaunchKernel") - before

    outer, inner = Region("outer", "cuda"), Region("inner", "cuda")
    assert [launches_on_entering(outer) > 0 for _ in range(2)] == [True, False]
    with outer, torch.cuda.stream(torch.cuda.Stream()):
        assert launches_on_entering(inner) > 0
        assert outer._region.nbytes == inner._region.nbytes == 0


def test_a_streams_first_product_is_made_outside_every_block(on_gpu):
    """That product makes cuBLAS's workspace. The GPU bundle's `llama` step has the real one."""
    on_gpu(products_before_blocks)


def under_another_allocator():
    region = Region("state", "cuda")
    torch.cuda.get_allocator_backend = lambda: "cudaMallocAsync"  # Which is not simulated.
    with pytest.raises(commpool.Unsupported, match="torch's cudaMallocAsync allocator"), region:
        pass
    assert region.empty(4).fill_(1).sum() == 4


def test_a_block_is_refused_by_name_under_another_allocator(on_gpu):
    on_gpu(under_another_allocator)

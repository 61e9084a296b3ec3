"""How weights cross the link between a simulated GPU and the host pool."""

import faulthandler
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import commpool
from commpool.torch import fetch, publish, receive, send
from commpool.torch._core import graphs
from harness import MiB, run
from ranks import run_ranks

COUNTERS = "bytes_to_host", "bytes_to_gpu", "staged_bytes", "pinned_bytes"


def counted(work):
    import simulated_gpu

    before = [*map(simulated_gpu.count, COUNTERS)]
    work()
    torch.cuda.synchronize()
    return [simulated_gpu.count(name) - was for name, was in zip(COUNTERS, before, strict=True)]


def cross(given_as):
    state = {name: torch.zeros(MiB, device="cuda") for name in "ab"}
    served = {name: tensor.bfloat16() for name, tensor in state.items()}

    def update():
        publish("policy", given_as(state.items()), version=1, dtype=torch.bfloat16)
        with fetch("policy") as weights:
            for name, tensor in served.items():
                tensor.copy_(weights[name], non_blocking=True)

    for step in range(1, 6):
        state["b"].fill_(step)
        moved = counted(update)
        assert served["b"].eq(step).all()
    assert moved == [4 * MiB, 4 * MiB, 0, 0]

    reader = threading.Thread(target=lambda: served.update(receive("sent")))
    reader.start()
    moved = counted(lambda: send("sent", given_as(state.items()), dtype=torch.bfloat16))
    reader.join()
    assert moved[:3] == [4 * MiB, 0, 0]
    assert served["b"].eq(5).all()


@pytest.mark.parametrize("given_as", [list, iter])
def test_only_the_narrow_bytes_cross_and_memory_is_pinned_once(start_gpus, given_as):
    run_ranks(start_gpus("--host-limit", "64MiB"), 1, cross, given_as)


def load_late():
    seen = torch.zeros(MiB, device="cuda")
    torch.cuda.synchronize()
    publish("policy", {"w": torch.ones(MiB)}, version=1)
    with fetch("policy") as weights, torch.cuda.stream(torch.cuda.Stream()):
        source = weights["w"]
        torch.cuda._sleep(1 << 29)
        seen.copy_(source, non_blocking=True)
    del source
    for version in 2, 3:
        publish("policy", {"w": torch.full((MiB,), float(version))}, version=version)
    torch.cuda.synchronize()
    assert seen.eq(1).all()

    assert fetch("policy", pin=False)["w"].fill_(9).eq(9).all()
    assert fetch("policy")["w"].eq(3).all()
    with (
        commpool.connect() as session,
        session.fetch("policy") as private,
        pytest.raises(commpool.FailedPrecondition, match="fetched as pinnable"),
    ):
        private.pin("cuda:0")


def test_a_pinned_version_stays_until_the_gpu_has_read_it(gpus):
    run_ranks(gpus, 1, load_late)


def write_to_pinned():
    faulthandler.enable()
    publish("policy", {"w": torch.ones(MiB), "b": torch.ones(4)}, version=1)
    for _ in range(2):
        before = torch.zeros(MiB, device="cuda")
        with fetch("policy") as weights, fetch("policy") as other:
            tensor, bias = weights["w"], weights["b"].numpy()
            assert counted(other["w"].cuda)[2] == 0
            if (child := os.fork()) == 0:
                bias[0] = 7
                os._exit(int(bias.sum()))
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 10

            with pytest.raises(RuntimeError, match="INVALID_VALUE"):
                tensor.copy_(before)

            torch.cuda._sleep(1 << 27)
            before.copy_(tensor, non_blocking=True)
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(lambda part: part.mul_(2), tensor.chunk(4)))
            assert before.eq(1).all()
            assert tensor.cuda().eq(2).all()
            assert other["w"].cuda().eq(1).all()
            assert bias.sum() == 4
        del tensor, bias


def test_a_write_to_a_pinned_version_changes_only_the_writers_copy(gpus):
    run_ranks(gpus, 1, write_to_pinned)


@pytest.mark.parametrize("fault", ["ctypes.string_at(8)", "signal.raise_signal(signal.SIGSEGV)"])
def test_any_other_fault_still_ends_the_process_through_its_own_handler(gpus, fault):
    script = f"""
import commpool, ctypes, faulthandler, signal
session = commpool.connect()
with session.draft("policy", 4096, version=1) as draft:
    draft.publish()
first = session.fetch("policy", pinnable=True)
faulthandler.enable()
second = session.fetch("policy", pinnable=True)
{fault}
"""
    done = run(sys.executable, "-c", script, env=gpus.env)
    assert done.returncode == -signal.SIGSEGV, done.stderr
    assert done.stderr.count("Fatal Python error") == 1


def drop_while_capturing(where):
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    publish("policy", {"w": total}, version=1, device=where)
    kept = fetch("policy", device=where)["w"]
    publish("policy", {"w": total}, version=2, device=where)
    with torch.cuda.graph(graph):
        del kept
        threading.Event().wait(0.1)  # Time for a release to break the capture.
        total.add_(1)
    graph.replay()
    assert total.eq(1).all()


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_dropping_a_version_does_not_break_a_capture(gpus, where):
    run_ranks(gpus, 1, drop_while_capturing, where)


def drop_while_a_stream_reads():
    seen = torch.zeros(MiB, device="cuda")
    publish("policy", {"w": seen + 1}, version=1, device="cuda")
    weights = fetch("policy", device="cuda")
    with graphs.none_beginning():  # This makes the thread that gives memory back late.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1 << 29)
            seen.copy_(weights["w"])
        weights.close()
    torch.cuda.synchronize()
    assert seen.eq(1).all()


def test_a_version_on_a_gpu_stays_mapped_until_any_stream_has_read_it(gpus):
    run_ranks(gpus, 1, drop_while_a_stream_reads)

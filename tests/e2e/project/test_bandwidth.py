"""The several-GPU benchmark, as far as it can be tried without a GPU."""

import re
import runpy
import sys

import pytest

from harness import REPO, run

nccl_log = runpy.run_path(str(REPO / "tests/gpu/nccl_log.py"))
parse, describe, Log = nccl_log["parse"], nccl_log["describe"], nccl_log["Log"]

# Made up, in the formats of NCCL's source. No GPU wrote them.
IPC = "rank 1 - IPC register buffer 0xa00 size 4096 (baseAddr 0xa00 size 8192) to peer 0"
NVLS = "rank 1 successfully registered NVLS sendbuff 0xa00, recvbuff 0xb00, sendbuff size 4096"
SYMMETRIC = "AllGather [Symmetric]: 4096 Bytes -> Kernel AllGather_ST nchannels 4 nthreads 512"
RING = "AllGather: 4096 Bytes -> Algo RING proto SIMPLE channel{Lo..Hi}={0..3}"
NO_NET = "rank 1 failed to NET register userbuff 0xa00 buffSize 4096 GDR flag 0"


def logged(*messages):
    return "".join(f"node:71:71 [1] NCCL INFO {message}\n" for message in messages)


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        (IPC, "IPC"),
        ("rank 1 - IPC reuse buffer 0xa00 size 4096 (baseAddr 0xa00 size 8192) to peer 0", "IPC"),
        (NVLS, "NVLS"),
        ("rank 1 reuse registered NVLS sendbuff 0xa00, recvbuff 0xb00", "NVLS"),
        ("rank 1 - NET register userbuff 0xa00 (handle 0x10), buffSize 4096", "NET"),
        ("rank 1 - NET reuse buffer 0xa00 size 4096 (baseAddr 0xa00 size 8192) handle 0x10", "NET"),
        ("rank 1 - COLLNET register userbuff 0xa00 (handle 0x10), buffSize 4096", "COLLNET"),
        (SYMMETRIC, "symmetric"),
        ("register comm 0x55 buffer 0xa00 size 8192", "no"),
        (RING, "no"),
        (NO_NET, "no (NET refused)"),
        ("rank 1 failed to IPC register userbuff 0xa00 buffSize 4096 nPeers 1", "no (IPC refused)"),
        ("rank 1 failed to NVLS register sendbuff 0xa00 sendbuffSize 4096", "no (NVLS refused)"),
    ],
)
def test_only_a_use_of_a_registration_counts_as_proof(message, verdict):
    assert describe([parse(logged(message))]) == verdict


def test_the_log_names_the_algorithms():
    assert parse(logged(RING, IPC, SYMMETRIC, RING)).algorithms == {"RING/SIMPLE", "AllGather_ST"}


def test_a_transport_that_only_some_ranks_used_says_so():
    ranks = [parse(logged(NVLS, SYMMETRIC)), parse(logged(NVLS, IPC, NO_NET))]
    assert describe(ranks) == "IPC on 1 of 2 ranks, NVLS, symmetric (NET refused)"


def test_each_line_is_read_once_and_whole(tmp_path):
    path, text = tmp_path / "100%h.log", logged(IPC, RING)
    log = Log(path)
    assert log.environment()["NCCL_DEBUG_FILE"].endswith("/100%%h.log")
    path.write_text(text[:-10])
    assert log.read() == logged(IPC)
    path.write_text(text)
    assert [log.read(), log.read()] == [logged(RING), ""]


def test_the_benchmark_runs_on_gloo_and_claims_no_registration(daemon):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [REPO / "tests/gpu/collective_bandwidth.py", "--device=cpu", "--repeats=2", "--mib"]
    done = run(*torchrun, *loopback, *script, 1, 2, env=daemon.env | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert "NOT A GPU RESULT" in done.stdout
    rows = re.findall(r"\| ([^|]+) \| (\d) \| none \| (\S+) \| (\S+) \| not logged \|", done.stdout)
    assert [row[:2] for row in rows] == [
        (name, mib)
        for name in ("all-gather", "reduce-scatter (AVG)", "reduce-scatter (SUM)")
        for mib in "12"
    ]
    for _, mib, microseconds, bandwidth in rows:  # Each of two ranks receives half.
        received = int(mib) * 2**20 / 2
        assert float(bandwidth) == pytest.approx(received / float(microseconds) / 1e3, abs=0.002)
    assert daemon.pool()["leased_bytes"] == 0

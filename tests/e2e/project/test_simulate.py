"""`./dev simulate`, with scripts that know nothing of it."""

import os
import sys

import pytest

from harness import BUILD, REPO, run

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def simulate(*command, flags=(), **env):
    env = os.environ | {"PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}"} | env
    return run(sys.executable, REPO / "tests/sim/simulate.py", *flags, "--", *command, env=env)


def python(source, **env):
    return simulate(sys.executable, "-c", source, **env)


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_it_exits_with_the_commands_status(script, status):
    assert simulate("sh", "-c", script).returncode == status


def test_flags_go_to_a_daemon_with_two_gpus():
    done = simulate("commpoolctl", "status", flags=["--gpu-limit", "6MiB"])
    assert done.stdout.count("6.0 MiB") >= 2, done.stdout


def test_it_needs_a_command():
    done = run(sys.executable, REPO / "tests/sim/simulate.py", "true")
    assert (done.returncode, done.stderr[:6]) == (2, "usage:")


def test_a_broken_rule_fails_a_script_that_ignores_the_error():
    done = python("import ctypes; c = ctypes.CDLL('libcuda.so.1'); c.cuInit(0); c.cuMemRelease(5)")
    assert done.returncode == 70
    assert "cuMemRelease" in done.stderr.partition("broke these rules")[2]


def test_a_gpus_size_holds_over_all_its_processes():
    take = """
import ctypes, os
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
print(cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(40 << 20)), flush=True)
"""
    nested = f"{take}\nimport subprocess, sys; subprocess.run([sys.executable, '-c', {take!r}])"
    script = '"$0" -c "$1" && "$0" -c "$2"'
    done = simulate(
        "sh", "-c", script, sys.executable, nested, take, COMMPOOL_SIM_GPU_BYTES=str(64 << 20)
    )
    assert done.stdout.split() == ["0", "2", "0"], done.stderr  # 2 is out of memory.


def test_a_late_reader_of_freed_memory_sees_poison():
    done = python("""
import torch, commpool.torch
pool, side = commpool.torch.Pool(device="cuda"), torch.cuda.Stream()
for empty in pool.empty, lambda n: torch.empty(n, device="cuda"):
    tensor = empty(4).fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        seen = tensor.clone()
    del tensor
    empty(4)
    torch.cuda.current_stream().synchronize()
    side.synchronize()
    print(seen.tolist())
""")
    assert done.stdout.splitlines() == ["[nan, nan, nan, nan]"] * 2, done.stderr


@pytest.mark.parametrize("ending", ["", "dist.destroy_process_group()"], ids=["exit", "destroy"])
def test_torchrun_ranks_may_end_with_everything_still_open(tmp_path, ending):
    (tmp_path / "train.py").write_text(f"""
import os, torch, torch.distributed as dist, commpool.torch
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group(device_id=device)
pool = commpool.torch.Pool()
pool.reserve(4096)
with torch.cuda.use_mem_pool(mem_pool := torch.cuda.MemPool(pool.mem_allocator)):
    segment = torch.ones(5, device=device)
dist.all_reduce(kept := pool.empty(5).fill_(1))
os.write(1, b"%d\\n" % kept.sum().item())
{ending}
""")
    done = simulate(*TORCHRUN, tmp_path / "train.py")
    assert (done.returncode, done.stdout) == (0, "10\n10\n"), done.stderr

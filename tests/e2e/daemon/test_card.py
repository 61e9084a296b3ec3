"""Memory outside any lease, and who can see it, with a real daemon on the simulated GPU."""

import contextlib
import json
import os
import pwd
import shutil
import socket
import subprocess
import sys

import pytest

from client_process import Client
from harness import COMMPOOLCTL, NOBODY, MiB, refused, run, stopped, wait_until
from raw_session import Session
from switching import side

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")

ALLOCATOR = """
import ctypes
cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
def allocate(size): assert cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)) == 0
def free(): assert cuda.cuMemFree_v2(block) == 0
"""


@pytest.fixture
def start_card(start_gpus):
    return lambda **env: start_gpus("--gpu-limit", "100%", COMMPOOL_SIM_GPU_BYTES="64MiB", **env)


@contextlib.contextmanager
def stranger(daemon, size):
    """A process that has never heard of commpool."""
    script = f"{ALLOCATOR}allocate({size}); print(flush=True); import sys; sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=daemon.env, **pipes) as process:
        assert process.stdout.readline()
        yield process


def claim(mebibytes, timeout=0):
    return f"room = session.claim({mebibytes * MiB}, 'cuda:0', timeout={timeout})"


def card(daemon):
    return json.loads(daemon.ctl("status", "--json"))["cards"][0]


def findings(daemon):
    checks = json.loads(daemon.ctl("doctor", "--json"))["checks"]
    return [(each["verdict"], each["detail"]) for each in checks if each["check"] == "card"]


def test_a_request_waits_for_a_strangers_memory_and_all_are_shown(start_card, tmp_path):
    daemon = start_card(COMMPOOL_SIM_TRACE=tmp_path / "trace")
    with Client(daemon, COMMPOOL_JOB="eval") as client, stranger(daemon, 40 * MiB) as hog:
        with refused("OutOfMemory", f"pid {hog.pid} (python"):
            client(claim(26))
        client.begin(claim(26, timeout=30))
        wait_until(daemon.waiters)

        keys = ("pid", "uid", "used_bytes", "outside_bytes", "wanted_bytes", "state")
        assert [[each[key] for key in keys] for each in card(daemon)["processes"]] == [
            [hog.pid, os.getuid(), 40 * MiB, 40 * MiB, 0, "CARD_PROCESS_STATE_UNLEASED"],
            [client.pid, os.getuid(), 0, 0, 26 * MiB, "CARD_PROCESS_STATE_WAITING"],
        ]
        user = pwd.getpwuid(os.getuid()).pw_name
        for command in ("status", "top"):
            rows = [set(line.split()) for line in daemon.ctl(command).splitlines()]
            assert any(row >= {str(hog.pid), user, "unleased"} for row in rows)
            assert any(row >= {str(client.pid), user, "waiting", "eval"} for row in rows)
        verdict, detail = findings(daemon)[0]
        assert (verdict, f"pid {hog.pid}" in detail) == ("note", True)

        hog.kill()
        client.result()
    calls = [line.split() for line in (tmp_path / "trace").read_text().splitlines()]
    assert not [name for pid, name, *_ in calls if pid == str(daemon.pid) and "Ctx" in name]


def test_own_memory_is_no_obstacle_and_leased_memory_counts_once(start_card):
    daemon = start_card()
    with Client(daemon) as first, Client(daemon) as second:
        first(f"{ALLOCATOR}allocate({36 * MiB})")
        first(f"out = session.create('weights', {12 * MiB}, device='cuda:0'); out.publish()")
        second(f"{ALLOCATOR}mine = session.open('weights', device='cuda:0')")
        assert (card(daemon)["used_bytes"], card(daemon)["outside_bytes"]) == (48 * MiB, 36 * MiB)
        with refused("OutOfMemory", f"pid {first.pid}"):
            second(claim(18))
        first(claim(36))
        second(claim(16))
        assert card(daemon)["outside_bytes"] == 0


def test_memory_that_outlives_its_claim_is_not_given_to_the_next(start_card):
    daemon = start_card()
    with Client(daemon) as first, Client(daemon) as second:
        first(claim(40))
        first(f"{ALLOCATOR}allocate({40 * MiB})")
        second.begin(claim(40, timeout=30))
        wait_until(daemon.waiters)
        first("room.release()")
        assert f"Outside any lease, pid {first.pid}" in daemon.waiters()[0]["explanation"]
        first("free()")
        second.result()


@pytest.mark.parametrize("lazy", [False, True])
def test_two_with_contexts_take_turns_beside_a_stranger(start_card, lazy):
    daemon = start_card(COMMPOOL_SIM_CONTEXT_BYTES="2MiB")
    with stranger(daemon, 20 * MiB), side(daemon, "first", 14) as first:
        first(f"turn = session.turn(region, lazy={lazy}); turn.release()")
        with side(daemon, "second", 14) as second:
            second(f"turn = session.turn(region, lazy={lazy})")
            for leaver, arriver in [(second, first), (first, second)] * 2:
                arriver.begin("turn.take(30) and None")
                wait_until(daemon.waiters)
                leaver("turn.release(timeout=30)")
                arriver.result()
                assert arriver("it.is_intact()")


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ({"COMMPOOL_SIM_FOREIGN_PIDS": 1}, "which the daemon cannot see"),
        ({"COMMPOOL_SIM_FAIL": "nvmlDeviceGetComputeRunningProcesses"}, "NVML error"),
    ],
)
def test_where_nvml_cannot_tell_only_leases_count_and_doctor_says_so(start_card, setting, why):
    daemon = start_card(**setting)
    with Client(daemon) as client, stranger(daemon, 40 * MiB):
        client(claim(60))
        verdict, detail = findings(daemon)[0]
        assert (verdict, "by leases alone" in detail, why in detail) == ("warning", True, True)
        assert [each["leased_bytes"] for each in card(daemon)["processes"]] == [60 * MiB]
        assert "only leases are known" in daemon.ctl("status")


@as_root
def test_any_user_sees_who_has_the_card_and_can_change_nothing(start_card):
    daemon = start_card()
    # No other user may be able to read the checkout.
    program = shutil.copy(COMMPOOLCTL, daemon.dir)

    def as_nobody(*words):
        return run(program, "--dir", daemon.dir, *words, user=NOBODY)

    with side(daemon, "first", 4) as holder, stranger(daemon, 20 * MiB) as hog:
        seen = json.loads(as_nobody("top", "--json", "--pool", "gpu").stdout)
        processes = seen["cards"][0]["processes"]
        assert [(each["pid"], each["leased_bytes"]) for each in processes] == [
            (hog.pid, 0),
            (holder.pid, 8 * MiB),
        ]
        assert seen["pools"] == daemon.pools()[1:]
        assert str(hog.pid) in as_nobody("status").stdout
        (lease,) = daemon.leases()
        assert lease["group_id"] not in json.dumps(seen)
        for words in (["revoke", lease["id"]], ["drain"], ["quota", "set", "uid:0", "1G"]):
            done = as_nobody(*words)
            assert (done.returncode, "no permission" in done.stderr) == (1, True)
        assert daemon.states() == {lease["id"]: "ACTIVE"}

    daemon.end()
    assert "no daemon is listening" in as_nobody("status").stderr


def test_readers_that_never_read_take_few_of_the_daemons_fds(daemon):
    def connect():
        reader = stack.enter_context(socket.socket(socket.AF_UNIX))
        reader.connect(str(daemon.dir / "status.sock"))
        return reader

    with contextlib.ExitStack() as stack:
        session = stack.enter_context(Session(daemon.client_socket))
        for _ in range(1000):  # More than a socket's buffer holds.
            label = {"id": 1, "size": 1, "name": b"n" * 256, "job": b"j" * 256}
            session.close_fd(session.lease(4096, group=label))
        before = len(daemon.fds())
        with stopped(daemon.pid):
            for _ in range(40):
                connect()
        with connect().makefile("rb") as last:
            assert last.read().count(b"n" * 256) >= 1000
        assert before < len(daemon.fds()) <= before + 16

"""Every failure rolls back: for each k, the k-th call fails, or a process dies at its k-th message.

The GPU is the simulated one. fault_client.py has the scenarios."""

import contextlib
import functools
import itertools
import json
import select
import signal
import subprocess
import sys

import pytest

from control import Control
from fault_client import Faults
from harness import BUILD, SUPPORT, Daemon, MiB, wait_until

INJECTOR = BUILD / "tests" / "lib" / "libcommpool_fault_injector.so"

each_scenario = pytest.mark.parametrize("scenario", ["connect", "train", "name", "hand_off"])
each_device = pytest.mark.parametrize("device", ["cpu", "cuda:0"])


class Rig:
    """A daemon and one client, each with an injector."""

    def __init__(self, stack, scratch, scenario, device):
        self._stack, self._scratch = stack, scratch
        self.what = {"scenario": scenario, "device": device}
        self.daemon_faults = Faults(scratch / "daemon")
        self.daemon = self._start_daemon(None)
        self.control = stack.enter_context(Control(self.daemon))

    def _start_daemon(self, dir):
        env = {"LD_PRELOAD": str(INJECTOR), "COMMPOOL_FAULTS": str(self._scratch / "daemon")}
        return self._stack.enter_context(Daemon("--warm-for", "0", sim=True, env=env, dir=dir))

    def restart_daemon(self):
        self.daemon = self._start_daemon(self.daemon.dir)
        self.control = self._stack.enter_context(Control(self.daemon))

    def start_client(self, hand_off_timeout):
        Faults(self._scratch / "client")
        env = self.daemon.env | {
            "COMMPOOL_FAULTS": str(self._scratch / "client"),
            "HAND_OFF_TIMEOUT": str(hand_off_timeout),
        }
        command = [sys.executable, SUPPORT / "fault_client.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.client = self._stack.enter_context(subprocess.Popen(command, env=env, **pipes))
        self._stack.callback(self.client.kill)

    def tell(self, command, **options):
        print(json.dumps([command, options]), file=self.client.stdin, flush=True)

    def has_answered(self):
        return bool(select.select([self.client.stdout], [], [], 0)[0])

    def answer(self):
        return json.loads(self.client.stdout.readline())

    def ask(self, command, **options):
        self.tell(command, **options)
        return self.answer()

    def state(self, with_client=True):
        """All that could leak. The client's session is open, so its end hides nothing."""
        pools = self.control.list("pools")
        kinds = ("socket", "pidfd", "memfd")
        return {
            "bytes": sum(pool.leased_bytes + pool.idle_bytes for pool in pools),
            "waiters": len(self.control.list("waiters")),
            "sessions": self.control.call("GetDaemon", "Daemon").session_count,
            "fds": sum(any(kind in fd for kind in kinds) for fd in self.daemon.fds()),
            **(self.ask("holdings") if with_client else {}),
        }

    def settle(self, start, why):
        # A buffer that was published stays so, as it should.
        if self.what["scenario"] == "name" and "slabs" in start:
            self.ask("unlink", device=self.what["device"])
        try:
            wait_until(lambda: self.state("slabs" in start) == start)
        except AssertionError:
            assert self.state("slabs" in start) == start, why

    def succeed(self):
        """Runs the scenario with no fault. A short timeout may pass on a loaded machine."""
        for _ in range(10):
            error = self.ask("run", **self.what)["error"]
            if not (error and error.startswith("Timeout") and self.what["scenario"] == "hand_off"):
                break
        assert error is None

    def fail_each_call(self, attempt, names):
        """`attempt(k, only)` returns the call that it hit and the client's error.

        Threads make their calls in another order each time, so counting them all can step over
        one. The calls in `names` are therefore also counted by themselves, and must be hit.
        """
        # If one side of a hand-off fails before they have met, the other waits this out.
        self.start_client(hand_off_timeout=0.3)
        start = self.warm_up()

        def checked(k, only=""):
            for _ in range(10):
                hit, error = attempt(k, only)
                self.settle(start, (k, hit, error))
                self.succeed()
                if hit or not error:
                    return hit
            raise AssertionError(f"with no fault: {error}")

        each_k(checked)
        for name in names:
            each_k(functools.partial(checked, only=name), expected=[name])

    def warm_up(self):
        """Returns the state between scenarios."""
        self.ask("unlink", device="cpu")
        fds = self.state(with_client=False)["fds"]
        self.succeed()
        wait_until(lambda: (now := self.state(False))["fds"] == fds and now["bytes"] == 0)
        return self.state()


@pytest.fixture
def rig(tmp_path, scenario, device):
    with contextlib.ExitStack() as stack:
        yield Rig(stack, tmp_path, scenario, device)


def each_k(attempt, expected=("sendmsg", "recvmsg")):
    """Calls `attempt(k)`, which returns the call that it hit, until k is past the last call."""
    assert set(expected) <= set(itertools.takewhile(bool, map(attempt, itertools.count(1))))


@each_device
@each_scenario
def test_the_clients_kth_call_fails(rig, device, scenario):
    def attempt(k, only):
        outcome = rig.ask("run", k=k, only=only, **rig.what)
        return outcome["hit"], outcome["error"]

    names = [] if scenario == "connect" else ["mmap" if device == "cpu" else "cuMemMap"]
    if (scenario, device) == ("train", "cuda:0"):
        names += ["ncclCommRegister", "ncclCommDeregister", "cuMemCreate"]
    rig.fail_each_call(attempt, names)


@each_device
@each_scenario
def test_the_daemons_kth_call_fails(rig, device, scenario):
    def attempt(k, only):
        rig.daemon_faults.arm(k, only=only)
        outcome = rig.ask("run", **rig.what)
        return rig.daemon_faults.disarm(), outcome["error"]

    names = ["write"]  # Of the record.
    if scenario != "connect":
        names.append("memfd_create" if device == "cpu" else "cuMemCreate")
    rig.fail_each_call(attempt, names)


@each_device
@each_scenario
def test_the_client_dies_after_its_kth_message(rig, device, scenario):
    start = rig.state(with_client=False)
    rig.start_client(hand_off_timeout=20)
    rig.ask("disconnect")  # Or the parent's heartbeat could be the k-th message.

    def attempt(k):
        outcome = rig.ask("run_in_child", k=k, **rig.what)
        assert outcome["status"] == (-signal.SIGKILL if outcome["hit"] else 0)
        if scenario == "name":
            wait_until(lambda: not any(lease.holders for lease in rig.control.list("leases")))
            for lease in rig.control.list("leases"):
                assert lease.published
                rig.daemon.grpcurl("ReleaseLease", {"id": lease.id})
        rig.settle(start, (k, outcome))
        return outcome["hit"]

    each_k(attempt)


@pytest.mark.parametrize(
    ("scenario", "device"),
    [("connect", "cpu"), ("train", "cuda:0"), ("name", "cpu"), ("hand_off", "cpu")],
)
def test_the_daemon_dies_after_its_kth_message_and_the_client_never_knows(rig):
    rig.start_client(hand_off_timeout=20)
    start = rig.warm_up()

    def attempt(k):
        rig.daemon_faults.arm(k, signal.SIGKILL)
        rig.tell("run", **rig.what)
        wait_until(lambda: rig.daemon.process.poll() is not None or rig.has_answered(), timeout=30)
        if hit := rig.daemon_faults.disarm():
            rig.daemon.process.wait()
            rig.restart_daemon()
        assert rig.answer()["error"] is None, (k, hit)
        rig.settle(start, (k, hit))
        return hit

    each_k(attempt)


def run_client(daemon, script, **env):
    prelude = "import commpool, ctypes, os, resource\nsession = commpool.connect()\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + script],
        env=daemon.env | env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize(
    ("exhaust", "relieve", "words"),
    [
        (
            "resource.setrlimit(resource.RLIMIT_NOFILE, (3, most))",
            "resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))",
            "too many open files",
        ),
        (
            "resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20), -1))",
            "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
            "cannot map a slab",
        ),
    ],
    ids=["fds", "memory"],
)
def test_a_client_that_runs_out_holds_nothing_and_can_try_again(
    start_daemon, exhaust, relieve, words
):
    daemon = start_daemon("--host-limit", "512MiB")
    errors = run_client(
        daemon,
        f"""
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
group = session.group("dp")
{exhaust}
for take in group.acquire, lambda size: session.create("weights", size):
    try:
        take(512 << 20)
    except commpool.Error as error:
        print(error)
{relieve}
session.claim(512 << 20).release()
session.create("weights", 1), group.acquire(1)
""",
    )
    assert [words in error for error in errors] == [True, True], errors


def test_a_client_whose_gpu_disappears_gets_errors_and_gives_all_back(start_daemon):
    daemon = start_daemon("--gpu-limit", "8MiB", sim=True)
    errors = run_client(
        daemon,
        """
group = session.group("dp", "cuda:0")
buffers = [group.acquire(2 << 20), session.create("weights", 1, "cuda:0")]
cuda = ctypes.CDLL("libcuda.so.1")
for call in b"cuEventRecord", b"cuEventQuery", b"cuStreamIsCapturing", b"cuMemMap":
    cuda.commpool_sim_fail(call, ctypes.c_int64(0), 719)
for call in lambda: group.acquire(4 << 20), buffers[1].publish:
    try:
        call()
    except commpool.Error as error:
        print(error)
del buffers, call
group.close()
session.claim(8 << 20, "cuda:0")
""",
    )
    assert len(errors) == 2, errors


def test_a_daemon_whose_gpu_has_disappeared_serves_the_rest(start_daemon):
    first = start_daemon(sim=True)
    script = """
import commpool, sys
session = commpool.connect()
lost, kept = (session.group("dp", device) for device in ("cuda:1", "cuda:0"))
buffers = [lost.acquire(1), kept.acquire(1)]
print(flush=True)
input()
buffers.append(kept.acquire(4 << 20, timeout=30))
try:
    lost.acquire(4 << 20)
except commpool.NotFound as error:
    print(error, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=first.env, **pipes) as client:
        client.stdout.readline()
        first.stop()
        second = start_daemon(sim=True, dir=first.dir, env={"CUDA_VISIBLE_DEVICES": "0"})
        print(file=client.stdin, flush=True)
        assert "no pool" in client.stdout.readline()
        assert [pool["leased_bytes"] for pool in second.pools()] == [0, 6 * MiB]
        assert "its pool is gone" in second.log()
        print(file=client.stdin, flush=True)
    assert client.returncode == 0

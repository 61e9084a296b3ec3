"""A region never loses a byte that it was told to keep, whichever call of a switch fails, and
whichever process is killed or stopped at whichever message. The GPU is the simulated one."""

import contextlib
import itertools
import os
import signal

import pytest

from control import Control
from fault_client import Faults
from harness import BUILD, CallError, Daemon, wait_until
from switching import CHUNK, side

INJECTOR = BUILD / "tests" / "lib" / "libcommpool_fault_injector.so"
CHUNKS = 5  # One more than the leaver runs ahead by, so that host slabs change hands.
ROLES = ["leaver", "arriver"]


class Rig:
    """A daemon and two processes, each with an injector, and a GPU that fits one of them."""

    def __init__(self, stack, scratch):
        self._stack, self._scratch = stack, scratch
        self.faults = {role: Faults(scratch / role) for role in ["daemon", *ROLES]}
        limits = ["--gpu-limit", CHUNKS * CHUNK, "--host-limit", "64MiB"]
        self.daemon = stack.enter_context(Daemon(*limits, sim=True, env=self._injected("daemon")))
        self.watch()
        self.sides = {}
        for role in reversed(ROLES):
            self.start(role)
        self.sides["leaver"]("region.resume()")

    def watch(self):
        self.control = self._stack.enter_context(Control(self.daemon))

    def _injected(self, role):
        return {"LD_PRELOAD": str(INJECTOR), "COMMPOOL_FAULTS": str(self._scratch / role)}

    def start(self, role):
        """REQUIRES: the GPU is free. It is so again afterwards."""
        self.sides[role] = self._stack.enter_context(
            side(self.daemon, role, CHUNKS, env=self._injected(role))
        )
        self.sides[role]("turn = session.turn(region); turn.release()")

    def begin_switch(self, role, k, timeout=20, **how):
        """The fault comes in `role`'s k-th call from the start of its part."""
        if role != "leaver":
            self.faults[role].arm(k, **how)
        self.sides["arriver"].begin(f"region.resume({timeout})")
        with contextlib.suppress(AssertionError):  # A fault may keep it from ever waiting.
            wait_until(self._has_a_waiter, timeout=0.05 if role != "leaver" else 0.4)
        if role == "leaver":
            self.faults[role].arm(k, **how)
        self.sides["leaver"].begin("region.suspend()")

    def _has_a_waiter(self):
        """It asks the leaver, since the daemon may be stopped at any moment."""
        return self.sides["leaver"]("turn.wanted")

    def check_and_go_back(self):
        """Whatever state they are in, each can be resumed, and has its bytes."""
        for leaving, coming in ROLES, reversed(ROLES):
            self.sides[leaving]("region.suspend()")
            self.sides[coming]("region.resume(20)")
            assert self.sides[coming]("it.is_intact()"), coming
        whole = [CHUNKS * CHUNK] * 2
        wait_until(lambda: [pool.leased_bytes for pool in self.control.list("pools")[:2]] == whole)


@pytest.fixture
def rig(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Rig(stack, tmp_path)


def failed(client):
    try:
        client.result()
    except CallError:
        return True
    return False


def each_k(attempt):
    """The names of the calls that were hit, until k is past the last."""
    return set(itertools.takewhile(bool, map(attempt, itertools.count(1))))


@pytest.mark.parametrize(
    ("role", "calls"),
    [
        ("leaver", {"sendmsg", "recvmsg", "cuMemcpyDtoHAsync", "cuEventSynchronize"}),
        ("arriver", {"sendmsg", "recvmsg", "cuMemcpyHtoDAsync", "cuMemCreate", "cuMemMap"}),
        ("daemon", {"sendmsg", "recvmsg", "write"}),
    ],
)
def test_the_kth_call_of_a_switch_fails(rig, role, calls):
    def attempt(k):
        rig.begin_switch(role, k)
        leaver_failed = failed(rig.sides["leaver"])
        if leaver_failed:
            rig.sides["leaver"]("region.suspend()")
        if failed(rig.sides["arriver"]):
            assert rig.sides["arriver"]("region.suspended")
        hit = rig.faults[role].disarm()
        rig.check_and_go_back()
        return hit

    assert calls <= each_k(attempt)


def test_the_kth_call_of_a_first_suspend_fails_and_leaves_the_region_in_place(rig):
    """A first one also has slabs made, and maps and pins them."""
    leaver = rig.sides["leaver"]
    rig.sides["arriver"].kill()

    def attempt(k):
        leaver("region.close(); it.buffer.release()")
        leaver("it = Filled(session, 'again', 2); region = it.region")
        rig.faults["leaver"].arm(k)
        leaver.begin("region.suspend()")
        stayed = failed(leaver)
        hit = rig.faults["leaver"].disarm()
        assert leaver("region.suspended") != stayed or hit.endswith("msg"), hit
        leaver("region.resume(20)")
        assert leaver("it.is_intact()"), hit
        return hit

    assert {"mmap", "cuMemHostRegister", "cuCtxSynchronize"} <= each_k(attempt)


@pytest.mark.parametrize("role", ROLES)
def test_one_side_dies_after_its_kth_message(rig, role):
    other = rig.sides[ROLES[role == "leaver"]]

    def attempt(k):
        rig.begin_switch(role, k, signal=signal.SIGKILL)
        other.result()
        wait_until(lambda: rig.faults[role].was_hit() or rig.sides[role].has_answered())
        if not (hit := rig.faults[role].disarm()):
            return hit
        rig.sides[role].kill()
        other("region.resume(20)")
        assert other("it.is_intact()"), k
        other("region.suspend()")
        rig.start(role)
        rig.sides["leaver"]("region.resume()")
        return hit

    assert each_k(attempt) == {"sendmsg", "recvmsg"}


@pytest.mark.parametrize("role", ROLES)
def test_one_side_is_stopped_after_its_kth_message_and_the_other_does_not_hang(rig, role):
    stopped, other = rig.sides[role], rig.sides[ROLES[role == "leaver"]]

    def attempt(k):
        rig.begin_switch(role, k, timeout=0.5 if role == "leaver" else 20, signal=signal.SIGSTOP)
        assert not failed(other) or (role == "leaver" and other("region.suspended"))
        wait_until(lambda: rig.faults[role].was_hit() or stopped.has_answered())
        if hit := rig.faults[role].disarm():
            os.waitid(os.P_PID, stopped.pid, os.WSTOPPED | os.WNOWAIT)
            os.kill(stopped.pid, signal.SIGCONT)
        stopped.result()
        rig.check_and_go_back()
        return hit

    assert each_k(attempt) == {"sendmsg", "recvmsg"}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_daemon_goes_away_after_its_kth_message_and_neither_side_knows(rig, how):
    def attempt(k):
        rig.begin_switch("daemon", k, signal=how)
        ended = [each.has_answered for each in rig.sides.values()]
        wait_until(lambda: rig.faults["daemon"].was_hit() or all(each() for each in ended))
        hit = rig.faults["daemon"].disarm()
        if hit and how == signal.SIGKILL:
            rig.daemon.process.wait()
            rig.daemon.start()
            rig.watch()
        elif hit:
            os.waitid(os.P_PID, rig.daemon.pid, os.WSTOPPED | os.WNOWAIT)
            os.kill(rig.daemon.pid, signal.SIGCONT)
        for each in rig.sides.values():
            each.result()
        rig.check_and_go_back()
        return hit

    assert each_k(attempt) == {"sendmsg", "recvmsg"}

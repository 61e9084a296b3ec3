"""Jobs of the last release, with its real library, while its daemon is replaced by this one."""

import contextlib
import re
import signal

import pytest

import commpool
import released
from client_process import Client
from harness import COMMPOOLCTL, COMMPOOLD, MiB, run, stopped, wait_until

pytestmark = [
    pytest.mark.skipif(not released.is_in_history(), reason="needs the last release's commit"),
    pytest.mark.timeout(900),  # The first run builds it.
]


@pytest.fixture(scope="module")
def old():
    return released.build()


@pytest.fixture
def daemon(start_daemon, old):
    flags = ("--host-limit", "64MiB", "--gpu-limit", "16MiB")
    return start_daemon(*flags, sim=True, program=old / "bin/commpoold")


@pytest.fixture
def old_job(daemon, old):
    """Starts processes that have the released package and library."""

    def start():
        settings = {"PYTHONPATH": str(old / "python"), "COMMPOOL_NAMESPACE": "run"}
        job = jobs.enter_context(Client(daemon, **settings))
        maps = job("open('/proc/self/maps').read()").splitlines()
        assert {line.split()[-1] for line in maps if "libcommpool.so" in line} == {
            str(old.resolve() / "lib/libcommpool.so.0")
        }
        return job

    with contextlib.ExitStack() as jobs:
        yield start


HOLD_ONE_OF_EACH = f"""
from switching import Filled

def publish(number):
    with session.draft('policy', 4, version=number) as draft:
        memoryview(draft)[:] = b'v%03d' % number
        draft.publish()

group = session.group('dp')
buffers = [group.acquire({MiB}) for _ in range(2)]
for index, buffer in enumerate(buffers):
    memoryview(buffer)[-1] = 7 + index
claim = session.claim({4 * MiB})
weights = Filled(session, 'weights', 3, seed=1)
turn = session.turn(weights.region, extra={4 * MiB})
turn.take(10)
moments = Filled(session, 'moments', 2, seed=9)
moments.region.suspend()
publish(1)
first = session.fetch('policy')
"""


def accounts(daemon):
    """By gRPC's reflection, since commpoolctl need not know an older daemon."""
    same = ("id", "kind", "state", "pool", "sizeBytes", "name", "group", "tenant", "holders")
    leases = daemon.grpcurl("ListLeases")["leases"]
    return [{field: lease[field] for field in same} for lease in leases]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_job_keeps_all_that_it_holds_and_goes_on_to_use_it(daemon, old_job, how):
    job = old_job()
    job(HOLD_ONE_OF_EACH)
    before = accounts(daemon)
    assert len({lease["kind"] for lease in before}) >= 5

    with stopped(job.pid):  # So that the new daemon has only the record to go by.
        daemon.end(how)
        daemon.program = COMMPOOLD
        daemon.start()
        assert [lease | {"state": ""} for lease in accounts(daemon)] == [
            lease | {"state": ""} for lease in before
        ]
    wait_until(lambda: accounts(daemon) == before)

    assert job("[memoryview(buffer)[-1] for buffer in buffers]") == [7, 8]
    job(f"group.acquire({8 * MiB}).release()")

    leased = daemon.pool()["leased_bytes"]
    job(f"claim.resize({6 * MiB})")
    assert daemon.pool()["leased_bytes"] == leased + 2 * MiB

    with Client(daemon, COMMPOOL_NAMESPACE="run") as new_job:
        assert new_job("bytes(session.fetch('policy', timeout=10)).decode()") == "v001"
        job("publish(2)")
        assert new_job("bytes(session.fetch('policy')).decode()") == "v002"
        assert job("bytes(first).decode()") == "v001"

        assert job("weights.is_intact()")
        new_job.begin(f"whole = session.claim({16 * MiB}, 'cuda:0', 30)")
        wait_until(lambda: job("turn.wanted"))
        job("turn.release(10)")
        new_job.result()
    job("turn.take(10); moments.region.resume(10)")
    assert job("[weights.is_intact(), moments.is_intact()]") == [True, True]

    job("session.unlink('policy')")
    job.kill()
    wait_until(lambda: not daemon.leases())


def test_a_job_that_waits_is_served_by_the_new_daemon(daemon, old_job):
    holder, waiter = old_job(), old_job()
    holder(f"claim = session.claim({60 * MiB})")
    waiter.begin(f"session.group('dp').acquire({8 * MiB}, timeout=60).size")
    wait_until(lambda: daemon.grpcurl("ListWaiters")["waiters"])
    daemon.program = COMMPOOLD
    daemon.restart()
    wait_until(daemon.waiters)
    holder("claim.release()")
    assert waiter.result() == 8 * MiB


def test_this_library_is_refused_by_the_released_daemon_until_that_is_upgraded(daemon):
    with pytest.raises(commpool.Unavailable, match=r"older than this library.*Upgrade the daemon"):
        commpool.connect(daemon.dir)
    daemon.program = COMMPOOLD
    daemon.restart()
    commpool.connect(daemon.dir).close()


def test_this_commpoolctl_says_to_upgrade_the_released_daemon(daemon):
    status, doctor = (run(COMMPOOLCTL, word, env=daemon.env) for word in ("status", "doctor"))
    assert status.returncode == 1
    assert "older than this commpoolctl. Upgrade it." in status.stderr
    assert re.search(r"^warning +versions .*protocol 1", doctor.stdout, re.MULTILINE)

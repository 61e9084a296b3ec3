"""Named buffers, through the Python package. names_test.cc has the ledger's rules."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import commpool
from client_process import Client
from control import Control
from harness import MiB, wait_until


def publish(session, name="weights", data=b"seven", **options):
    buffer = session.create(name, len(data), **options)
    memoryview(buffer)[:] = data
    buffer.publish()
    return buffer


def test_a_writer_that_dies_before_publishing_leaves_nothing_and_its_readers_are_told(
    daemon, session
):
    with ThreadPoolExecutor(1) as pool, Control(daemon) as control, Client(daemon) as process:
        process("buffer = session.create('weights', 5, ttl=60)")
        with pytest.raises(commpool.NotFound, match=f"pid {process.pid}.* has not published"):
            session.open("weights")
        reader = pool.submit(session.open, "weights", timeout=60)
        wait_until(lambda: control.list("waiters"))
        process.kill()
        with pytest.raises(commpool.Unavailable, match="died before publishing"):
            reader.result()
    wait_until(lambda: daemon.pool()["leased_bytes"] + daemon.pool()["idle_bytes"] == 0)
    publish(session)


def test_the_ttl_ends_a_buffer_that_nobody_has_open_though_its_session_beats(daemon, session):
    publish(session, ttl=0.2).release()
    wait_until(lambda: not daemon.leases())
    with pytest.raises(commpool.Timeout, match="has published nothing of that name"):
        session.open("weights", timeout=0.05)


def test_releasing_twice_harms_no_other_holder(daemon, session):
    written = publish(session)
    first, second = session.open("weights"), session.open("weights")
    session.unlink("weights")
    for _ in range(2):
        written.release()
        first.release()
    # Were the slab free, this would get it warm and write over it.
    publish(session, "other", b"eight")
    assert bytes(second) == b"seven"
    assert [lease["name"] for lease in daemon.leases()] == ["weights", "other"]


def test_a_readers_write_changes_only_its_own_copy(session):
    written = publish(session)
    np.from_dlpack(session.open("weights"))[:] = 0
    assert bytes(written) == bytes(session.open("weights")) == b"seven"


def test_a_view_outlives_its_buffer_and_its_session(daemon):
    with commpool.connect(daemon.dir) as session:
        publish(session)
        view = memoryview(session.open("weights"))
        session.unlink("weights")
    assert bytes(view) == b"seven"
    view.release()
    assert not daemon.leases()


def test_an_operators_lease_is_shared_for_writing_and_is_not_taken_from_those_attached(
    daemon, session
):
    request = {"pool": "host", "name": "by-hand", "size_bytes": MiB, "ttl": "60s"}
    lease = daemon.grpcurl("AcquireLease", request)
    first, second = session.attach("by-hand"), session.attach("by-hand")
    memoryview(first)[-1] = 7
    daemon.grpcurl("ReleaseLease", {"id": lease["id"]})
    assert (len(second), memoryview(second)[-1]) == (MiB, 7)
    assert daemon.pool()["leased_bytes"] == MiB
    session.close()
    assert daemon.pool()["leased_bytes"] == 0


def test_misuse_gets_a_typed_error_and_changes_nothing(daemon, session):
    publish(session)
    draft = session.create("draft", 1)
    session.unlink("draft")
    before = daemon.pool()
    for error, words, call in [
        (commpool.AlreadyExists, "already has a lease named", lambda: session.create("weights", 1)),
        (commpool.NotFound, "no buffer of that name", lambda: session.unlink("missing")),
        (commpool.NotFound, "Pass timeout=", lambda: session.open("missing")),
        (commpool.FailedPrecondition, "open it", lambda: session.attach("weights")),
        (commpool.FailedPrecondition, "not a hand-off", lambda: session.receive("weights")),
        (commpool.FailedPrecondition, "unlinked", draft.publish),
        (commpool.InvalidArgument, "empty", lambda: session.create("", 1)),
        (commpool.InvalidArgument, "the most is 256", lambda: session.open("x" * 257)),
        (commpool.InvalidArgument, "null", lambda: session.create("a\0b", 1)),
        (commpool.InvalidArgument, "surrogate", lambda: session.open("\ud800")),
        (commpool.InvalidArgument, "size|byte", lambda: session.create("new", 0)),
        (commpool.InvalidArgument, "negative", lambda: session.claim(-1)),
        (commpool.InvalidArgument, "time to live", lambda: session.create("new", 1, ttl=0)),
        (commpool.InvalidArgument, "limits.ttl", lambda: session.create("new", 1, ttl=1e6)),
        (commpool.InvalidArgument, "timeout", lambda: session.open("new", timeout=float("nan"))),
        (commpool.InvalidArgument, "unknown device", lambda: session.claim(1, "gpu")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert daemon.pool() == before

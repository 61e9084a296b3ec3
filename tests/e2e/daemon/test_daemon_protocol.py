"""The session socket under good, bad and careless clients."""

import contextlib
import fcntl
import mmap
import os
import random
import select
import socket

import pytest

from harness import CallError, MiB, refused, wait_until
from raw_session import Reply, Session, group


@pytest.fixture
def session(daemon):
    with Session(daemon.client_socket) as session:
        yield session


@pytest.mark.parametrize("version", [1, 2, 99])
def test_handshake_comes_first_and_gives_the_daemons_own_version(daemon, version):
    with Session(daemon.client_socket, hello=False) as session:
        with refused("FAILED_PRECONDITION", "hello"):
            session.lease(MiB)
        welcome = session.call(hello={"protocol_version": version}).welcome
        assert (welcome.protocol_version, welcome.has_regions, welcome.has_versions) == (2, 1, 1)
        with refused("FAILED_PRECONDITION", "once"):
            session.call(hello={"protocol_version": 1})
        session.call(goodbye={})
        assert session.socket.recv(1) == b""


def test_whatever_names_no_job_gets_the_sessions(start_daemon):
    daemon = start_daemon("--lease-ttl", "10m", sim=True)
    gpu = daemon.grpcurl("ListPools")["pools"][1]["name"]
    with Session(daemon.client_socket, hello=False) as session:
        session.call(hello={"protocol_version": 2, "job": b"mine"})
        session.open_gpu(gpu)
        room, region = {"pool": gpu, "size_bytes": 2 * MiB}, group("weights", id=2)
        session.lease(MiB)
        session.call(claim_room=room)
        session.call(claim_room=room | {"use": "CLAIM_USE_PROMISE"})
        session.call(claim_room=room | {"use": "CLAIM_USE_REGION", "group": region})
        session.call(park_chunk={"gpu": gpu, "size_bytes": 2 * MiB, "label": region})
        session.call(create_buffer=room | {"name": b"notes", "ttl_ms": 1000})
        session.lease(MiB, group=group(id=3, job="its own"))
        session.call(heartbeat={"regions": [{"label": region, "pool": gpu}]})
        assert [lease["job"] for lease in daemon.leases()] == ["mine"] * 6 + ["its own"]
        assert [each["job"] for each in daemon.grpcurl("ListRegions")["regions"]] == ["mine"]
        groups = daemon.grpcurl("ListGroups")["groups"]
        assert [each["job"] for each in groups] == ["mine", "its own"]


ROOM = {"pool": "host", "size_bytes": MiB}
ADVISED = {
    "Pass timeout= to wait, or raise the limit.": {"claim_room": ROOM},
    "Wait longer, or raise the limit.": {"claim_room": ROOM | {"timeout_ms": 1}},
    "Ask for less, or raise the limit.": {"resize_claim": {"lease_id": 1, "size_bytes": 2 * MiB}},
    "Pass timeout= to wait for it.": {"open_buffer": {"pool": "host", "name": b"absent"}},
    "Unlink it, or choose another name or namespace.": {
        "create_buffer": ROOM | {"name": b"notes", "ttl_ms": 1000}
    },
}


@pytest.mark.parametrize("version", [1, 2])
def test_advice_is_a_field_for_a_client_that_reads_it(start_daemon, version):
    daemon = start_daemon("--host-limit", "1M", "--lease-ttl", "10m")
    with Session(daemon.client_socket, hello=False) as session:
        session.call(hello={"protocol_version": version})
        session.call(claim_room=ROOM | {"size_bytes": 1})
        session.call(create_buffer=ROOM | {"size_bytes": 1, "name": b"notes", "ttl_ms": 1000})
        for advice, call in ADVISED.items():
            session.send(**call)
            error = Reply.FromString(session.socket.recv(1 << 16)).error
            if version == 1:
                assert (error.message.endswith(f". {advice}"), error.advice) == (True, "")
            else:
                assert (error.message[-1], error.advice) == (".", advice)
                assert advice not in error.message


def test_host_slab_is_a_sealed_untouched_memfd_of_whole_pages(session):
    assert session.call(open_pool={"pool": "host"}).pool.granularity_bytes == mmap.PAGESIZE
    slab = session.lease(MiB + 1)
    status = os.fstat(slab.fd)
    assert slab.size == status.st_size == MiB + mmap.PAGESIZE
    assert status.st_blocks == 0
    assert "commpool" in os.readlink(f"/proc/self/fd/{slab.fd}")
    for size in (0, 2 * MiB):
        with pytest.raises(PermissionError):
            os.ftruncate(slab.fd, size)
    with pytest.raises(PermissionError):
        fcntl.fcntl(slab.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)


def test_operator_sees_the_holder_its_labels_and_its_registration(daemon, session):
    slab = session.lease(MiB, group=group("größe", id=2**64 - 1, job="train", rank=2, size=4))
    session.register(slab, [b"dp", b"tp"], "REGISTRATION_SYMMETRIC")
    expected = {
        "id": slab.id,
        "holders": [{"pid": os.getpid()}],
        "group": "größe",
        "group_id": str(2**64 - 1),
        "job": "train",
        "rank": 2,
        "group_size": 4,
        "origin": "SLAB_ORIGIN_DAEMON",
        "registration": "REGISTRATION_SYMMETRIC",
        "communicators": ["dp", "tp"],
    }
    [lease] = daemon.leases()
    assert {key: lease[key] for key in expected} == expected
    assert lease["tenant"].split("/")[0] == f"uid:{os.geteuid()}"


def test_bad_requests_get_typed_errors_and_change_nothing(daemon, session):
    slab = session.lease(MiB)
    gone = session.lease(MiB)
    session.release(gone)
    before = daemon.pools(), daemon.states()

    def lease(**fields):
        base = {"pool": "host", "size_bytes": 1, "trade": [{"lease_id": slab.id}]}
        return {"lease_slab": base | fields}

    def register(**fields):
        return {"register_slab": {"lease_id": slab.id, "registration": 2} | fields}

    for call, code, words in [
        (lease(size_bytes=0), "INVALID_ARGUMENT", "at least 1"),
        (lease(size_bytes=2**64 - 1), "INVALID_ARGUMENT", "too large"),
        (lease(pool="GPU-\x1b"), "NOT_FOUND", r'no pool "GPU-\x1b"'),
        (lease(pool="p" * 60_000), "INVALID_ARGUMENT", "too long"),
        (lease(group=group(b"\xff")), "INVALID_ARGUMENT", "not UTF-8"),
        (lease(group=group(job="j" * 257)), "INVALID_ARGUMENT", "too long"),
        (lease(group=group(rank=2, size=2)), "INVALID_ARGUMENT", "no rank 2"),
        (lease(origin=9), "INVALID_ARGUMENT", "origin"),
        (lease(origin="SLAB_ORIGIN_CLIENT"), "INVALID_ARGUMENT", "GPU"),
        (lease(trade=[{"lease_id": slab.id}, {"lease_id": gone.id}]), "NOT_FOUND", "no lease"),
        (register(registration=1), "INVALID_ARGUMENT", "local or symmetric"),
        (register(communicators=[b"\xc0"]), "INVALID_ARGUMENT", "not UTF-8"),
        (register(communicators=[b"c"] * 257), "INVALID_ARGUMENT", "at most 256"),
        (register(lease_id=gone.id), "NOT_FOUND", "no lease"),
        ({"release_slabs": {"slabs": [{"lease_id": gone.id}]}}, "NOT_FOUND", "no lease"),
        ({"deposit_slab": {"lease_id": slab.id}}, "INVALID_ARGUMENT", "fd"),
        ({"open_pool": {"pool": "nowhere"}}, "NOT_FOUND", "this daemon has host"),
        ({}, "UNSUPPORTED", "does not know this call"),
    ]:
        with refused(code, words):
            session.call(**call)
    assert (daemon.pools(), daemon.states()) == before


def test_malformed_packets_are_answered_and_the_session_goes_on(daemon, session):
    slab = session.lease(MiB)
    for packet, words in [(b"\xff" * 9, "not a SessionRequest"), (bytes(70_000), "too long")]:
        session.socket.send(packet)
        with refused("INVALID_ARGUMENT", words):
            session.receive()

    with Session(daemon.client_socket) as noisy:
        noise = random.Random(0)
        for _ in range(2000):
            noisy.socket.send(noise.randbytes(noise.randrange(1, 40)))
            with contextlib.suppress(CallError):
                noisy.receive()
    assert daemon.states() == {slab.id: "ACTIVE"}


def test_fds_are_as_before_once_clients_have_gone(daemon):
    before = daemon.fds()
    with Session(daemon.client_socket) as session, open(os.devnull) as stray:
        session.lease(MiB)
        session.call([stray.fileno()], heartbeat={})
        with refused("INVALID_ARGUMENT", "at most one fd"):
            session.call([stray.fileno()] * 3, heartbeat={})
    Session(daemon.client_socket, hello=False).socket.close()
    Session(daemon.client_socket).socket.close()
    wait_until(lambda: daemon.fds() == before)


def test_grant_that_cannot_be_delivered_is_taken_back(start_daemon):
    daemon = start_daemon("--log-level", "debug")
    with Session(daemon.client_socket) as session:
        session.socket.shutdown(socket.SHUT_RD)
        session.ask(MiB)
        wait_until(lambda: "is released" in daemon.log())
        assert daemon.pool()["leased_bytes"] == 0


def test_client_that_never_reads_stalls_only_itself_and_loses_no_reply(daemon, session):
    with Session(daemon.client_socket) as deaf:
        sent = 0
        while select.select([], [deaf.socket], [], 0.5)[1]:
            deaf.ask(1)
            sent += 1
            # Other threads make the slabs, and no reply piles up while they lag. So wait for them.
            if sent % 100 == 0:
                session.lease(1)
            assert sent < 5000, "the daemon reads on though its replies pile up"

        assert session.lease(MiB).size == MiB
        for _ in range(sent):
            slab = deaf.grant()
            assert os.fstat(slab.fd).st_size == mmap.PAGESIZE
            deaf.close_fd(slab)
        assert daemon.pool()["lease_count"] == sent + sent // 100 + 1


def test_one_of_eight_racing_clients_gets_the_last_bytes(start_daemon):
    daemon = start_daemon("--host-limit", "1M")
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(Session(daemon.client_socket)) for _ in range(8)]
        for racer in racers:
            racer.ask(MiB)
        outcomes = []
        for racer in racers:
            try:
                outcomes.append(str(racer.grant().size))
            except CallError as error:
                outcomes.append(error.code)
        assert sorted(outcomes) == [str(MiB)] + ["OUT_OF_MEMORY"] * 7

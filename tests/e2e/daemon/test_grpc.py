"""The control socket, through stock clients: grpcurl and grpcio."""

import contextlib
import os
import resource

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import MiB, find_grpcurl, refused, run, wait_until
from raw_session import Holder, Session, group, message


def describe(daemon, *words):
    done = run(find_grpcurl(), "-plaintext", daemon.address, *words)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def watch(daemon, **request):
    """A stream of events that misses nothing from the time it is returned."""
    with grpc.insecure_channel(daemon.address) as channel:
        method = channel.unary_stream(
            "/commpool.v1.Allocator/WatchEvents", response_deserializer=message("Event").FromString
        )
        stream = method(message("WatchEventsRequest")(**request).SerializeToString(), timeout=120)
        stream.initial_metadata()
        yield stream


def summary(event):
    """Such as "ACTIVE GRANTED"."""
    state = event.lease.DESCRIPTOR.fields_by_name["state"].enum_type.values[event.lease.state]
    cause = event.DESCRIPTOR.fields_by_name["cause"].enum_type.values[event.cause]
    return f"{state.name.removeprefix('LEASE_STATE_')} {cause.name.removeprefix('EVENT_CAUSE_')}"


def test_a_leases_whole_life_with_grpcurl_alone(daemon):
    request = {"pool": "host", "name": "by-hand", "size_bytes": MiB, "ttl": "600s"}
    lease = daemon.grpcurl("AcquireLease", request)
    assert (lease["state"], lease["holders"]) == ("LEASE_STATE_ACTIVE", [])
    assert lease["tenant"].split("/")[0] == f"uid:{os.geteuid()}"

    [listed] = daemon.grpcurl("ListLeases")["leases"]
    assert (listed["id"], listed["name"], listed["sizeBytes"]) == (lease["id"], "by-hand", str(MiB))
    assert float(listed["ttlRemaining"].removesuffix("s")) < 600
    assert daemon.grpcurl("ListPools")["pools"][0]["leasedBytes"] == str(MiB)

    assert daemon.grpcurl("RenewLease", {"id": lease["id"]})["ttlRemaining"] == "600s"
    assert daemon.grpcurl("RenewLease", {"id": lease["id"], "ttl": "0.2s"})["ttl"] == "0.200s"

    wait_until(lambda: daemon.grpcurl("ListLeases")["leases"] == [])
    assert daemon.grpcurl("ListPools")["pools"][0]["leasedBytes"] == "0"
    with refused("NOT_FOUND"):
        daemon.grpcurl("RenewLease", {"id": lease["id"]})


@pytest.mark.parametrize("end", ["ReleaseLease", "RevokeLease"])
def test_operators_lease_ends_at_once_and_its_slab_is_destroyed(daemon, end):
    before = daemon.fds()
    lease = daemon.grpcurl("AcquireLease", {"pool": "host", "size_bytes": 1, "tenant": "uid:7"})
    got = daemon.grpcurl("GetLease", {"id": lease["id"]})
    assert (got["tenant"], got["ttl"]) == ("uid:7", "10s")
    daemon.grpcurl(end, {"id": lease["id"]})
    assert daemon.leases() == []
    wait_until(lambda: daemon.fds() == before)
    with refused("NOT_FOUND"):
        daemon.grpcurl(end, {"id": lease["id"]})


def test_bad_input_gets_the_usual_codes_and_changes_nothing(start_daemon):
    daemon = start_daemon("--host-limit", "8M", "--lease-ttl", "10m")
    good = {"pool": "host", "size_bytes": 1}
    hog = daemon.grpcurl("AcquireLease", {"pool": "host", "name": "hog", "size_bytes": 6 * MiB})
    with Session(daemon.client_socket) as session:
        held = {"id": session.lease(MiB).id}
        before = daemon.pools(), daemon.states()
        for method, request, code, words in [
            ("AcquireLease", good | {"size_bytes": 0}, "INVALID_ARGUMENT", "at least 1"),
            ("AcquireLease", good | {"size_bytes": str(2**64 - 1)}, "INVALID_ARGUMENT", "large"),
            ("AcquireLease", good | {"pool": ""}, "INVALID_ARGUMENT", "no pool"),
            ("AcquireLease", good | {"pool": "GPU-0"}, "NOT_FOUND", "GPU-0"),
            ("AcquireLease", good | {"ttl": "0s"}, "INVALID_ARGUMENT", "ttl"),
            ("AcquireLease", good | {"ttl": "-0.5s"}, "INVALID_ARGUMENT", "ttl"),
            ("AcquireLease", good | {"ttl": "9000000000s"}, "INVALID_ARGUMENT", "ttl"),
            ("AcquireLease", good | {"name": "n" * 257}, "INVALID_ARGUMENT", "name is too long"),
            ("AcquireLease", good | {"tenant": "t" * 257}, "INVALID_ARGUMENT", "tenant"),
            ("AcquireLease", good | {"name": "hog"}, "ALREADY_EXISTS", "hog"),
            ("AcquireLease", good | {"size_bytes": 2 * MiB}, "RESOURCE_EXHAUSTED", "hog (6.0 MiB)"),
            ("AcquireLease", good | {"size_bytes": 9 * MiB}, "RESOURCE_EXHAUSTED", "limit"),
            ("GetLease", {}, "INVALID_ARGUMENT", "id is required"),
            ("GetLease", {"id": 999}, "NOT_FOUND", "999"),
            ("RenewLease", {"id": 999}, "NOT_FOUND", "999"),
            ("RenewLease", {"id": hog["id"], "ttl": "-1s"}, "INVALID_ARGUMENT", "ttl"),
            ("RenewLease", held, "FAILED_PRECONDITION", f"pid {os.getpid()}"),
            ("ReleaseLease", held, "FAILED_PRECONDITION", "revoke"),
            ("ReleaseLease", {"id": 999}, "NOT_FOUND", "999"),
            ("RevokeLease", {"id": 999}, "NOT_FOUND", "999"),
            ("ListLeases", {"pool": "GPU-0"}, "NOT_FOUND", "GPU-0"),
            ("ListLeases", {"page_size": -1}, "INVALID_ARGUMENT", "page_size"),
            ("ListLeases", {"page_token": "1x"}, "INVALID_ARGUMENT", "page_token"),
            ("WatchEvents", {"pool": "GPU-0"}, "NOT_FOUND", "GPU-0"),
        ]:
            with refused(code, words):
                daemon.grpcurl(method, request)
        assert (daemon.pools(), daemon.states()) == before


def test_leases_are_filtered_by_pool_and_paged(start_daemon):
    daemon = start_daemon("--lease-ttl", "10m", sim=True)
    gpu = daemon.pools()[1]["name"]
    ids = [
        daemon.grpcurl("AcquireLease", {"pool": pool, "size_bytes": 1})["id"]
        for pool in [gpu, "host"] * 3
    ]
    request = {"pool": gpu, "page_size": 2}
    first = daemon.grpcurl("ListLeases", request)
    daemon.grpcurl("ReleaseLease", {"id": ids[2]})  # The last of that page.
    second = daemon.grpcurl("ListLeases", request | {"page_token": first["nextPageToken"]})
    assert [lease["id"] for lease in first["leases"] + second["leases"]] == ids[::2]
    assert second["nextPageToken"] == ""


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 11_000, reason="too few fds")
def test_ten_thousand_leases_with_long_labels_can_be_listed(daemon):
    with Session(daemon.client_socket) as session:
        for _ in range(10_000):
            session.close_fd(session.lease(1, group=group("g" * 256, job="j" * 256)))
        first = daemon.grpcurl("ListLeases")  # All of them would pass grpcurl's 4 MiB.
        second = daemon.grpcurl("ListLeases", {"page_token": first["nextPageToken"]})
        assert len({lease["id"] for lease in first["leases"] + second["leases"]}) == 10_000
        assert len(daemon.leases()) == 10_000


def test_watcher_sees_each_change_in_order(daemon):
    with watch(daemon) as events, Holder(daemon.client_socket) as holder:
        holder.release(holder.lease(MiB))
        daemon.grpcurl("RevokeLease", {"id": holder.lease(MiB).id})
        holder.kill()
        seen = [next(events) for _ in range(5)]
    assert [summary(event) for event in seen] == [
        "ACTIVE GRANTED",
        "RELEASED RELEASED",
        "ACTIVE GRANTED",
        "REVOKED REVOKED",
        "RELEASED HOLDER_DIED",
    ]
    assert {event.lease.holders[0].pid for event in seen} == {holder.pid}


def test_watcher_of_one_pool_sees_no_other(start_daemon):
    daemon = start_daemon(sim=True)
    gpu = daemon.pools()[1]["name"]
    with watch(daemon, pool=gpu) as events:
        for pool in ("host", gpu):
            daemon.grpcurl("AcquireLease", {"pool": pool, "size_bytes": 1})
        assert next(events).lease.pool == gpu


def test_watcher_that_never_reads_delays_nobody_and_is_told_that_it_fell_behind(daemon):
    with watch(daemon) as events, Session(daemon.client_socket) as session:
        for _ in range(25_000):
            session.release(session.lease(1, group=group("g" * 256, job="j" * 256)))
        with pytest.raises(grpc.RpcError) as caught:
            list(events)
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_daemon_ends_cleanly_and_tells_its_watchers(daemon):
    with watch(daemon) as cancelled:
        cancelled.cancel()
    with watch(daemon) as events:
        assert daemon.stop() == 0
        with pytest.raises(grpc.RpcError, match="commpoold is shutting down"):
            next(events)


@pytest.mark.parametrize("service", ["", "commpool.v1.Allocator"])
def test_health_check(daemon, service):
    reply = daemon.grpcurl("grpc.health.v1.Health/Check", {"service": service})
    assert reply == {"status": "SERVING"}


def test_stock_health_client_follows_the_daemon_to_its_end(daemon):
    request, serving = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse.SERVING
    with grpc.insecure_channel(daemon.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(request(), timeout=30).status == serving
        with pytest.raises(grpc.RpcError) as caught:
            health.Check(request(service="commpool.v1.Nothing"), timeout=30)
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND

        changes = health.Watch(request(service="commpool.v1.Allocator"), timeout=60)
        assert next(changes).status == serving
        assert daemon.stop() == 0
        assert next(changes).status == health_pb2.HealthCheckResponse.NOT_SERVING


def test_describe_is_a_manual(daemon):
    assert {"commpool.v1.Allocator", "grpc.health.v1.Health"} <= {*describe(daemon, "list").split()}
    for symbol, comment in [
        ("commpool.v1.Allocator", "// Lists the pools"),
        ("commpool.v1.Allocator.RevokeLease", "// Asks for a lease back."),
        ("commpool.v1.Pool", "// All that is charged to leases"),
        ("commpool.v1.LeaseState", "// Its holders are alive but silent"),
        ("commpool.v1.LeaseSlab", "// How long to wait for room."),
    ]:
        assert comment in describe(daemon, "describe", symbol)
    unknown = run(find_grpcurl(), "-plaintext", daemon.address, "describe", "commpool.v1.Nothing")
    assert "Symbol not found" in unknown.stderr


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_both_versions_of_reflection_are_served(daemon, version):
    method = f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    reply = daemon.grpcurl(method, {"list_services": "*"})
    assert {"name": "commpool.v1.Allocator"} in reply["listServicesResponse"]["service"]


def test_unknown_method_is_unimplemented(daemon):
    with grpc.insecure_channel(daemon.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/commpool.v1.Allocator/Nothing")(b"", timeout=10)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED

"""What an operator changes reaches every holder, waiter and newcomer, at once."""

import contextlib
import signal
import time

import grpc
import pytest

import commpool
import gates
from client_process import Client
from control import Control
from harness import CallError, KiB, MiB, refused, wait_until
from raw_session import Session, message

LIMIT = 64 * MiB


class Node:
    """A daemon with a config file."""

    def __init__(self, start_daemon, file):
        self._file = file
        file.write_text(f'host_limit = "{LIMIT}"')
        self.daemon = start_daemon("--config", file)

    def reload(self, **keys):
        before = self.daemon.log().count("reloaded")
        keys = {"host_limit": LIMIT} | keys
        self._file.write_text("".join(f'{key} = "{value}"\n' for key, value in keys.items()))
        self.daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.daemon.log().count("reloaded") > before)


@pytest.fixture
def node(start_daemon, tmp_path):
    return Node(start_daemon, tmp_path / "commpool.toml")


HOLDS = {
    "slab": "held = session.group('first').acquire(MiB)",
    "claim": "held = session.claim(MiB)",
    "buffer": "held = session.create('mine', MiB); held.publish()",
    "reader": "held = session.open('mine')",
    "newcomer": "held = None",
}
REQUESTS = [
    "session.group('second').acquire(MiB).release()",
    "session.claim(MiB).release()",
    "session.create(f'next{os.getpid()}', MiB).release()",
]
# What each change answers a holder and a newcomer, and whether it revokes.
CHANGES = {
    "drain": (lambda node: node.daemon.ctl("drain"), "ok", "Unavailable", False),
    "revoke": (lambda node: node.daemon.ctl("drain", "--revoke"), *["Unavailable"] * 2, True),
    "drain_after_revoke": (
        lambda node: [node.daemon.ctl("drain", *flags) for flags in (["--revoke"], [])],
        *["Unavailable"] * 2,
        True,
    ),
    "quota": (
        lambda node: node.daemon.ctl("quota", "set", "*", "1MiB"),
        *["OutOfMemory"] * 2,
        False,
    ),
    "reload": (lambda node: node.reload(host_limit=MiB), *["OutOfMemory"] * 2, False),
}


def answer(call):
    try:
        call()
    except CallError as error:
        return error.code
    return "ok"


def clients_of(node, stack, count):
    clients = [stack.enter_context(Client(node.daemon)) for _ in range(count)]
    for client in clients:
        client("MiB = 1 << 20")
    return clients


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_each_kind_of_holder_and_a_newcomer(node, name):
    change, to_a_holder, to_a_newcomer, revokes = CHANGES[name]
    with contextlib.ExitStack() as stack:
        clients = dict(zip(HOLDS, clients_of(node, stack, len(HOLDS)), strict=True))
        for kind, client in clients.items():
            client(HOLDS[kind])
        change(node)
        assert set(node.daemon.states().values()) == {"REVOKED" if revokes else "ACTIVE"}
        assert node.daemon.pool()["leased_bytes"] == 3 * MiB
        for kind, client in clients.items():
            answers = {answer(lambda c=client, r=request: c(r)) for request in REQUESTS}
            assert answers == {to_a_newcomer if kind == "newcomer" else to_a_holder}, kind


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_those_that_wait(node, name):
    change, to_a_holder, to_a_newcomer, _ = CHANGES[name]
    with contextlib.ExitStack() as stack:
        hog, holder, newcomer = clients_of(node, stack, 3)
        holder(HOLDS["buffer"])
        hog(f"held = session.claim({LIMIT - MiB})")
        for count, waiter in enumerate((holder, newcomer), 1):
            waiter.begin("session.claim(2 * MiB, timeout=50).release()")
            wait_until(lambda count=count: len(node.daemon.waiters()) == count)
        change(node)
        assert answer(newcomer.result) == to_a_newcomer
        hog("held.release()")
        assert answer(holder.result) == to_a_holder


@pytest.mark.parametrize("planned", [False, True])
def test_a_running_group_may_use_a_limit_that_has_been_raised(node, planned):
    with commpool.connect(node.daemon.dir) as session, session.group("dp") as group:
        group.acquire(60 * MiB).release()
        if planned:
            group.mark_step()
        with pytest.raises(commpool.OutOfMemory):
            group.acquire(80 * MiB)
        assert group.stats().reserved_bytes == 60 * MiB
        node.reload(host_limit=100 * MiB)
        group.acquire(80 * MiB).release()


def test_a_shorter_warm_for_frees_the_warm_slabs(node):
    with Session(node.daemon.client_socket) as session:
        session.release(session.lease(MiB))
        node.reload(warm_for="1h")
        assert node.daemon.pool()["idle_bytes"] == MiB
        node.reload(warm_for="0")
        wait_until(lambda: node.daemon.pool()["idle_bytes"] == 0)


def test_a_shorter_ttl_holds_for_a_session_once_it_has_been_told(node):
    def pass_a_short_ttl():
        with Session(node.daemon.client_socket) as silent:
            lease = silent.lease(MiB).id
            wait_until(lambda: node.daemon.states()[lease] == "EXPIRED")

    node.reload(lease_ttl="10m")
    with Session(node.daemon.client_socket) as session:
        node.reload(lease_ttl="200ms")
        lease = session.lease(MiB).id
        pass_a_short_ttl()
        assert node.daemon.states()[lease] == "ACTIVE"
        assert session.call(heartbeat={}).news.lease_ttl_ms == 200
        wait_until(lambda: node.daemon.states()[lease] == "EXPIRED")


def test_the_events_give_the_size_of_a_claim_that_a_group_resumes_from(daemon, session):
    with Control(daemon) as control:
        events = control.watch()
        events.initial_metadata()
        group = session.group("trainer")
        group.reserve(40 * MiB)
        group.suspend()
        group.claim(8 * MiB)
        session.create("end", 1)
        sizes = {}
        while (lease := message("Event").FromString(next(events)).lease).name != "end":
            sizes[lease.id] = 0 if "LEASE_STATE_RELEASED" in str(lease) else lease.size_bytes
    assert sum(sizes.values()) == 48 * MiB
    daemon.restart()
    assert daemon.pool()["claimed_bytes"] == 8 * MiB


@pytest.mark.parametrize("slip", ["1000", "uid1000", "uid:1000/job:4242", "uid:1000\n", "*"])
def test_no_lease_is_granted_to_a_tenant_that_cannot_exist(daemon, slip):
    with refused("INVALID_ARGUMENT", "not a tenant"):
        daemon.grpcurl("AcquireLease", {"pool": "host", "size_bytes": 1, "tenant": slip})


def test_leading_zeros_make_no_second_tenant(daemon):
    quota = {"pool": "host", "tenant": "uid:007/slurm:01", "limit_bytes": MiB}
    assert daemon.grpcurl("SetQuota", quota)["tenant"] == "uid:7/slurm:1"
    request = {"pool": "host", "size_bytes": MiB, "tenant": "uid:07/slurm:1"}
    assert daemon.grpcurl("AcquireLease", request)["tenant"] == "uid:7/slurm:1"
    with refused("RESOURCE_EXHAUSTED", "quota"):
        daemon.grpcurl("AcquireLease", request | {"tenant": "uid:7/slurm:001"})
    for things in "leases", "quotas":
        listed = daemon.grpcurl(f"List{things.title()}", {"tenant": "uid:0007/slurm:1"})
        assert len(listed[things]) == 1
    with refused("INVALID_ARGUMENT", "uid:0 twice"):
        daemon.grpcurl("CreateShare", {"tenant": "uid:0", "other_tenant": "uid:00"})


def test_a_watcher_may_ping_as_often_as_it_likes(daemon, session):
    pings = {"grpc.keepalive_time_ms": 100, "grpc.http2.max_pings_without_data": 0}
    with grpc.insecure_channel(daemon.address, list(pings.items())) as channel:
        events = channel.unary_stream("/commpool.v1.Allocator/WatchEvents")(b"", timeout=60)
        events.initial_metadata()
        time.sleep(3)  # Three pings in a quiet spell would end it.
        session.claim(1)
        assert next(events)


def acquire_in_vain(channel):
    request = message("AcquireLeaseRequest")(pool="host", size_bytes=12 * KiB)
    call = channel.unary_unary("/commpool.v1.Allocator/AcquireLease")
    with pytest.raises(grpc.RpcError) as raised:
        call(request.SerializeToString(), timeout=1)
    assert raised.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    time.sleep(0.3)  # gRPC sends the time that is left, so the daemon's deadline is a little later.


def test_a_lease_that_comes_after_its_callers_deadline_is_taken_back(start_daemon):
    daemon = start_daemon("--lease-ttl", "10m", env=gates.ENV)
    with grpc.insecure_channel(daemon.address) as channel:
        grpc.channel_ready_future(channel).result(20)
        with gates.shut(daemon, "create", 12 * KiB):
            acquire_in_vain(channel)
        wait_until(lambda: "is released" in daemon.log())
    assert daemon.leases() == []

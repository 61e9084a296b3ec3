"""The library under a daemon that is older than some of its calls."""

import socket
import tempfile
import threading
from pathlib import Path

import pytest

import commpool
from raw_session import Reply, Request

# What the first release answers. It would ignore the fields that it does not know.
RESULTS = {
    "hello": {"welcome": {"protocol_version": 1, "lease_ttl_ms": 10_000, "session_token": 1}},
    "heartbeat": {"news": {"lease_ttl_ms": 10_000}},
    "open_pool": {"pool": {"granularity_bytes": 4096, "limit_bytes": 1 << 30}},
    "claim_room": {"grant": {"lease_id": 1, "size_bytes": 4096}},
    "list_holds": {"holds": {}},
}


def serve(listener):
    with listener.accept()[0] as connection:
        while packet := connection.recv(1 << 16):
            request = Request.FromString(packet)
            reply = Reply(id=request.id, **RESULTS.get(request.WhichOneof("call"), {}))
            connection.send(reply.SerializeToString())


@pytest.fixture
def old():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as dir,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        Path(dir, "public").mkdir()
        listener.bind(f"{dir}/public/client.sock")
        listener.listen()
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        yield dir


@pytest.fixture
def session(old):
    with commpool.connect(old) as session:
        yield session


def test_a_namespace_is_never_ignored(old):
    with pytest.raises(commpool.Unsupported, match=r"too old for namespaces\. Upgrade it"):
        commpool.connect(old, namespace="run")


@pytest.mark.parametrize(
    "call",
    [
        lambda session: session.region("state"),
        lambda session: session.turn(extra=4096),
        lambda session: session.claim(4096).resize(8192),
        lambda session: session.draft("policy", 4096, version=1),
        lambda session: session.fetch("policy"),
    ],
)
def test_a_newer_call_says_to_upgrade(session, call):
    with pytest.raises(commpool.Unsupported, match=r"too old for .* Upgrade it"):
        call(session)
    session.claim(4096).release()

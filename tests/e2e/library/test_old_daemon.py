"""The library refuses a daemon that is older than itself."""

import contextlib
import socket
import threading

import pytest

import commpool
from harness import MiB, wait_until
from raw_session import Reply, Request


@contextlib.contextmanager
def older_daemon(path):
    """Listens at `path`, and welcomes each client with the version before that client's."""

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    request = Request.FromString(connection.recv(1 << 16))
                    version = request.hello.protocol_version - 1
                    welcome = {"protocol_version": version, "daemon_version": "0.0.9"}
                    connection.send(Reply(id=request.id, welcome=welcome).SerializeToString())

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)
        path.unlink()


def test_an_older_daemon_is_refused_by_new_and_running_jobs_until_it_is_upgraded(daemon, session):
    def refused():
        advice = r"^commpoold 0\.0\.9 .* is older than this library: .* Upgrade the daemon\.$"
        return pytest.raises(commpool.Unavailable, match=advice)

    def claims():
        with contextlib.suppress(commpool.Unavailable):
            return session.claim(MiB)

    session.claim(MiB)
    with daemon.away(), older_daemon(daemon.client_socket):
        with refused():
            commpool.connect(daemon.dir)
        with refused():
            session.claim(MiB, timeout=3600)
    wait_until(claims)
    assert daemon.pool()["leased_bytes"] == 2 * MiB

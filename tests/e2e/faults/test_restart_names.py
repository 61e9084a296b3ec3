"""Named buffers and hand-offs through a restart of the daemon."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import commpool
from client_process import Client
from harness import KiB, MiB, stopped, wait_until

PUBLISH = f"""
buffer = session.create('weights', {MiB}, ttl=600)
memoryview(buffer)[:4] = b'kept'
buffer.publish()
"""

# Puts the fds in its first argument where a service expects them, and becomes that service.
_PASS_FDS = """
import fcntl, os, sys
names, fds = zip(*(word.split("=") for word in sys.argv[1].split()))
for place, fd in enumerate([fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 100) for fd in fds], 3):
    os.dup2(fd, place)
for fd in map(int, fds):
    if fd > place:
        os.close(fd)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS=str(len(fds)))
os.environ.update(LISTEN_FDNAMES=":".join(names))
os.execv(sys.argv[2], sys.argv[2:])
"""


class FdStore:
    """Stands in for systemd's notify socket, and keeps fds by name as its store does."""

    def __init__(self, path):
        self.env = {"NOTIFY_SOCKET": str(path)}
        self._fds = {}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(path))
        self._socket.setblocking(False)

    def close(self):
        self._socket.close()
        for fd in self._fds.values():
            os.close(fd)

    def fds(self):
        while True:
            try:
                packet, fds, _, _ = socket.recv_fds(self._socket, 4096, 1)
            except BlockingIOError:
                return self._fds
            fields = dict(line.split("=", 1) for line in packet.decode().splitlines())
            if "FDSTOREREMOVE" in fields:
                os.close(self._fds.pop(fields["FDNAME"]))
            elif "FDSTORE" in fields:
                assert fields["FDNAME"] not in self._fds
                (self._fds[fields["FDNAME"]],) = fds

    def start(self, daemon):
        words = " ".join(f"{name}={fd}" for name, fd in self.fds().items())
        daemon.start(prefix=[sys.executable, "-c", _PASS_FDS, words], pass_fds=self._fds.values())


@pytest.fixture
def store(tmp_path_factory):
    store = FdStore(tmp_path_factory.mktemp("store") / "notify")
    yield store
    store.close()


def read(daemon, name="weights", timeout=10):
    with commpool.connect(daemon.dir) as session, session.open(name, timeout=timeout) as buffer:
        return bytes(memoryview(buffer)[:4])


def test_writer_hands_its_published_buffer_back(daemon):
    with Client(daemon) as writer:
        writer(PUBLISH)
        daemon.restart()
        assert read(daemon, timeout=None) == b"kept"
    assert read(daemon) == b"kept"


def test_reader_with_a_read_only_fd_hands_it_back_without_its_own_scribbles(daemon):
    with Client(daemon) as reader:
        with Client(daemon) as writer:
            writer(PUBLISH)
        reader("buffer = session.open('weights'); memoryview(buffer)[:4] = b'mine'")
        daemon.restart()
        assert read(daemon) == b"kept"
    assert read(daemon) == b"kept"


def test_opener_waits_for_a_stopped_holder_to_hand_the_buffer_back(daemon):
    with Client(daemon) as writer, ThreadPoolExecutor() as threads:
        writer(PUBLISH)
        with stopped(writer.pid):
            daemon.restart()
            opened = threads.submit(read, daemon, timeout=30)
            (waiter,) = wait_until(daemon.waiters)
            assert "handed its slab back" in waiter["explanation"]
        assert opened.result() == b"kept"


def test_attached_process_hands_an_operators_lease_back_for_writing(daemon):
    request = {"pool": "host", "name": "by-hand", "size_bytes": MiB, "ttl": "600s"}
    daemon.grpcurl("AcquireLease", request)
    with commpool.connect(daemon.dir) as first, first.attach("by-hand") as buffer:
        daemon.restart()
        with commpool.connect(daemon.dir) as second, second.attach("by-hand") as same:
            memoryview(same)[:4] = b"both"
        assert bytes(memoryview(buffer)[:4]) == b"both"


@pytest.mark.parametrize("last_holder", ["left before", "left in the gap", "died in the gap"])
def test_buffer_that_nobody_can_hand_back_is_lost_and_its_name_is_free(daemon, last_holder):
    with Client(daemon) as writer:
        writer(PUBLISH)
        if last_holder == "left before":
            writer("buffer.release()")
        with daemon.away():
            writer.kill() if last_holder == "died in the gap" else writer("buffer.release()")
        wait_until(lambda: daemon.pool()["leased_bytes"] == 0)
        with commpool.connect(daemon.dir) as session:
            with pytest.raises(commpool.NotFound):
                session.open("weights")
            session.create("weights", 1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_fd_store_keeps_a_buffer_that_nobody_holds_until_it_is_unlinked(store, start_daemon, how):
    daemon = start_daemon(env=store.env)
    with Client(daemon) as writer:
        writer("slab = session.group('dp').acquire(1); draft = session.create('draft', 1)")
        writer(PUBLISH)
    assert len(store.fds()) == 1
    for _ in range(2):
        daemon.end(how)
        store.start(daemon)
        assert read(daemon) == b"kept"
        assert daemon.pool()["leased_bytes"] == MiB
    with commpool.connect(daemon.dir) as session:
        session.unlink("weights")
    assert (store.fds(), daemon.leases()) == ({}, [])


@pytest.mark.parametrize("spoilt", ["record", "fd"])
def test_stored_fd_that_the_record_does_not_vouch_for_is_dropped(store, start_daemon, spoilt):
    daemon = start_daemon(env=store.env)
    with Client(daemon) as writer:
        writer(PUBLISH)
    daemon.end()
    if spoilt == "record":
        (daemon.dir / "record").unlink()
    else:
        with open(os.memfd_create("impostor"), "wb") as impostor:
            impostor.truncate(MiB)
            os.dup2(impostor.fileno(), *store.fds().values(), inheritable=False)
    store.start(daemon)
    assert (store.fds(), daemon.leases()) == ({}, [])
    wait_until(lambda: not daemon.slab_fds())


PARCELS = [bytes([number]) * (48 * KiB) for number in range(12)]


def send(daemon, readers=1, at_parcel=lambda _: None):
    with (
        commpool.connect(daemon.dir) as session,
        session.send("policy", readers=readers, bucket_bytes=64 * KiB, timeout=30) as sender,
    ):
        for number, data in enumerate(PARCELS):
            at_parcel(number)
            room = sender.next(len(data))
            memoryview(room)[: len(data)] = data
            sender.post(room, len(data))
        sender.finish()


def receive(daemon):
    received = []
    with commpool.connect(daemon.dir) as session, session.receive("policy", timeout=30) as receiver:
        for parcel, _ in receiver:
            with parcel:
                received.append(bytes(memoryview(parcel)))
    return received


@pytest.mark.parametrize("early_readers", [0, 1])
def test_handoff_that_is_waiting_for_readers_gets_them_from_the_new_daemon(daemon, early_readers):
    def holders():
        leases = daemon.grpcurl("ListLeases")["leases"]
        return [len(lease["holders"]) for lease in leases if lease["published"]]

    with ThreadPoolExecutor() as threads:
        sent = threads.submit(send, daemon, readers=2)
        readers = [threads.submit(receive, daemon) for _ in range(early_readers)]
        wait_until(lambda: holders() == [1 + early_readers])
        daemon.restart()
        readers += [threads.submit(receive, daemon) for _ in range(2 - early_readers)]
        assert [reader.result() for reader in readers] == [PARCELS, PARCELS]
        sent.result()
    wait_until(lambda: daemon.leases() == [])


def test_reader_that_is_waiting_for_a_sender_finds_it_through_the_new_daemon(daemon):
    with ThreadPoolExecutor() as threads:
        received = threads.submit(receive, daemon)
        wait_until(daemon.waiters)
        daemon.restart()
        send(daemon)
        assert received.result() == PARCELS


@pytest.mark.parametrize("back_at", [8, None], ids=["back before its end", "gone until its end"])
def test_handoff_in_progress_needs_no_daemon(daemon, back_at):
    def at_parcel(number):
        if number == 4:
            daemon.end()
        elif number == back_at:
            daemon.start()
            assert daemon.pool()["leased_bytes"] == 128 * KiB

    with ThreadPoolExecutor() as threads:
        received = threads.submit(receive, daemon)
        send(daemon, at_parcel=at_parcel)
        assert received.result() == PARCELS
    if back_at is None:
        daemon.start()
    wait_until(lambda: daemon.leases() == [])

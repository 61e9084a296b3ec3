"""What one tenant cannot do to another, nor to the daemon. A tenant here is a real second user, or
a second job of this user in a real cgroup."""

import contextlib
import fcntl
import functools
import mmap
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import commpool
from control import Control
from harness import NOBODY, MiB, refused, wait_until
from raw_session import Holder, Session, Slab

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user, and cgroups")


def own_cgroup(controller):
    """This process's directory in the v1 hierarchy of `controller`, or else in the v2 one."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path.lstrip("/") for _, controllers, path in lines}
    root = Path("/sys/fs/cgroup")
    if controller and controller in paths:
        return root / controller / paths[controller]
    return (root / "unified" if (root / "unified").exists() else root) / paths[""]


@contextlib.contextmanager
def cgroup(controller, *names):
    """Makes nested cgroups under this process's own, and yields the innermost."""
    with contextlib.ExitStack() as stack:
        path = own_cgroup(controller)
        for name in names:
            path /= name
            try:
                path.mkdir()
            except OSError as error:
                pytest.skip(f"cannot make a cgroup: {error}")
            stack.callback(path.rmdir)
        yield path


def reconnect(session, path):
    session.__exit__()
    session.__init__(path)


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--host-limit", "8MiB")


@pytest.fixture(params=["another user", "another job"])
def stranger(request, daemon):
    if request.param == "another user":
        with Holder(daemon.client_socket, uid=NOBODY) as holder:
            yield holder
        return
    job = cgroup(None, f"slurm-test-{os.getpid()}", "job_4242")
    with job as path, Holder(daemon.client_socket) as holder:
        (path / "cgroup.procs").write_text(str(holder.pid))
        holder.do(reconnect, daemon.client_socket)
        yield holder


def ask_and_read(session, **call):
    """Returns the start of the slab that the call is granted."""
    session.send(**call)
    return os.pread(session.grant().fd, 6, 0)


def open_weights():
    return {"open_buffer": {"pool": "host", "name": b"weights"}}


def publish_secret(session):
    buffer = session.create("weights", MiB)
    memoryview(buffer)[:6] = b"secret"
    buffer.publish()
    return buffer


def test_a_tenant_cannot_touch_anothers_lease_by_name_or_by_id(daemon, stranger):
    with commpool.connect(daemon.dir) as session:
        buffer = publish_secret(session)
        held = session.group("dp").acquire(MiB)
        before = [{**lease, "ttl_remaining": None} for lease in daemon.leases()]
        calls = [open_weights(), {"unlink_buffer": open_weights()["open_buffer"]}]
        for lease in before:
            id = {"lease_id": lease["id"]}
            calls += [
                {"release_slabs": {"slabs": [id]}},
                {"lease_slab": {"pool": "host", "size_bytes": MiB, "trade": [id]}},
                {"lease_slab": {"pool": "host", "size_bytes": MiB, "claim_id": lease["id"]}},
                {"register_slab": {**id, "registration": "REGISTRATION_LOCAL"}},
                {"publish_buffer": id},
                {"fetch_door": id},
                {"deposit_slab": id, "fds": [0]},
            ]
        for call in calls:
            with refused("NOT_FOUND"):
                stranger.call(**call)
        assert stranger.do(count_holds) == 0
        assert [{**lease, "ttl_remaining": None} for lease in daemon.leases()] == before
        assert (bytes(buffer)[:6], held.released) == (b"secret", False)


def count_holds(session):
    return len(session.call(list_holds={}).holds.holds)


def test_each_tenant_has_its_own_names_and_never_gets_anothers_old_data(daemon, stranger):
    with commpool.connect(daemon.dir) as session:
        publish_secret(session).release()
        create = {"pool": "host", "name": b"weights", "size_bytes": MiB, "ttl_ms": 1000}
        assert stranger.do(ask_and_read, create_buffer=create) == bytes(6)
        session.unlink("weights")
        assert daemon.pool()["idle_bytes"] == MiB
        assert stranger.do(ask_and_read, lease_slab={"pool": "host", "size_bytes": MiB}) == bytes(6)


def test_shared_names_open_both_ways_until_the_share_ends(daemon, stranger):
    with commpool.connect(daemon.dir) as session:
        buffer = publish_secret(session)
        stranger.lease(1)
        ours, theirs = (lease["tenant"] for lease in daemon.leases())
        assert ours != theirs
        share = {"tenant": ours, "other_tenant": theirs}
        daemon.grpcurl("CreateShare", share)
        assert stranger.do(ask_and_read, **open_weights()) == b"secret"
        daemon.grpcurl("DeleteShare", share)
        with refused("NOT_FOUND"):
            stranger.call(**open_weights())

        # The other tenant may have kept its mapping, so the slab is never used again.
        stranger.release(Slab(daemon.leases()[0]["id"], MiB, fd=None))
        session.unlink("weights")
        buffer.release()
        assert bytes(session.create("next", MiB))[:6] == bytes(6)


def steal(_session, path, token):
    thief = Session(path, hello=False)
    welcome = thief.call(hello={"protocol_version": 1, "session_token": token}).welcome
    return welcome.session_token == token, count_holds(thief)


def test_a_sessions_token_is_of_no_use_to_another_process(daemon, stranger):
    with Session(daemon.client_socket) as session:
        session.lease(MiB)
        token = session.welcome.session_token
        assert stranger.do(steal, daemon.client_socket, token) == (False, 0)
        assert count_holds(session) == 1


def test_one_tenants_heartbeats_renew_nothing_of_anothers(start_daemon):
    daemon = start_daemon("--lease-ttl", "300ms")
    with Holder(daemon.client_socket, uid=NOBODY) as silent, commpool.connect(daemon.dir):
        slab = silent.lease(MiB)
        wait_until(lambda: daemon.states()[slab.id] == "EXPIRED")


def test_a_user_who_cannot_open_a_gpu_gets_nothing_of_it(start_daemon):
    daemon = start_daemon(sim=True)
    gpu = daemon.pools()[1]["name"]
    named = {"pool": gpu, "name": b"weights"}
    with Holder(daemon.client_socket, uid=NOBODY) as user:
        for call in [
            {"lease_slab": {"pool": gpu, "size_bytes": 1}},
            {"claim_room": {"pool": gpu, "size_bytes": 1}},
            {"create_buffer": {**named, "size_bytes": 1, "ttl_ms": 1}},
            {"open_buffer": named},
            {"unlink_buffer": named},
        ]:
            with refused("PERMISSION_DENIED", "has not shown an fd"):
                user.call(**call)


def test_a_holder_can_neither_resize_a_slab_nor_write_one_that_it_opened(daemon):
    with commpool.connect(daemon.dir) as session, Session(daemon.client_socket) as raw:
        buffer = publish_secret(session)
        raw.send(**open_weights())
        opened, own = raw.grant().fd, raw.lease(MiB).fd
        for attempt in [
            lambda: os.ftruncate(own, 0),
            lambda: os.ftruncate(own, 2 * MiB),
            lambda: fcntl.fcntl(own, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE),
            lambda: os.ftruncate(opened, 0),
            lambda: os.pwrite(opened, b"forged", 0),
            lambda: mmap.mmap(opened, MiB),
        ]:
            with pytest.raises(OSError, match=r"not permitted|denied|Bad file|Invalid argument"):
                attempt()
        os.seteuid(NOBODY)
        try:
            with pytest.raises(PermissionError):
                os.open(f"/proc/self/fd/{opened}", os.O_RDWR)
        finally:
            os.seteuid(0)
        assert bytes(buffer)[:6] == b"secret"


def test_the_wrong_thing_cannot_be_deposited_on_a_gpu(start_daemon):
    daemon = start_daemon(sim=True)
    gpu, other_gpu = (pool["name"] for pool in daemon.pools()[1:])
    with Session(daemon.client_socket) as session:
        session.open_gpu(gpu)
        session.open_gpu(other_gpu)
        deposit = {"lease_id": session.lease(1, gpu, origin="SLAB_ORIGIN_CLIENT").id}
        for fd, words in [
            (session.socket.fileno(), "does not take the fd for GPU memory"),
            (session.lease(1).fd, "does not take the fd for GPU memory"),
            (session.lease(1, other_gpu).fd, "not on " + gpu),
        ]:
            with refused("INVALID_ARGUMENT", words):
                session.call([fd], deposit_slab=deposit)
        session.call([session.lease(1, gpu).fd], deposit_slab=deposit)


def test_another_slab_cannot_be_handed_back_for_a_published_one(start_daemon, daemon):
    with Session(daemon.client_socket) as first:
        first.send(create_buffer={"pool": "host", "name": b"w", "size_bytes": 1, "ttl_ms": 60_000})
        real, other = first.grant(), first.lease(1)
        first.call(publish_buffer={"lease_id": real.id})
        daemon.stop()
        start_daemon(dir=daemon.dir)
        with Session(daemon.client_socket, hello=False) as second:
            second.call(hello={"protocol_version": 1, "session_token": first.welcome.session_token})
            with refused("INVALID_ARGUMENT", "not that of the lease's slab"):
                second.call([other.fd], deposit_slab={"lease_id": real.id})
            second.call([real.fd], deposit_slab={"lease_id": real.id})


@pytest.mark.parametrize("take", ['group("dp").acquire(', 'create("weights", '])
def test_host_pages_are_charged_to_the_clients_cgroup(start_daemon, take):
    daemon = start_daemon()
    with cgroup("memory", f"commpool-test-{os.getpid()}") as path:
        if not (path / "memory.stat").exists():
            pytest.skip("the memory controller is not delegated")
        script = f"""
import commpool, pathlib
cgroup = pathlib.Path("{path}")
(cgroup / "cgroup.procs").write_text("0")
buffer = commpool.connect().{take}64 << 20)
print(dict(map(str.split, (cgroup / "memory.stat").open()))["shmem"])
"""
        shmem = subprocess.check_output([sys.executable, "-c", script], env=daemon.env)
        # The kernel folds each CPU's counts in lazily.
        assert int(shmem) > 60 * MiB


def until_refused(call, words):
    """Returns how many times it succeeded."""
    with refused("OUT_OF_MEMORY", words):
        for count in range(10_000):  # noqa: B007
            call()
    return count


def test_each_limit_is_named_and_binds_only_its_tenant(start_daemon, tmp_path):
    config = tmp_path / "limits.toml"
    config.write_text('[limits]\nsessions = 3\nleases = 20\nwaiters = 4\nttl = "1m"\nwatchers = 1')
    daemon = start_daemon("--config", config, "--host-limit", "1MiB")
    with contextlib.ExitStack() as stack:
        sessions = []

        def connect():
            sessions.append(stack.enter_context(Session(daemon.client_socket, hello=False)))
            sessions[-1].call(hello={"protocol_version": 1})

        assert until_refused(connect, "limit of 3 sessions") == 3
        lessee, waiter = sessions[:2]
        create = {"pool": "host", "name": b"w", "size_bytes": 1, "ttl_ms": 60_001}
        with refused("INVALID_ARGUMENT", "limits.ttl"):
            lessee.call(create_buffer=create)
        for _ in range(5):
            waiter.send(open_buffer={"pool": "host", "name": b"w", "timeout_ms": 60_000})
        with refused("OUT_OF_MEMORY", "limit of 4 waiting requests"):
            waiter.receive()
        assert until_refused(lambda: lessee.lease(1), "limit of 20 leases") == 20
        with Holder(daemon.client_socket, uid=NOBODY) as other:
            assert other.lease(1).fd is not None

        with Control(daemon) as control:
            first = control.watch()
            first.initial_metadata()
            with pytest.raises(Exception, match="limit of 1 watchers"):
                next(control.watch())


def test_one_user_cannot_use_up_the_daemons_fds(start_daemon, monkeypatch):
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (600, 600))
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", functools.partial(subprocess.Popen, preexec_fn=limit))
        daemon = start_daemon()
    with contextlib.ExitStack() as stack:
        hog = stack.enter_context(Session(daemon.client_socket))
        assert until_refused(lambda: hog.close_fd(hog.lease(1)), "of the daemon's fds") > 100
        for _ in range(800):  # These never say hello, so no tenant's limit counts them.
            stack.enter_context(Session(daemon.client_socket, hello=False).socket)
        with Holder(daemon.client_socket, uid=NOBODY) as other:
            for _ in range(50):
                other.lease(1)
        assert "cannot accept" not in daemon.log()
        assert len(daemon.leases()) > 150

"""The session protocol spoken by hand, to test the daemon without the client library."""

import array
import contextlib
import multiprocessing
import os
import signal
import socket
from dataclasses import dataclass

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from harness import BUILD, CallError

_descriptors = descriptor_pool.DescriptorPool()
_bytes = (BUILD / "daemon" / "generated" / "descriptors.bin").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_bytes).file:
    _descriptors.Add(_file)


def message(name):
    """The class of a message of package commpool.v1."""
    return message_factory.GetMessageClass(
        _descriptors.FindMessageTypeByName(f"commpool.v1.{name}")
    )


Request = message("SessionRequest")
Reply = message("SessionReply")


@dataclass
class Slab:
    id: int
    size: int
    fd: int | None


def group(name="dp", *, id=1, job="", rank=0, size=1):
    def encode(label):
        return label.encode() if isinstance(label, str) else label

    return {"id": id, "name": encode(name), "job": encode(job), "rank": rank, "size": size}


class Session:
    """One connection. It sends no heartbeats of its own, and owns the fds that it receives."""

    def __init__(self, path, hello=True):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(20)
        self.socket.connect(str(path))
        self._last_id = 0
        self._fds = set()
        if hello:
            self.welcome = self.call(hello={"protocol_version": 2}).welcome

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            id = self.send(goodbye={})
            # Replies to earlier requests may come first. Their fds are dropped with them.
            while (packet := self.socket.recv(1 << 16)) and Reply.FromString(packet).id != id:
                pass
        self.socket.close()
        for fd in self._fds:
            os.close(fd)

    def send(self, fds=(), **call):
        """Sends a request without waiting, and returns its id."""
        self._last_id += 1
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        self.socket.sendmsg([Request(id=self._last_id, **call).SerializeToString()], rights)
        return self._last_id

    def receive(self):
        """Returns the next reply and its fd, or raises its error."""
        packet, fds, _, _ = socket.recv_fds(self.socket, 1 << 16, 1)
        if not packet:
            raise EOFError("the daemon closed the socket")
        self._fds.update(fds)
        reply = Reply.FromString(packet)
        if reply.HasField("error"):
            code = _descriptors.FindEnumTypeByName("commpool.v1.ErrorCode").values_by_number
            name = code[reply.error.code].name.removeprefix("ERROR_CODE_")
            raise CallError(name, f"{reply.error.message} {reply.error.advice}".rstrip())
        return reply, fds[0] if fds else None

    def call(self, fds=(), **call):
        id = self.send(fds, **call)
        reply, _ = self.receive()
        assert reply.id == id
        return reply

    def ask(self, size, pool="host", **fields):
        """Asks for a slab without waiting; `grant` receives it."""
        self.send(lease_slab={"pool": pool, "size_bytes": size, "group": group(), **fields})

    def grant(self):
        reply, fd = self.receive()
        return Slab(reply.grant.lease_id, reply.grant.size_bytes, fd)

    def lease(self, size, pool="host", **fields):
        self.ask(size, pool, **fields)
        return self.grant()

    def register(self, slab, communicators=(b"world",), registration="REGISTRATION_LOCAL"):
        fields = {"registration": registration, "communicators": communicators}
        self.call(register_slab={"lease_id": slab.id, **fields})

    def release(self, slab, unclean=False):
        self.call(release_slabs={"slabs": [{"lease_id": slab.id, "unclean": unclean}]})
        self.close_fd(slab)

    def close_fd(self, slab):
        if slab.fd is not None:
            self._fds.remove(slab.fd)
            os.close(slab.fd)
            slab.fd = None

    def revoked(self):
        """Sends a heartbeat, and returns the ids of the revoked leases."""
        return list(self.call(heartbeat={}).news.revoked_lease_ids)

    def open_gpu(self, pool):
        node = self.call(open_pool={"pool": pool}).pool.device_node
        with open(node, "r+b", buffering=0) as device:
            return self.call([device.fileno()], open_pool={"pool": pool}).pool


def _serve(path, pipe, uid):
    # The daemon goes by who connected. Another user may not be able to read Python's own modules.
    if uid is not None:
        os.seteuid(uid)
    session = Session(path)
    os.seteuid(os.getuid())
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send(function(session, *args, **kwargs))
        except CallError as error:
            pipe.send(error)


class Holder:
    """A Session in a process of its own, which can be stopped and killed.

    It has the methods of Session; `do` runs any module-level function of the session there.
    """

    def __init__(self, path, uid=None):
        # Not fork: the child would hold copies of the test's other sockets.
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(path, theirs, uid), daemon=True)
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.do(getattr(Session, name), *args, **kwargs)

    def do(self, function, *args, **kwargs):
        self._pipe.send((function, args, kwargs))
        result = self._pipe.recv()
        if isinstance(result, CallError):
            raise result
        return result

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        """Kills the process, and leaves it a zombie as a slow parent would."""
        self.signal(signal.SIGKILL)
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

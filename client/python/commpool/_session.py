"""Sessions: connections to the daemon."""

import contextlib
import functools
import operator
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self, TypeVar

from commpool import _native
from commpool._claim import Claim
from commpool._errors import FailedPrecondition, InvalidArgument, Unavailable
from commpool._group import Exchange, Group
from commpool._handoff import Receiver, Sender
from commpool._native import Buffer
from commpool._region import Region
from commpool._sizes import Size, to_bytes
from commpool._turn import Turn
from commpool._wrapper import Wrapper, device_of, handle_of

Registration = Literal["none", "local", "symmetric"]

# By commpool_registration.
_REGISTRATIONS = {None: 0, "none": 1, "local": 2, "symmetric": 3}


_T = TypeVar("_T")
_Held = Buffer | Claim | Region | Turn | Sender | Receiver
_Hold = TypeVar("_Hold", bound=_Held)


def _alive(objects: weakref.WeakValueDictionary[int, _T]) -> list[_T]:
    """Unlike iterating, this is safe while another thread adds to them."""
    return [each for reference in objects.valuerefs() if (each := reference()) is not None]


def _end(hold: _Held) -> None:
    hold.release() if isinstance(hold, Buffer | Claim) else hold.close()


def _named(device: object) -> str:
    return "cpu" if device == "host" else str(device)


class Session:
    """A connection to the daemon, whose thread keeps all its leases alive. Made by ``connect``.

    It reconnects by itself after a restart of the daemon. Meanwhile a call that needs the daemon
    waits out its timeout, or one lease TTL if it has none, and then raises ``Unavailable``.

    A ``device`` is ``"cpu"`` or ``"cuda:N"``, or a ``torch.device`` that prints as one.
    ``"host"`` means ``"cpu"``.
    """

    def __init__(self, handle: "_native.SessionHandle") -> None:
        self._handle = handle
        self._closed = False
        self._groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
        self._holds: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()

    def group(
        self,
        name: str,
        device: object = "cpu",
        *,
        rank: int = 0,
        size: int = 1,
        job: str | None = None,
        registration: Registration | None = None,
        check: bool = False,
        poison: bool = False,
        exchange: Exchange | None = None,
        exchange_communicator: int = 0,
        timeout: float = 300.0,
    ) -> Group:
        """Open a group that holds no memory yet. Collective if it is given an exchange.

        Args:
            name: Its label in commpoolctl.
            device: Whose pool its slabs come from.
            rank: This process's place among the group's ranks.
            size: How many ranks there are.
            job: The job's label in commpoolctl. By default the session's.
            registration: How slabs are registered with NCCL. ``"local"`` by default on a GPU.
            check: Compare every request between the ranks.
            poison: Fill released buffers with NaN, so that a late reader shows.
            exchange: How the ranks reach each other. Needed if several register or check.
            exchange_communicator: In its place, an ``ncclComm_t`` that nothing else uses.
            timeout: The longest wait for the other ranks or for a stream, in seconds.
        """
        if registration not in _REGISTRATIONS:
            raise InvalidArgument(
                f"unknown registration {registration!r}: expected 'none', 'local' or 'symmetric'"
            )
        if size < 1:
            raise InvalidArgument(f"a group has at least 1 rank, not {size}")
        handle = self._call(
            _native.group_open,
            name,
            _named(device),
            job,
            rank,
            size,
            _REGISTRATIONS[registration],
            check,
            poison,
            exchange,
            exchange_communicator,
            timeout,
        )
        group = self._groups[id(handle)] = Group(handle, _named(device), self._keep)
        if self._closed:
            group.abandon()
            raise FailedPrecondition("the session is closed")
        return group

    def claim(
        self,
        size: Size,
        device: object = "cpu",
        timeout: float | None = None,
        *,
        job: str | None = None,
    ) -> Claim:
        """Wait up to ``timeout`` seconds for room for memory that the caller allocates itself.

        Claim all that a turn needs at once: two jobs that each hold a part can wait for each other.
        The ranks of a job use ``Group.claim``. ``job`` is what operators see it under, by default
        the session's.
        """
        handle = self._call(_native.session_claim, _named(device), size, job, timeout or 0.0)
        return self._keep(Claim(handle, size, _named(device)))

    def region(
        self,
        name: str,
        device: object = "cpu",
        *,
        keep: bool = True,
        frozen: bool = False,
        job: str | None = None,
    ) -> Region:
        """Open a region that holds no memory yet.

        Args:
            name: Its label in commpoolctl.
            device: Whose pool its chunks come from.
            keep: Whether its bytes survive a suspend. If not, it comes back as zeros.
            frozen: A buffer does not change after its first suspend, so it is copied out only once.
            job: The job's label in commpoolctl. By default the session's.
        """
        return self._region(name, _named(device), keep, frozen, job, trimmed_by_caller=False)

    def _region(
        self,
        name: str,
        device: str,
        keep: bool,
        frozen: bool,
        job: str | None,
        trimmed_by_caller: bool,
    ) -> Region:
        options = not keep, frozen, trimmed_by_caller
        return self._keep(
            Region(self._call(_native.region_open, name, device, job, *options), device)
        )

    def turn(
        self,
        *parts: Region | Group,
        extra: Size = 0,
        size: Size = 0,
        lazy: bool = False,
        device: object = None,
        priority: int = 0,
        job: str | None = None,
    ) -> Turn:
        """Make a turn of regions and groups, which may be of other sessions of this process.

        Args:
            extra: Room to claim while the turn is held, for what the caller allocates itself.
            size: In place of ``extra``, all the room that the turn has, its parts included.
            lazy: A release copies nothing. The chunks stay until another process needs the room.
            device: Where that room is. By default on the first part's GPU, or else on the host.
            priority: A higher one goes earlier in the queue. It never takes memory that is in use.
            job: The job's label in commpoolctl. By default the session's.
        """
        for part in parts:
            if not isinstance(part, Region | Group):
                raise InvalidArgument(f"a turn is made of regions and groups, not of {type(part)}")
        where = _named(device or next((d for d in map(device_of, parts) if d != "cpu"), "cpu"))
        wrappers: tuple[Wrapper[Any], ...] = parts
        handles = tuple(handle_of(part) for part in wrappers)
        handle = self._call(_native.turn_open, handles, extra, where, job, priority, lazy, size)
        return self._keep(Turn(handle, parts, where, to_bytes(extra)))

    def create(
        self,
        name: str,
        size: Size,
        device: object = "cpu",
        *,
        ttl: float = 60.0,
        timeout: float | None = None,
    ) -> Buffer:
        """Make a buffer, with undefined contents, that others can open after its ``publish()``.

        From then on it outlives this process for ``ttl`` seconds, and those for as long as anyone
        has it open. ``timeout`` is how long to wait for room.
        """
        return self._hold(_native.session_create, _named(device), name, size, ttl, timeout or 0.0)

    def open(self, name: str, device: object = "cpu", *, timeout: float | None = None) -> Buffer:
        """Open a buffer for reading, waiting up to ``timeout`` seconds for it to be published.

        On the host a write changes only this process's copy of the page. On a GPU it is a fault.
        """
        return self._hold(_native.session_open, _named(device), name, timeout or 0.0)

    def attach(self, name: str, device: object = "cpu", *, timeout: float | None = None) -> Buffer:
        """Open a lease that an operator made with ``AcquireLease``, for writing too."""
        return self._hold(_native.session_attach, _named(device), name, timeout or 0.0)

    def draft(
        self,
        name: str,
        size: Size,
        device: object = "cpu",
        *,
        version: int,
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Buffer:
        """As ``create``, for a version: its ``publish()`` takes the name from the one before.

        Until it is closed, the session holds the latest version that it has published, and keeps
        host memory mapped for the next. After that the version stays for 600 s, for processes that
        were already running, or with a ``ttl`` for that many seconds and for any process. For
        tensors there is ``commpool.torch.publish``.
        """
        if ttl == 0:
            raise InvalidArgument("a time to live is above 0 seconds, or None")
        return self._hold(
            _native.session_draft, _named(device), name, size, version, ttl or 0.0, timeout or 0.0
        )

    def join_draft(
        self, name: str, lease_id: int, device: object = "cpu", *, timeout: float | None = None
    ) -> Buffer:
        """Open another session's draft by its ``lease_id``, to write a part of it."""
        return self._hold(
            _native.session_join_draft, _named(device), name, lease_id, timeout or 0.0
        )

    def fetch(
        self,
        name: str,
        device: object = "cpu",
        *,
        newer_than: int | None = None,
        after: int | None = None,
        pinnable: bool = False,
        timeout: float | None = None,
    ) -> Buffer:
        """As ``open``, for the version that was published last. Its ``version`` is the number.

        With ``newer_than``, it waits for one with a higher number than that. With ``after``, it
        waits for another than the one with that ``stamp``. A ``pinnable`` version on the host
        allows ``pin()``.
        """
        terms = newer_than, after or 0, pinnable, timeout or 0.0
        return self._hold(_native.session_fetch_with, _named(device), name, *terms)

    def unlink(self, name: str, device: object = "cpu") -> None:
        """Remove a name. The memory is freed once no process has it open."""
        self._call(_native.session_unlink, _named(device), name)

    def send(
        self,
        name: str,
        device: object = "cpu",
        *,
        readers: int = 1,
        bucket_bytes: Size | None = None,
        timeout: float = 60.0,
    ) -> Sender:
        """Begin a hand-off of raw bytes, once ``readers`` have come to ``receive`` it.

        A bucket is by default 256 MiB, or if that is less an eighth of the pool or a quarter of its
        free room. ``timeout`` bounds each wait. For tensors there is ``commpool.torch.send``.
        """
        if bucket_bytes is not None and to_bytes(bucket_bytes) == 0:
            raise InvalidArgument("a bucket needs at least 1 byte")
        arguments = (_named(device), name, readers, bucket_bytes or 0, timeout)
        return self._keep(Sender(self._call(_native.sender_open, *arguments), _named(device)))

    def receive(
        self, name: str, device: object = "cpu", *, timeout: float = 60.0, note_format: int = 0
    ) -> Receiver:
        """Wait for a sender of ``name``. ``timeout`` bounds each wait.

        ``note_format`` tells the sender the newest format of notes that this reader knows.
        """
        handle = self._call(
            _native.receiver_open_format, _named(device), name, note_format, timeout
        )
        return self._keep(Receiver(handle, _named(device)))

    def _hold(self, function: Callable[..., Buffer], *arguments: object) -> Buffer:
        return self._keep(self._call(function, *arguments))

    def _keep(self, hold: _Hold) -> _Hold:
        """Have ``close`` release it, also if that has begun on another thread."""
        self._holds[id(hold)] = hold
        if self._closed:
            _end(hold)
            raise FailedPrecondition("the session is closed")
        return hold

    def _call(self, function: Callable[..., _T], *arguments: object) -> _T:
        try:
            return function(self._handle, *arguments)
        except InvalidArgument:
            raise
        except (ValueError, OverflowError) as error:  # A NUL, a lone surrogate, a huge rank.
            raise InvalidArgument(f"bad argument to {function.__name__}: {error}") from None

    def close(self) -> None:
        """Close or release all that it has made, and disconnect.

        Calls that are waiting on other threads raise ``FailedPrecondition``.
        A view that is still alive stays valid, and keeps the connection until it dies.
        """
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._closed = True
        _native.close(self._handle)
        endings = contextlib.ExitStack()
        for hold in _alive(self._holds):
            endings.callback(_end, hold)
        for group in _alive(self._groups):
            endings.push(group)
        self._groups.clear()
        endings.__exit__(*exception)


@functools.cache
def _announce_normal_exits() -> None:
    """A forked child of multiprocessing ends with ``os._exit``, which runs no exit handler.

    Only that call sees its status: from Python 3.13 on, finalizers cannot tell that it has failed.
    """
    plain_exit = os._exit

    def announce_and_exit(status: int) -> NoReturn:
        code = operator.index(status)
        try:
            if code == 0:
                _native.announce_exit()
        finally:  # Even if a signal handler raises.
            plain_exit(code)

    os._exit = announce_and_exit


def connect(
    dir: str | os.PathLike[str] | None = None,
    *,
    timeout: float = 0.0,
    namespace: str | None = None,
    job: str | None = None,
) -> Session:
    """Connect to the daemon that serves ``dir``: by default $COMMPOOL_DIR, then /run/commpool.

    Args:
        timeout: How long to wait for a daemon if there is none, in seconds.
        namespace: The names of its buffers, versions and hand-offs are apart from those in any
            other. By default $COMMPOOL_NAMESPACE. An empty one is none.
        job: The label in commpoolctl of all that it holds, unless a call names another. By default
            $COMMPOOL_JOB.
    """
    if "multiprocessing.util" in sys.modules:
        import multiprocessing

        if multiprocessing.parent_process() is not None:
            _announce_normal_exits()
    where = None if dir is None else os.fsencode(dir)
    deadline = time.monotonic() + timeout
    while True:
        try:
            return Session(_native.connect(where, namespace, job))
        except Unavailable:
            if not time.monotonic() < deadline:
                raise
        except InvalidArgument:
            raise
        except ValueError as error:  # A NUL, or a lone surrogate.
            raise InvalidArgument(f"cannot connect: {error}") from None
        time.sleep(0.02)


def region_to_trim(
    session: Session, name: str, device: str, keep: bool, frozen: bool, job: str | None
) -> Region:
    """One whose frees never wait for the GPU. Its chunks go back at ``_native.region_trim``."""
    return session._region(name, device, keep, frozen, job, trimmed_by_caller=True)

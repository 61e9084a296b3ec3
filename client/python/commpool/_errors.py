"""The errors that commpool raises."""

import signal
import traceback


class Error(Exception):
    """The base of them all. The message says what failed and what to do."""


class InvalidArgument(Error, ValueError):
    """A size, name, device or option that can never be right."""


class NotFound(Error):
    """There is no such device, pool or name."""


class OutOfMemory(Error):
    """The pool or the quota has no room. The message names who holds the bytes, or the limit."""


class Timeout(Error):
    """A wait for room, a name, a rank, a stream or the other side of a hand-off ran out."""


class Unavailable(Error):
    """The daemon is away or too old, the pool is being drained, or the other side is gone."""


class RankMismatch(Error):
    """The ranks of a group did different things. The message names the odd one."""


class FailedPrecondition(Error):
    """The object is closed, released, suspended or still in use, or is a forked parent's."""


class PermissionDenied(Error):
    """This process may not open the daemon's socket, or the GPU."""


class Unsupported(Error):
    """The driver, NCCL, PyTorch or the daemon lacks something that the call needs."""


class AlreadyExists(Error):
    """The name is in use."""


# By commpool_status.
_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgument,
    2: NotFound,
    3: OutOfMemory,
    4: Timeout,
    5: Unavailable,
    6: RankMismatch,
    7: FailedPrecondition,
    8: PermissionDenied,
    9: Unsupported,
    11: AlreadyExists,
}
for _error in Error, *_BY_STATUS.values():
    _error.__module__ = "commpool"  # As users import it, and as tracebacks then show it.


def from_status(status: int, message: bytes, cause: BaseException | None) -> BaseException:
    """What to raise for a failed call. ``cause`` is what came out of its exchange, if anything."""
    if cause is not None and (not isinstance(cause, Exception) or _is_from_a_handler(cause)):
        return cause
    error = _BY_STATUS.get(status, Error)(message.decode(errors="backslashreplace"))
    if cause is not None:
        error.__cause__ = cause
    return error


def _is_from_a_handler(error: Exception) -> bool:
    """Python runs a signal handler inside whatever code it interrupts, so also in an exchange."""
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))

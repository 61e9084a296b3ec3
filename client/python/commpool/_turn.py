"""Turns: all that a job needs in order to run, taken in one wait."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from commpool import _native
from commpool._claim import HELD
from commpool._errors import Error
from commpool._region import Region

_T = TypeVar("_T")

# Takes whether the other ranks are not at this point.
Release = Callable[[bool], None]


class Taken(Generic[_T]):
    """What ``take`` returns. As a context manager it releases the turn on the way out.

    If the turn was held already, it is left held. If another open block uses the turn or one of
    its parts, on any thread, the release is left to that block.
    """

    def __init__(self, result: _T, turn: "Turn", release: Release | None) -> None:
        self._result = result
        self._uses = {id(turn), *map(id, turn._parts)}
        self._releases = [release] if release else []

    def __enter__(self) -> _T:
        with _lock:
            _open.append(self)
        return self._result

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with _lock:
            _open.remove(self)
            releases, self._releases = self._releases, []
            if heir := next((other for other in _open if other._uses & self._uses), None):
                heir._releases[:0] = releases
                return
        # After an exception the other ranks are not at this point, and would be waited for in vain.
        for release in releases:
            release(kind is not None)


_lock = threading.RLock()
_open: list[Taken] = []  # type: ignore[type-arg]


class Turn:
    """Made by ``Session.turn``. For PyTorch there is ``commpool.torch.Turn``.

    Its parts begin as they were given, and can still be suspended and resumed one at a time. With a
    group among them, ``take`` and ``release`` are collective over the first group's ranks.
    """

    def __init__(
        self, handle: "_native.TurnHandle", parts: tuple[object, ...], device: str, extra: int
    ) -> None:
        self._handle = handle
        self._parts = parts  # The library does not keep a group alive.
        self._regions = [part for part in parts if isinstance(part, Region)]
        self._extra = device, extra

    def take(self, timeout: float | None = None) -> Taken["Turn"]:
        """Wait up to ``timeout`` seconds for room, resume the parts and claim the extra room.

        Every rank gets its turn or none does. If it raises, the parts are as they were. The timeout
        may be ``math.inf``.
        """
        return take_turn(
            self,
            self,
            lambda take: take(),
            lambda alone: release_turn(self, alone, timeout),
            timeout,
        )

    def release(self, timeout: float | None = None) -> None:
        """Suspend every part, and give up the extra room. Twice does nothing.

        It waits up to ``timeout`` seconds for room on the host. If any rank finds none, nothing
        changes on any.
        """
        release_turn(self, False, timeout)

    @property
    def wanted(self) -> bool:
        """Whether another process or an operator wants room that this one has. Ranks can differ."""
        return _native.turn_wanted(self._handle)

    def close(self) -> None:
        """End its wait, and give up the extra room. The parts stay as they are."""
        _native.close(self._handle)
        HELD.pop(self, None)


def take_turn(
    turn: Turn,
    result: _T,
    around: Callable[[Callable[[], None]], None],
    release: Release,
    timeout: float | None,
) -> Taken[_T]:
    """``around`` is given the library's call to make."""
    suspended = [region for region in turn._regions if region.suspended]
    was_held = turn in HELD and not suspended
    try:
        around(lambda: _native.turn_take(turn._handle, timeout or 0.0))
        HELD[turn] = turn._extra
        return Taken(result, turn, None if was_held else release)
    except Error:
        raise
    except BaseException:  # As from Ctrl-C, which can come just after the library has finished.
        arrived = suspended and not any(region.suspended for region in suspended)
        if arrived or not (was_held or turn._regions):
            with contextlib.suppress(Error):
                release(True)
        raise


def release_turn(turn: Turn, alone: bool, timeout: float | None) -> None:
    """``alone`` does not meet the other ranks, so groups of several ranks stay as they are."""
    release = _native.turn_release_alone if alone else _native.turn_release
    release(turn._handle, timeout or 0.0)
    HELD.pop(turn, None)


def is_held(turn: Turn) -> bool:
    return turn in HELD


def resize_turn(turn: Turn, size: int) -> None:
    _native.turn_resize(turn._handle, 0, size)

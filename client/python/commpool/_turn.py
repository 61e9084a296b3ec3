"""Turns: all that a job needs in order to run, taken in one wait."""

from collections.abc import Callable
from typing import Generic, TypeVar

from commpool import _native
from commpool._claim import HELD

_T = TypeVar("_T")


class Taken(Generic[_T]):
    """What ``take`` returns. As a context manager it releases the turn on the way out."""

    def __init__(self, turn: _T, release: Callable[[bool], None]) -> None:
        self._turn = turn
        self._release = release

    def __enter__(self) -> _T:
        return self._turn

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an exception the other ranks are not at this point, and would be waited for in vain.
        self._release(kind is not None)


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
        self._extra = device, extra

    def take(self, timeout: float | None = None) -> Taken["Turn"]:
        """Wait up to ``timeout`` seconds for room, resume the parts and claim the extra room.

        Every rank gets its turn or none does. If it raises, the parts are as they were.
        """
        _native.turn_take(self._handle, timeout or 0.0)
        HELD[self] = self._extra
        return Taken(self, lambda alone: release_turn(self, alone, timeout))

    def release(self, timeout: float | None = None) -> None:
        """Suspend every part, and give up the extra room. Twice does nothing.

        It waits up to ``timeout`` seconds for room on the host. If any rank finds none, nothing
        changes on any.
        """
        release_turn(self, False, timeout)

    @property
    def wanted(self) -> bool:
        """Whether another process is waiting for room that this one has. Ranks can differ."""
        return _native.turn_wanted(self._handle)

    def close(self) -> None:
        """End its wait, and give up the extra room. The parts stay as they are."""
        _native.close(self._handle)
        HELD.pop(self, None)


def release_turn(turn: Turn, alone: bool, timeout: float | None) -> None:
    """``alone`` does not meet the other ranks, so groups of several ranks stay as they are."""
    release = _native.turn_release_alone if alone else _native.turn_release
    release(turn._handle, timeout or 0.0)
    HELD.pop(turn, None)

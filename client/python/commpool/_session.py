"""Sessions: connections to the daemon."""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from commpool import _native
from commpool._errors import FailedPrecondition, InvalidArgument
from commpool._group import Group

Registration = Literal["none", "local", "symmetric"]

Exchange = Callable[[int, bytes, float], Sequence[bytes | None]]
"""An all-gather between the ranks: ``exchange(round, mine, timeout)`` returns each rank's bytes for
that round, or None for a rank that did not come within ``timeout`` seconds."""

# By commpool_registration.
_REGISTRATIONS = {None: 0, "none": 1, "local": 2, "symmetric": 3}


class Session:
    """A connection to the daemon, whose thread keeps all its leases alive. Made by ``connect``."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()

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
            name: What operators see it as.
            device: ``"cpu"`` or ``"cuda:N"``, or a ``torch.device`` that prints as one.
            rank: This process's place among the group's ranks.
            size: How many ranks there are.
            job: The job that operators see it under.
            registration: How slabs are registered with NCCL. ``"local"`` by default on a GPU.
            check: Compare every request between the ranks.
            poison: Fill released buffers with NaN, so that a late reader shows.
            exchange: How the ranks reach each other. Needed if several register or check.
            exchange_communicator: In its place, an ``ncclComm_t`` that nothing else uses.
            timeout: The longest wait for the other ranks or for a stream, in seconds.
        """
        if self._handle is None:
            raise FailedPrecondition("the session is closed")
        if registration not in _REGISTRATIONS:
            raise InvalidArgument(
                f"unknown registration {registration!r}: expected 'none', 'local' or 'symmetric'"
            )
        if size < 1:
            raise InvalidArgument(f"a group has at least 1 rank, not {size}")
        try:
            handle = _native.open_group(
                self._handle,
                name,
                str(device),
                job or "",
                rank,
                size,
                _REGISTRATIONS[registration],
                check,
                poison,
                exchange,
                exchange_communicator,
                timeout,
            )
        except InvalidArgument:
            raise
        except (ValueError, OverflowError) as error:  # A NUL, a lone surrogate, a huge rank.
            raise InvalidArgument(f"cannot open group {name!r}: {error}") from None
        group = self._groups[id(handle)] = Group(handle)
        return group

    def close(self) -> None:
        """Close the session's groups, newest first, and disconnect once their last view is gone."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._handle = None
        groups = contextlib.ExitStack()
        for group in list(self._groups.values()):
            groups.push(group)
        self._groups.clear()
        groups.__exit__(*exception)


def connect(dir: str | os.PathLike[str] | None = None) -> Session:
    """Connect to the daemon that serves ``dir``: by default $COMMPOOL_DIR, then /run/commpool."""
    return Session(_native.connect() if dir is None else _native.connect(os.fsencode(dir)))

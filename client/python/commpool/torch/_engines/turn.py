"""A fixed part of a GPU, held by turns, in which regions can grow."""

import contextlib
import functools
import math
import os
import time

import torch
import torch.distributed as dist

import commpool
from commpool._sizes import to_bytes
from commpool.torch._turns.region import Region
from commpool.torch._turns.turn import Turn

_DEFAULT_TIMEOUT = 1800.0  # The other side's turn may be a whole training step.
_AT_ONCE = 0.05  # Seconds. A request that may not wait gets only room that is free already.
_STEADY = 2.0  # Seconds, in which an offload frees many chunks.


def turn_timeout() -> float:
    text = os.environ.get("COMMPOOL_TURN_TIMEOUT") or _DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise commpool.InvalidArgument(
            f"COMMPOOL_TURN_TIMEOUT is a number of seconds, not {text!r}"
        )
    return seconds


def size_from(variable: str) -> int | None:
    text = os.environ.get(variable)
    try:
        return to_bytes(text) if text else None
    except commpool.InvalidArgument as error:
        raise commpool.InvalidArgument(f"{variable}: {error}") from None


class EngineTurn:
    """A turn that knows whether it is held. It begins released.

    Args:
        ranks: Those that get it together. All of them make each call.
        size, extra, lazy: As for ``Turn``.
    """

    def __init__(
        self,
        *regions: Region,
        ranks: dist.ProcessGroup,
        job: str,
        size: int = 0,
        extra: int = 0,
        lazy: bool = False,
    ) -> None:
        self.held = False
        self._regions = regions
        group = ranks if ranks.size() > 1 else None
        self._open = functools.partial(
            Turn, *regions, size=size, extra=extra, lazy=lazy, process_group=group, job=job
        )
        self._turn = self._open()

    @property
    def wanted(self) -> bool:
        return self._turn.wanted

    def take(self, timeout: float | None = None) -> None:
        """If it raises, no rank has the turn."""
        if not self.held:
            self._turn.take(turn_timeout() if timeout is None else timeout)
            self.held = True

    def release(self) -> None:
        try:
            self._turn.release(turn_timeout())
        except commpool.Error:
            self.held = not any(region.suspended for region in self._regions)
            raise
        self.held = False

    def keep_only_the_regions(self) -> None:
        """Gives up the rest of its room. The next call is ``take`` or ``release``."""
        self._turn.close()
        self._turn, self.held = self._open(), False

    def close(self) -> None:
        self._turn.close()


def wait_for_those_leaving(device: torch.device, job: str) -> None:
    """A turn begins once its own room is free, while the last holder may still be offloading.

    The rest of the pool is granted at once if all who have it are leaving, and comes when they have
    left. If somebody is staying, only the card's free memory tells when the others are done.
    """
    deadline = time.monotonic() + turn_timeout()
    with contextlib.closing(Turn(size="auto", device=device, job=job)) as rest:
        while (began := time.monotonic()) < deadline:
            with contextlib.suppress(commpool.Timeout, commpool.OutOfMemory):
                rest.take(_AT_ONCE)
                return
            if time.monotonic() - began < 10 * _AT_ONCE:  # It was not granted, and not just slow.
                break
    before = -1
    while (free := torch.cuda.mem_get_info(device)[0]) > before:
        before = free
        time.sleep(_STEADY)

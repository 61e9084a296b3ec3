"""A fixed part of a GPU, held by turns, in which regions can grow."""

import math
import os

import torch.distributed as dist

import commpool
from commpool._sizes import to_bytes
from commpool.torch._turns.region import Region
from commpool.torch._turns.turn import Turn
from commpool.torch._weights.team import Team

_DEFAULT_TIMEOUT = 1800.0  # The other side's turn may be a whole training step.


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
    """A turn of ``size`` bytes in all, unless its regions outgrow that. It begins released.

    Args:
        ranks: Those that get it together. All of them make each call.
    """

    def __init__(self, *regions: Region, size: int, ranks: dist.ProcessGroup, job: str) -> None:
        self.held = False
        self._regions = regions
        self._size = size
        self._ranks = ranks if ranks.size() > 1 else None
        self._job = job
        self._new_turn()

    def take(self) -> None:
        """If it raises, no rank has the turn."""
        if not self.held:
            self._turn.take(turn_timeout())
            self.held = True

    def release(self) -> None:
        try:
            self._turn.release(turn_timeout())
        except commpool.Error:
            self.held = not any(region.suspended for region in self._regions)
            raise
        self.held = False
        if any(Team(self._ranks).gather(self._extra != self._rest()).values()):
            self._turn.close()
            self._new_turn()

    def _rest(self) -> int:
        return max(self._size - sum(region.nbytes for region in self._regions), 0)

    def _new_turn(self) -> None:
        self._extra = self._rest()
        self._turn = Turn(
            *self._regions, extra=self._extra, process_group=self._ranks, job=self._job
        )

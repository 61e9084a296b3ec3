"""Follows the NCCL communicators that slabs are registered with, until each ends."""

import sys
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist

import commpool
from commpool import _native
from commpool.torch._core import backends
from commpool.torch._core.exchange import StoreExchange

# How many seconds a group that shuts down waits for its other ranks, which may never come.
_TIMEOUT = 10.0

_living: dict[tuple[dist.ProcessGroup, torch.device], "Communicator"] = {}


class Communicator:
    """The ncclComm_t that a process group had on a device at one time."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, address: int) -> None:
        self.address = address
        self._group = group
        self._device = device
        self._aborted = backends.watch_aborts(group, device)

    def has_ended(self) -> bool:
        """Whether torch has freed it, as it does after a timeout too, without a word."""
        if _living.get((self._group, self._device)) is not self:
            return True
        # The notice of an abort comes before it. Once all is well again, this is another one.
        mended = self._aborted() and not backends.has_failed(self._group, self._device)
        if mended or backends.communicator(self._group, self._device) != self.address:
            self._end()
            return True
        return False

    def is_usable(self) -> bool:
        """Not after an error: torch's watchdog may then free it at any moment."""
        return not self.has_ended() and not backends.has_failed(self._group, self._device)

    def _end(self) -> None:
        if _living.pop((self._group, self._device), None):
            _native.communicator_ended(self.address)

    def _deregister(self) -> None:
        """NCCL reads freed memory if it is destroyed with a registration that a peer has used."""
        if not (self.is_usable() and _native.communicator_has_registrations(self.address)):
            return
        group = self._group
        store = dist.PrefixStore(f"shutdown/{self._device.type}", group.get_group_store())
        exchange = StoreExchange(store, group.rank(), group.size())

        def meet(round: int) -> bool:
            try:
                return None not in exchange(round, b"", _TIMEOUT)
            except RuntimeError:  # The store has gone with the rank that served it.
                return False

        # A rank that is late has still finished the collectives that this one has. But after an
        # exception, it is more likely dead or stuck in one.
        together = meet(0)
        if not together and sys.exception() is not None:
            raise commpool.Timeout(f"not every rank came within {_TIMEOUT:.0f} s")
        torch.cuda.synchronize(self._device)
        together = together and meet(1)
        if self.is_usable():
            _native.communicator_deregister(self.address, _TIMEOUT)
        if together:
            meet(2)


def of(group: dist.ProcessGroup, device: torch.device) -> Communicator | None:
    """The group's communicator, or None if it has none now."""
    for communicator in list(_living.values()):
        communicator.has_ended()  # A new one may have been given its address.
    if (group, device) not in _living and (address := backends.communicator(group, device)):
        backends.follow_ends(_before_shutdown, _after_end)
        _living[group, device] = Communicator(group, device, address)
    return _living.get((group, device))


def _all_of(group: dist.ProcessGroup) -> list[Communicator]:
    return [communicator for (owner, _), communicator in _living.items() if owner is group]


last_looks: list[Callable[[], None]] = []
"""Called before any process group is destroyed, while its registrations still stand."""


def _before_shutdown(group: dist.ProcessGroup) -> None:
    for look in last_looks:
        look()
    for communicator in _all_of(group):
        try:
            communicator._deregister()
        except (commpool.Error, RuntimeError) as error:
            warnings.warn(
                f"commpool: process group {backends.label(group)} is being destroyed with its "
                f"slabs still registered: {error}",
                RuntimeWarning,
                stacklevel=4,
            )


def _after_end(group: dist.ProcessGroup) -> None:
    for communicator in _all_of(group):
        communicator._end()

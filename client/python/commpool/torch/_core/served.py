"""The process groups whose collectives a pool serves."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist

import commpool
from commpool import _native
from commpool._wrapper import handle_of
from commpool.torch import _internals
from commpool.torch._core import backends, communicators
from commpool.torch._core.exchange import StoreExchange, Votes
from commpool.torch._core.registration import USUAL, Collective, Mode, Registration, explain

# A collective that does not run in the pool: its group, its name, and why.
LeftOut = tuple[dist.ProcessGroup, str, str]


class Served:
    """A pool's process groups, in the order of first use, which is the same on every rank."""

    def __init__(self, device: torch.device, registers: bool) -> None:
        self._device = device
        self._registers = registers
        self._collectives: dict[dist.ProcessGroup, dict[Collective, None]] = {}
        self._added: dict[dist.ProcessGroup, communicators.Communicator] = {}
        self._left_out: dict[LeftOut, None] = {}
        self._finders: list[Callable[[], Iterable[LeftOut]]] = []

    def __iter__(self) -> Iterator[dist.ProcessGroup]:
        return iter(self._collectives)

    def add(self, group: dist.ProcessGroup, collective: Collective | None = None) -> None:
        """Register with the group's communicator from the next boundary on."""
        collectives = self._collectives.setdefault(group, {})
        if collective:
            collectives[collective] = None

    def leave_out(self, group: dist.ProcessGroup, collective: str, why: str) -> None:
        """Have the report name a collective that does not run in the pool."""
        self._left_out[group, collective, why] = None

    def leave_out_as_found(self, find: Callable[[], Iterable[LeftOut]]) -> Callable[[], None]:
        """The same for whatever ``find`` gives at the time of the report. Returns the undoing."""
        self._finders.append(find)
        return lambda: self._finders.remove(find)

    def left_out(self) -> list[str]:
        found = [*self._left_out, *(each for find in self._finders for each in find())]
        lines = (f"{backends.label(group)} {name}: no: {why}" for group, name, why in found)
        return list(dict.fromkeys(lines))

    def add_communicators(self, slabs: commpool.Group, create: bool) -> None:
        """With `create`, make those that torch would make at their first collective."""
        for group in self if self._registers else ():
            if group in self._added or not backends.shows_communicator(group, self._device):
                continue
            if create and not communicators.of(group, self._device):
                dist.all_reduce(torch.zeros(1, device=self._device), group=group)
            if communicator := communicators.of(group, self._device):
                slabs.add_communicator(communicator.address, backends.label(group))
                self._added[group] = communicator

    def exchange_over(self, group: dist.ProcessGroup) -> commpool.Exchange:
        """One that fails if a communicator is lost while it waits, since NCCL is called next."""
        through_store = StoreExchange(group.get_group_store(), group.rank(), group.size())
        # The library holds the exchange where the garbage collector cannot see it, and this object
        # leads to the model.
        served = weakref.proxy(self)

        def exchange(round: int, mine: bytes, timeout: float) -> Votes:
            was_intact = served.is_intact()
            votes = through_store(round, mine, timeout)
            if was_intact and not served.is_intact():
                raise commpool.FailedPrecondition(
                    "a process group failed while the ranks were synchronizing"
                )
            return votes

        return exchange

    def is_intact(self) -> bool:
        """Whether every communicator that has been added may still be called."""
        usable = [communicator.is_usable() for communicator in self._added.values()]
        return all(usable) and not (
            self._registers and any(map(_internals.groups.is_destroyed, self))
        )

    def lost(self) -> list[dist.ProcessGroup]:
        """Those that have been destroyed or aborted, or have failed, and not been mended."""

        def is_lost(group: dist.ProcessGroup) -> bool:
            if group not in self._added:
                return _internals.groups.is_destroyed(group)
            communicator = communicators.of(group, self._device)
            return not (communicator and communicator.is_usable())

        return list(filter(is_lost, self))

    def start_again(self, first: dist.ProcessGroup | None) -> None:
        """Forget the lost ones and every communicator, as the group does in `rebind`."""
        lost = self.lost()
        kept = [group for group in (first, *self) if group is not None and group not in lost]
        self._collectives = {group: self._collectives.get(group, {}) for group in kept}
        self._added.clear()

    def registration(self, slabs: commpool.Group, group: dist.ProcessGroup) -> Registration:
        if communicator := self._added.get(group):
            with contextlib.suppress(commpool.Error):  # It has ended, or the pool is closed.
                return Registration(
                    *_native.group_registration(handle_of(slabs), communicator.address)
                )
        return Registration()

    def explain(self, slabs: commpool.Group) -> Iterator[str]:
        """A line for each collective of each group: whether NCCL can use the registration."""
        left_out = self.left_out()
        hooked = left_out or any(self._collectives.values())
        lost = self.lost()
        for group, collectives in self._collectives.items():
            name = backends.label(group)
            if group in lost:
                yield f"{name}: no: it has been destroyed or aborted, or has failed"
            elif not backends.shows_communicator(group, self._device):
                yield f"{name}: no: its backend shows no NCCL communicator: use the backend 'nccl'"
            elif (registration := self.registration(slabs, group)).mode != Mode.NOT_YET:
                for collective in collectives if hooked else USUAL:
                    yield f"{name} {collective}: {explain(collective, registration)}"
        yield from left_out

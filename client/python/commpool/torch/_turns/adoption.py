"""Moves the tensors of modules and optimizers into a region, and follows those that come later."""

import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

import commpool
from commpool.torch._core import collector, graphs
from commpool.torch._core.pool import POOLED
from commpool.torch._internals import memory
from commpool.torch._internals.groups import untraced
from commpool.torch._turns import contents
from commpool.torch._turns.contents import Adoptable
from commpool.torch._turns.guard import exported
from commpool.torch._turns.home import Home, owner_of

# With the tensors that were found in each.
Storages = dict[torch.UntypedStorage, list[torch.Tensor]]


def _by_storage(tensors: Iterable[torch.Tensor]) -> Storages:
    found: Storages = defaultdict(list)
    for tensor in tensors:
        found[tensor.untyped_storage()].append(tensor)
    return found


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


class Adoption:
    """The modules and optimizers of one region. It keeps none of them alive."""

    def __init__(self, home: Home) -> None:
        self.things: weakref.WeakSet[nn.Module | Optimizer] = weakref.WeakSet()
        self._home = home
        self._device = home.device
        self._followers: list[RemovableHandle] = []
        # Those that were outside when a graph was captured, and the captures so far.
        self._in_graphs: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._captures = graphs.count

    @collector.paused()
    def adopt(self, things: Iterable[object], timeout: float) -> None:
        """Nothing moves unless all can."""
        found = {thing: contents.tensors_of(thing) for thing in contents.flatten(things)}
        here: Storages = {}
        from_host: list[torch.Tensor] = []
        for thing, tensors in found.items():
            try:
                if tensors and all(tensor.device != self._device for tensor in tensors):
                    from_host += self._to_bring(thing, tensors)
                else:
                    here |= self._to_move(thing, tensors)
            except commpool.InvalidArgument as error:
                what = f"region {self._home.name} cannot adopt this {type(thing).__name__}"
                raise commpool.InvalidArgument(f"{what}: {error}") from None
        self._bring(_by_storage(from_host), timeout)
        self._move(here, timeout)
        for thing in found:
            self._follow(thing)

    def _to_move(self, thing: Adoptable, tensors: list[torch.Tensor]) -> Storages:
        """What is on another device or in another region stays there, unless it is all there is."""
        alone = isinstance(thing, torch.Tensor)
        for tensor in tensors if alone else ():
            if tensor.device != self._device:
                raise commpool.InvalidArgument(f"a part of it is on {tensor.device}")
            if not _is_strided(tensor):
                raise commpool.InvalidArgument(f"its layout is {tensor.layout}")
            if (owner := owner_of(tensor.untyped_storage())) and owner is not self._home:
                raise commpool.InvalidArgument(f"it is in region {owner.name}")
        outside = self._outside(tensors)
        for storage, users in outside.items():
            if why := self._why_not_movable(storage, users, alone):
                raise commpool.InvalidArgument(why)
        if outside and self._device.type == "cuda" and graphs.captured:
            raise commpool.InvalidArgument(
                "a CUDA graph exists, which may have the addresses of its tensors. Adopt before "
                "you capture, or delete the graphs first"
            )
        return outside

    def _outside(self, tensors: list[torch.Tensor]) -> Storages:
        found = _by_storage(t for t in tensors if t.device == self._device and _is_strided(t))
        return {
            storage: users
            for storage, users in found.items()
            if storage.nbytes() and owner_of(storage) is None and storage not in POOLED
        }

    def _why_not_movable(
        self, storage: torch.UntypedStorage, users: list[torch.Tensor], alone: bool
    ) -> str | None:
        on_host = self._device.type == "cpu"
        if storage in exported or (on_host and storage.is_shared()):
            return "its memory is shared with other processes"
        if storage.resizable():
            return None
        # A model that was loaded from a mapped file is like this too, but has no other users.
        if on_host and not alone and memory.users_of(storage) <= len(set(map(id, users))):
            return None
        return "a NumPy array or another library has the address of its memory: adopt a clone"

    def _to_bring(self, thing: Adoptable, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._device.type != "cuda" or not all(tensor.is_cpu for tensor in tensors):
            raise commpool.InvalidArgument(
                f"it is on {tensors[0].device}, and the region on {self._device}"
            )
        if not all(map(_is_strided, tensors)) or contents.has_wrappers(thing):
            raise commpool.InvalidArgument(
                f"only plain tensors can come from the host: move it to {self._device} first"
            )
        counters = contents.host_counters(thing) if isinstance(thing, Optimizer) else set()
        return [tensor for tensor in tensors if id(tensor) not in counters]

    def _bring(self, storages: Storages, timeout: float) -> None:
        """As ``Module.to`` would. All the room comes first, so that no model is left in halves."""
        rooms = [self._home.new_storage(storage.nbytes(), timeout) for storage in storages]
        for (storage, tensors), room in zip(storages.items(), rooms, strict=True):
            room.copy_(storage)
            for tensor in tensors:
                moved = torch.empty(0, dtype=tensor.dtype, device=self._device)
                tensor.data = moved.set_(
                    room, tensor.storage_offset(), tensor.shape, tensor.stride()
                )

    def _move(self, storages: Iterable[torch.UntypedStorage], timeout: float) -> None:
        on_gpu = self._device.type == "cuda"
        for number, batch in enumerate(self._batches(storages)):
            if on_gpu and number == 0:
                torch.cuda.synchronize(self._device)
                torch.cuda.empty_cache()
            old = []
            try:
                if not memory.CAN_SWAP:
                    self._home.reallocate(batch)
                    continue
                # A copy between storages makes two tensors, and takes nearly twice as long.
                window = memory.bytes_of(batch[0])
                for storage in batch:
                    shape = (storage.nbytes(),)
                    old.append(self._home.empty(shape, torch.uint8, timeout, guarded=False))
                    old[-1].copy_(window.set_(storage))
                    memory.swap_memory(storage, old[-1].untyped_storage())
                    self._home.guard.add(storage)
            finally:
                if on_gpu:  # Before the old memory is freed, which may be for another stream.
                    torch.cuda.current_stream(self._device).synchronize()
                    old.clear()
                    torch.cuda.empty_cache()

    def _batches(
        self, storages: Iterable[torch.UntypedStorage]
    ) -> Iterator[list[torch.UntypedStorage]]:
        """By address, so that each of torch's segments can go as it empties."""
        ordered = sorted(storages, key=torch.UntypedStorage.data_ptr)
        ends = itertools.accumulate(storage.nbytes() for storage in ordered)
        places = (end // self._home.chunk_bytes for end in ends)
        for _, batch in itertools.groupby(zip(places, ordered, strict=True), lambda each: each[0]):
            yield [storage for _, storage in batch]

    def _follow(self, thing: Adoptable) -> None:
        if isinstance(thing, torch.Tensor) or thing in self.things:
            return
        self.things.add(thing)
        if not isinstance(thing, Optimizer):
            return
        seen = -1

        def after_step(optimizer: Optimizer, *_: Any) -> None:
            nonlocal seen
            count = sum(map(len, optimizer.state.values()))
            if count != seen and not self._home.is_capturing():
                seen = count
                self.take_latecomers(contents.state_of)

        self._followers += [
            thing.register_step_post_hook(untraced(after_step)),
            thing.register_load_state_dict_post_hook(
                lambda _: self.take_latecomers(contents.state_of)
            ),
        ]

    def take_latecomers(
        self, find: Callable[[Adoptable], list[torch.Tensor]] = contents.latest_of
    ) -> None:
        """Nobody has asked about these, such as gradients, so those that cannot move stay."""
        if not self.things or self._home.region.suspended:
            return
        if self._captures != graphs.count:
            self._captures = graphs.count
            everything = (each for thing in self.things for each in contents.latest_of(thing))
            self._in_graphs.update(self._outside(list(everything)))
        outside = self._outside([each for thing in list(self.things) for each in find(thing)])
        movable = [
            storage
            for storage, users in outside.items()
            if not (graphs.captured and storage in self._in_graphs)
            and not self._why_not_movable(storage, users, alone=False)
        ]
        try:
            self._move(movable, 0.0)
        except (commpool.Error, torch.OutOfMemoryError) as error:
            warnings.warn(
                f"commpool: some new tensors stay outside region {self._home.name}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )

    def stop_following(self) -> None:
        while self._followers:
            self._followers.pop().remove()

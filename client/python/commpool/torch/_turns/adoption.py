"""Finds the tensors of modules and optimizers, and follows those that a region has adopted."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

import commpool
from commpool.torch._core import graphs
from commpool.torch._internals import memory
from commpool.torch._internals.groups import untraced

Adoptable = nn.Module | Optimizer | torch.Tensor


def flatten(things: Iterable[object]) -> Iterator[Adoptable]:
    for thing in things:
        if isinstance(thing, Adoptable):
            yield thing
        elif isinstance(thing, Iterable) and not isinstance(thing, str | bytes):
            yield from flatten(thing.values() if isinstance(thing, Mapping) else thing)
        else:
            raise commpool.InvalidArgument(
                f"a region adopts modules, optimizers and tensors, not {type(thing).__name__}"
            )


def tensors_of(thing: Adoptable) -> list[torch.Tensor]:
    """The plain tensors that hold its bytes."""
    found: Iterable[object]
    if isinstance(thing, nn.Module):
        for module in thing.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # Or its parameters would be the gathered ones, which FSDP2 frees.
        parameters = list(thing.parameters())
        attributes = (value for module in thing.modules() for value in vars(module).values())
        found = [*parameters, *(p.grad for p in parameters), *thing.buffers(), *attributes]
    elif isinstance(thing, Optimizer):
        values = [value for state in thing.state.values() for value in state.values()]
        found = [*values, *(each for value in values if isinstance(value, list) for each in value)]
    else:
        found = [thing]
    tensors = (each for each in found if isinstance(each, torch.Tensor))
    return [plain for tensor in tensors for plain in memory.plain_tensors(tensor)]


class Adopted:
    """The modules and optimizers of one region. It keeps none of them alive."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        self._on_gpu = device.type == "cuda"
        self._things: weakref.WeakSet[nn.Module | Optimizer] = weakref.WeakSet()
        self._followers: list[RemovableHandle] = []
        self._guards: list[RemovableHandle] = []

    def add(self, thing: Adoptable, move_in: Callable[[list[torch.Tensor]], None]) -> None:
        """``move_in`` is given an optimizer's state whenever there is more of it."""
        if isinstance(thing, torch.Tensor) or thing in self._things:
            return
        self._things.add(thing)
        if self._on_gpu:
            graphs.follow()
        if not isinstance(thing, Optimizer):
            return
        seen = -1

        def after_step(optimizer: Optimizer, *_: object) -> None:
            nonlocal seen
            count = sum(map(len, optimizer.state.values()))
            if count != seen and not (self._on_gpu and torch.cuda.is_current_stream_capturing()):
                seen = count
                move_in(tensors_of(optimizer))

        self._followers += [
            thing.register_step_post_hook(untraced(after_step)),
            thing.register_load_state_dict_post_hook(lambda loaded: move_in(tensors_of(loaded))),
        ]

    def latecomers(self) -> list[torch.Tensor]:
        """Their tensors now, such as gradients. None if a graph may have the address of one."""
        if self._on_gpu and graphs.captured:
            return []
        return [tensor for thing in list(self._things) for tensor in tensors_of(thing)]

    def guard(self, suspended: bool) -> None:
        """While it is suspended, calls raise. At other times a call pays for no hook."""
        while self._guards:
            self._guards.pop().remove()
        for thing in list(self._things) if suspended else ():
            if isinstance(thing, Optimizer):
                self._guards.append(thing.register_step_pre_hook(self._refuse))
            else:
                self._guards += [
                    module.register_forward_pre_hook(self._refuse, prepend=True)
                    for module in thing.modules()
                ]

    def _refuse(self, thing: object, *_: object) -> NoReturn:
        raise commpool.FailedPrecondition(
            f"cannot use this {type(thing).__name__} while region {self._name} is suspended: "
            "resume the region, or take its turn, first"
        )

    def stop_following(self) -> None:
        while self._followers:
            self._followers.pop().remove()

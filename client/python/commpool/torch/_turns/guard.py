"""Makes a use of a suspended region's tensors an error that names it, and not a fault."""

import functools
import gc
import sys
import weakref
from collections.abc import Iterable
from typing import NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

import commpool
from commpool.torch._internals import memory
from commpool.torch._internals.modules import Hooks

exported: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""Storages that another process may have opened by CUDA IPC."""

# The modules of regions that are suspended.
_refusing: weakref.WeakKeyDictionary[nn.Module, "Guard"] = weakref.WeakKeyDictionary()


def _check_compiled(module: nn.Module) -> None:
    if _refusing and (guard := _refusing.get(module)):
        guard.refuse(module)


class Guard:
    """The storages are forbidden, which covers every way to reach them. Modules and optimizers
    get hooks too, which raise commpool's own error, and are all that torch 2.11 can have."""

    def __init__(self, name: str, addresses: range) -> None:
        self.is_up = False
        self._addresses = addresses
        self._advice = (
            f"while region {name} is suspended: resume the region, or take its turn, first"
        )
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_unknown = False
        self._hooks: list[RemovableHandle | Hooks] = []

    def add(self, storage: torch.UntypedStorage) -> None:
        self._storages.add(storage)

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._storages

    def note_block(self) -> None:
        """torch does not say which tensors a block has made, so they have to be looked for."""
        self._has_unknown = True

    def put_up(self, things: Iterable[nn.Module | Optimizer]) -> None:
        if self.is_up:
            return
        self.is_up = True
        for thing in things:
            self._hook(thing)
        if not memory.CAN_FORBID:
            return
        if self._has_unknown:
            self._find_tensors()
        why = f"commpool: cannot use this tensor {self._advice}"
        for storage in list(self._storages):
            if (memory.address_of(storage) or 0) in self._addresses:
                memory.forbid(storage, why)
            else:
                self._storages.discard(storage)  # It has been resized, or moved to a pool.

    def take_down(self) -> None:
        """At other times a call pays for no hook."""
        if not self.is_up:
            return
        for storage in list(self._storages):
            memory.allow(storage)
        while self._hooks:
            self._hooks.pop().remove()
        for module in [module for module, guard in _refusing.items() if guard is self]:
            del _refusing[module]
        self.is_up = False

    def _find_tensors(self) -> None:
        self._has_unknown = False
        plain = {torch.Tensor, nn.Parameter, *_subclasses(nn.Parameter)}
        for each in gc.get_objects():
            if type(each) not in plain:
                continue
            if (storage := memory.storage_in(each, self._addresses)) is not None:
                self._storages.add(storage)

    def _hook(self, thing: nn.Module | Optimizer) -> None:
        if isinstance(thing, Optimizer):
            self._hooks += [
                thing.register_step_pre_hook(self.refuse),
                thing.register_state_dict_pre_hook(self.refuse),
            ]
            return
        if "torch._dynamo.eval_frame" in sys.modules:
            memory.before_compiled_call(_check_compiled)
        modules = list(thing.modules())
        _refusing.update(dict.fromkeys(modules, self))
        self._hooks.append(Hooks(modules, lambda each: functools.partial(self._refuse, type(each))))

    def refuse(self, thing: object, *_: object) -> NoReturn:
        self._refuse(type(thing))

    def _refuse(self, kind: type, *_: object) -> NoReturn:
        raise commpool.FailedPrecondition(f"cannot use this {kind.__name__} {self._advice}")


def _subclasses(kind: type) -> list[type]:
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]

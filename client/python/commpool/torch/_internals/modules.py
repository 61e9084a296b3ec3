"""Passes over a list of modules. torch's own walk the whole tree for each kind of member."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

import torch
from torch import nn


def parameters_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    return _distinct(each for module in modules for each in module._parameters.values())


def buffers_of(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    return _distinct(each for module in modules for each in module._buffers.values())


def _distinct(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    return [*{id(each): each for each in tensors if each is not None}.values()]


class Hooks:
    """Runs ``hook_for(module)`` before all else in a forward, and in a save or load of state."""

    def __init__(
        self, modules: Iterable[nn.Module], hook_for: Callable[[nn.Module], Callable[..., None]]
    ) -> None:
        self._key = torch.utils.hooks.RemovableHandle(OrderedDict()).id
        self._tables = []
        for each in modules:
            hook = hook_for(each)
            tables = each._forward_pre_hooks, each._state_dict_pre_hooks
            for table in *tables, each._load_state_dict_pre_hooks:
                table[self._key] = hook
                table.move_to_end(self._key, last=False)  # type: ignore[attr-defined]
                self._tables.append(table)

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self._key, None)

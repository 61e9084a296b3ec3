"""Where an FSDP2 model's steps end, in training and in a rehearsal alike."""

from collections.abc import Callable

import torch
from torch import nn

from commpool.torch import _internals


def after_each_pass(model: nn.Module, callback: Callable[[], None]) -> list[Callable[[], None]]:
    """Call ``callback`` after each backward pass, and each forward pass that can have none.

    Returns the functions that undo this.
    """

    @_internals.groups.untraced
    def after_forward(*_: object) -> None:
        if not (torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())):
            callback()

    return [
        *(module.register_forward_hook(after_forward).remove for module in _called(model)),
        _internals.fsdp.after_forward_method(model, after_forward),
        _internals.fsdp.after_backward(model, callback),
    ]


def _called(model: nn.Module) -> list[nn.Module]:
    """The modules that a trainer calls: the model, or the members of a container of models."""
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        return [module for member in model.children() for module in _called(member)]
    return [model]

"""Where an FSDP2 model's steps end, in training and in a rehearsal alike."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from commpool.torch import _internals


class Steps:
    """Calls ``end_step`` after each backward pass, and each forward pass that can have none.

    A script can also call the model in ways that no hook sees: one part at a time, or with
    gradients on and no backward pass. So a step also ends where a unit's gathers start to repeat.
    """

    # Two forward passes for one loss are common, and are one step.
    _MOST_FORWARD_GATHERS = 2

    def __init__(
        self,
        model: nn.Module,
        end_step: Callable[[], None],
        end_backward: Callable[[], None] = lambda: None,
    ) -> None:
        self._end_step = end_step
        self._forward_gathers: Counter[object] = Counter()

        @_internals.groups.untraced
        def after_forward(*_: object) -> None:
            if not (torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())):
                self._end()

        def after_backward() -> None:
            end_backward()
            self._end()

        self.undo: list[Callable[[], None]] = [
            *(module.register_forward_hook(after_forward).remove for module in _called(model)),
            _internals.fsdp.after_forward_method(model, after_forward),
            _internals.fsdp.after_backward(model, after_backward),
        ]
        """The functions that remove its hooks."""

    def before_buffer(self, unit: object) -> None:
        """Call it before each buffer is made, with something that stands for its unit."""
        if _internals.ddp.in_backward():
            self._forward_gathers.clear()
            return
        if self._forward_gathers[unit] == self._MOST_FORWARD_GATHERS:
            self._end()
        self._forward_gathers[unit] += 1

    def _end(self) -> None:
        self._forward_gathers.clear()
        self._end_step()


def _called(model: nn.Module) -> list[nn.Module]:
    """The modules that a trainer calls: the model, or the members of a container of models."""
    if isinstance(model, nn.ModuleList | nn.ModuleDict):
        return [module for member in model.children() for module in _called(member)]
    return [model]

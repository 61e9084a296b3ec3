"""Watching torch's operators, and copying many tensors with one."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "tree_leaves"]

unwatched = _disable_current_modes
copy_each = torch._foreach_copy_


def writes(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)

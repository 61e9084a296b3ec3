"""Takes a rehearsal's tensors, which have no data, out of the caches of the model's own code."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from commpool.torch import _internals

_MISSING = object()


@contextlib.contextmanager
def leaving_no_fakes(model: nn.Module, mode: Any) -> Iterator[None]:
    """Cleans `functools` caches, globals and the attributes of the model's classes.

    A tensor that is kept anywhere else makes the real model raise, and never gives a wrong result.
    """
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    before = [(owner, dict(vars(owner))) for owner in (*modules, *classes)]
    containers = [
        (value, len(value))
        for _, values in before
        for value in values.values()
        if issubclass(type(value), dict | list)
    ]

    def holds_fake(value: object) -> bool:
        tensors = _internals.rehearsal.tensors_in(value)
        return any(_internals.rehearsal.is_fake(tensor, mode) for tensor in tensors)

    try:
        yield
    finally:
        _internals.rehearsal.retire(mode)
        for cache in _internals.rehearsal.functools_caches():
            if holds_fake(gc.get_referents(cache)):
                cache.cache_clear()
        for owner, values in before:
            for name, value in list(vars(owner).items()):
                old = values.get(name, _MISSING)
                if value is not old and holds_fake(value):
                    delattr(owner, name) if old is _MISSING else setattr(owner, name, old)
        for container, length in containers:
            if len(container) == length:
                continue
            entries = container.items() if isinstance(container, dict) else enumerate(container)
            for key in reversed([key for key, value in list(entries) if holds_fake(value)]):
                del container[key]

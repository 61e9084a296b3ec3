"""Which dtype an engine keeps each tensor in, so that a trainer sends no more bits than that."""

from collections.abc import Iterable, Mapping

import torch

from commpool.torch._engines.parameters import Parameters

_USUAL = "*"


def describe(parameters: Parameters, usual: torch.dtype) -> dict[str, torch.dtype]:
    """An engine's usual dtype, and its matrices that have another."""
    found = {
        _ending(name): parameter.dtype
        for name, parameter in parameters.items()
        if parameter.dim() > 1 and parameter.is_floating_point() and parameter.dtype != usual
    }
    return found | {_USUAL: usual}


class Narrowing:
    """A trainer's side of ``describe``. A cast never changes what the engine ends up with.

    Vectors are never cast. They are few bytes, and they are what engines tend to rename, or to
    compute with as they load.

    Args:
        names: Of the trainer's parameters.
    """

    def __init__(self, described: Mapping[str, torch.dtype], names: Iterable[str]) -> None:
        self._kept = described.keys() - {_USUAL}
        knows_all = self._kept <= set(map(_ending, names))
        self.usual = described[_USUAL] if knows_all else None
        """None if the engine has a wide matrix under a name of its own, so nothing is cast."""

    def dtype_of(self, name: str, dtype: torch.dtype, dimensions: int) -> torch.dtype:
        if self.usual is None or dimensions < 2 or _ending(name) in self._kept:
            return dtype
        narrows = dtype.is_floating_point and dtype.itemsize > self.usual.itemsize
        return self.usual if narrows else dtype


def _ending(name: str) -> str:
    """The module's own name and the parameter's, on which an engine and a trainer mostly agree."""
    return ".".join(name.replace(".base_layer.", ".").split(".")[-2:])

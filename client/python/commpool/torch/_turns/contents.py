"""Finds the tensors that belong to a module or an optimizer, and no others."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import commpool
from commpool.torch._internals import ddp, fsdp1, memory
from commpool.torch._internals.modules import buffers_of, parameters_of

Adoptable = nn.Module | Optimizer | torch.Tensor

_COUNTERS = "step", "mu_product"


def flatten(things: Iterable[object]) -> Iterator[Adoptable]:
    for thing in things:
        if isinstance(thing, Optimizer) and (wrapped := _wrapped_optimizers(thing)):
            yield from flatten(wrapped)
        elif isinstance(thing, Adoptable):
            yield thing
        elif isinstance(thing, Iterable) and not isinstance(thing, str | bytes):
            yield from flatten(thing.values() if isinstance(thing, Mapping) else thing)
        else:
            raise commpool.InvalidArgument(
                f"a region adopts modules, optimizers and tensors, not {type(thing).__name__}"
            )


def _wrapped_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers of accelerate, Lightning and torchtitan only pass their calls on to these."""
    return [each for each in _spread(vars(optimizer).values()) if isinstance(each, Optimizer)]


def _spread(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else [value]


def tensors_of(thing: Adoptable, late: bool = False) -> list[torch.Tensor]:
    """The plain tensors that hold its bytes. With ``late``, nobody has just asked for them."""
    found: Iterable[object]
    if isinstance(thing, nn.Module):
        return _of_module(thing, late)
    if isinstance(thing, Optimizer):
        # Master weights are the optimizer's alone.
        own = [each for group in thing.param_groups for each in group["params"]]
        # FSDP1 may have its own whole.
        own = [each for each in own if not hasattr(each, "_local_shard")]
        found = [*own, *(each.grad for each in own), *state_of(thing)]
    else:
        found = [thing]
    return _plain(found)


def latest_of(thing: Adoptable) -> list[torch.Tensor]:
    return tensors_of(thing, late=True)


def state_of(thing: Adoptable) -> list[torch.Tensor]:
    states = thing.state.values() if isinstance(thing, Optimizer) else []
    return _plain(_spread(value for state in states for value in state.values()))


def host_counters(optimizer: Optimizer) -> set[int]:
    """The ids of the counts of steps that it keeps on the host, wherever its parameters are."""
    groups = (g for g in optimizer.param_groups if not (g.get("capturable") or g.get("fused")))
    states = (optimizer.state.get(each, {}) for group in groups for each in group["params"])
    return {id(value) for state in states for key, value in state.items() if key in _COUNTERS}


def has_wrappers(thing: Adoptable) -> bool:
    """Whether some of its own tensors are such as a DTensor, which knows its device."""
    own: Iterable[torch.Tensor]
    if isinstance(thing, Optimizer):
        own = (each for group in thing.param_groups for each in group["params"])
    else:
        own = thing.parameters() if isinstance(thing, nn.Module) else [thing]
    return any([*map(id, memory.plain_tensors(each))] != [id(each)] for each in own)


def _plain(found: Iterable[object]) -> list[torch.Tensor]:
    tensors = [each for each in found if isinstance(each, torch.Tensor)]
    if all(type(tensor) in (torch.Tensor, nn.Parameter) for tensor in tensors):
        return tensors
    return [plain for tensor in tensors for plain in memory.plain_tensors(tensor)]


def _of_module(model: nn.Module, late: bool) -> list[torch.Tensor]:
    modules = list(model.modules())
    found: list[object] = []
    passing: set[torch.UntypedStorage] = set()
    for module in modules:
        # Or its parameters would be the gathered ones, which it frees.
        if isinstance(module, FSDPModule):
            module.reshard()
        elif isinstance(module, fsdp1.FullyShardedDataParallel):
            fsdp1.reshard(module)
            found += fsdp1.lasting_tensors(module)
            passing |= fsdp1.passing_storages(module)
        elif isinstance(module, DistributedDataParallel) and ddp.has_lasting_buckets(module):
            found += map(memory.bytes_of, ddp.buckets(module))
    parameters = parameters_of(modules)
    found += [*parameters, *(parameter.grad for parameter in parameters)]
    found += (buffer for buffer in buffers_of(modules) if not late or _is_whole(buffer))
    found += _attributes(modules, late)
    tensors = _plain(found)
    return [x for x in tensors if x.untyped_storage() not in passing] if passing else tensors


def _is_whole(tensor: torch.Tensor) -> bool:
    """A slice of something larger is likely the caller's, as of a data set."""
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return not plain or tensor.nbytes >= tensor.untyped_storage().nbytes()


def _attributes(owners: Iterable[object], late: bool) -> list[torch.Tensor]:
    """A module may only remember a tensor, such as its latest input. So one that comes late is
    taken only if nothing else refers to it."""
    held = [each for owner in owners for each in vars(owner).values() if type(each) is torch.Tensor]
    whole = [each for each in held if each.layout == torch.strided and _is_whole(each)]
    if not late:
        return whole
    del held
    owned = Counter(map(id, whole))
    return [
        each
        for each in whole
        # An owner's reference and this list's, for each owner; the loop's; and the argument.
        if sys.getrefcount(each) <= 2 * owned[id(each)] + 2
        and memory.users_of(each.untyped_storage()) == 1
    ]

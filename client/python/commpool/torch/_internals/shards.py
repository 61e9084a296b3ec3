"""This rank's shards of an FSDP or FSDP2 model, found without any gather."""

import re
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._runtime_utils import _lazy_init
from torch.distributed.tensor import DTensor, Replicate, Shard

_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")


class Member(NamedTuple):
    names: list[str]  # More than one if it is tied.
    offset: int  # In elements, from the start of its run.
    shape: torch.Size


class Run(NamedTuple):
    """Tensors that lie end to end. The ranks of the group each have ``length`` of the elements."""

    local: torch.Tensor  # Flat. It may lack the padding at the run's end.
    length: int
    group: dist.ProcessGroup | None  # None if every rank has all of it.
    members: list[Member]


def runs_of(model: torch.nn.Module) -> list[Run] | None:
    """All of its state, or None if some is on the host or is sharded in another way."""
    with torch.no_grad():
        runs = _of_fsdp1(model) if isinstance(model, FullyShardedDataParallel) else _of_fsdp2(model)
    return runs if runs and all(run.local.is_cuda for run in runs) else None


def _whole(name: str, tensor: torch.Tensor) -> Run:
    return Run(tensor.reshape(-1), tensor.numel(), None, [Member([name], 0, tensor.shape)])


def _of_fsdp2(model: torch.nn.Module) -> list[Run] | None:
    runs: dict[int, Run] = {}
    groups: dict[object, dist.ProcessGroup] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in runs:
            runs[id(tensor)].members[0].names.append(name)
        elif not isinstance(tensor, DTensor):
            runs[id(tensor)] = _whole(name, tensor)
        else:
            if (sharding := (id(tensor.device_mesh), tensor.placements)) not in groups:
                *others, last = tensor.placements
                if last != Shard(0) or any(each != Replicate() for each in others):
                    return None
                groups[sharding] = tensor.device_mesh.get_group(len(others))
            shape, group = tensor.shape, groups[sharding]
            length = -(-shape[0] // group.size()) * shape[1:].numel()
            local = tensor._local_tensor.reshape(-1)
            runs[id(tensor)] = Run(local, length, group, [Member([name], 0, shape)])
    return list(runs.values())


def _of_fsdp1(model: Any) -> list[Run]:
    """Its ``state_dict()`` would gather every flat parameter, only to cut it up again."""
    _lazy_init(model, model)
    paths: dict[torch.nn.Module, list[str]] = {}
    runs = []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = _WRAPPERS.sub("", f"{path}.") if path else ""
        paths.setdefault(module, []).append(prefix)
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                runs.append(_whole(prefix + name, buffer))
    for handle in model._all_handles:
        flat, members, offset = handle.flat_param, {}, 0
        described = zip(flat._param_infos, flat._shapes, strict=True)
        for numel, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
            if not is_padding:
                (name, module, _), shape = next(described)
                members[module, name] = Member([x + name for x in paths[module]], offset, shape)
            offset += numel
        for tie in flat._shared_param_infos:
            names = members[tie.prim_module, tie.prim_param_name].names
            names += {path + tie.param_name for path in paths[tie.module]}.difference(names)
        group = handle.process_group if handle.uses_sharded_strategy else None
        runs.append(Run(flat._local_shard, len(flat._local_shard), group, [*members.values()]))
    return runs

"""For `estimate`, which runs FSDP2 on a copy of the model that has no data."""

import contextlib
import copy
import dataclasses
import functools
import gc
import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed import distributed_c10d
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

from commpool.torch._internals.fsdp import (
    Unit,
    is_foreign,
    param_groups,
    state_of,
    states_of,
)

_STREAMS = ("all_gather_copy_in", "all_gather", "reduce_scatter", "all_reduce")

# What FSDPModule's setters leave on a parameter group, if it bears on the order of buffers.
_SCHEDULE_SETTINGS = {
    "reshard_after_backward",
    "unshard_async_op",
    "unshard_in_backward",
    "reduce_scatter_max_input_buffers",
    "reduce_scatter_unused_params",
}

_HOOK_TABLES = {name for name in vars(nn.Module()) if "_hooks" in name}

_one_fake_world = threading.RLock()


class _PrivateWorld:
    """Stands in for c10d's table of process groups: empty on one thread, unchanged on others."""

    def __init__(self, real: Any) -> None:
        # Groups are also registered by number in C++, so these start far from the job's own.
        own = {"default_pg": None, "group_count": real.group_count + (1 << 20)}
        vars(self).update(_real=real, _own=own, _thread=threading.get_ident())

    def __getattr__(self, name: str) -> Any:
        if threading.get_ident() != self._thread:
            return getattr(self._real, name)
        if name not in self._own:
            self._own[name] = type(getattr(self._real, name))()
        return self._own[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if threading.get_ident() != self._thread:
            setattr(self._real, name, value)
        else:
            self._own[name] = value


@contextlib.contextmanager
def fake_world(size: int) -> Iterator[None]:
    """Makes this thread rank 0 of `size` ranks that do not exist. A job's groups are untouched."""
    # Imported only now, because this registers a backend.
    store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    clear_cache = importlib.import_module(
        "torch.distributed.tensor.debug"
    )._clear_sharding_prop_cache
    c10d: Any = distributed_c10d
    with _one_fake_world:
        saved = c10d._world, c10d._backend, c10d._default_pg_init_method, sys.excepthook
        c10d._world = _PrivateWorld(c10d._world)
        # DTensor's cache takes meshes of one shape for the same, and would mix the two worlds.
        clear_cache()
        try:
            dist.init_process_group("fake", store=store, rank=0, world_size=size)
            yield
        finally:
            clear_cache()
            for name in c10d._world.pg_names.values():
                c10d._unregister_process_group(name)
            c10d._world, c10d._backend, c10d._default_pg_init_method, sys.excepthook = saved
            c10d._update_default_pg(c10d._world.default_pg)


def fake_tensors() -> FakeTensorMode:
    """A mode in which tensors have shapes but no data."""
    mode: FakeTensorMode = FakeTensorMode(allow_non_fake_inputs=True)
    return mode


def is_fake(value: object, mode: FakeTensorMode) -> bool:
    return isinstance(value, FakeTensor) and value.fake_mode is mode


def retire(mode: FakeTensorMode) -> None:
    """Make arithmetic between its tensors and real ones raise, and not give one more fake."""
    mode.allow_non_fake_inputs = False


def functools_caches() -> list[Any]:
    return [each for each in gc.get_objects() if type(each) is functools._lru_cache_wrapper]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in any nest of tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def fake_like(value: Any) -> Any:
    """Replaces each tensor in a nest by a fake one on the CPU. Needs `fake_tensors()`."""

    def one(tensor: torch.Tensor) -> torch.Tensor:
        shape = tensor.to_local().shape if isinstance(tensor, DTensor) else tensor.shape
        return torch.empty(shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)

    return tree_map_only(torch.Tensor, one, value)


def _fsdp_params(state: Any) -> list[Any]:
    return [param for group in param_groups(state) for param in group.fsdp_params]


def mesh_label(unit: Unit) -> str:
    """The name and size of the mesh dimension that the unit is sharded over, such as `dp8`."""
    mesh, dim = unit._group.mesh_info.mesh, unit._group.mesh_info.shard_mesh_dim
    return f"{mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else 'dp'}{mesh.size(dim)}"


def stream_namer(model: nn.Module) -> Callable[[], str]:
    """A function that says which of the streams of FSDP2 is current, or `default`."""
    states = weakref.WeakSet(states_of(model))  # Finalizers hold the function, and they are roots.

    def current() -> str:
        for state in states:
            stream = state._device_handle.current_stream()
            for name in _STREAMS:
                if getattr(state._comm_ctx, f"{name}_stream", None) == stream:
                    return name
        return "default"

    return current


def sharded_over(model: nn.Module) -> tuple[int, str] | None:
    """The ranks in the model's largest mesh and its device type, or None if it is not sharded."""
    meshes = [group.mesh_info.mesh for state in states_of(model) for group in param_groups(state)]
    return max(((mesh.size(), mesh.device_type) for mesh in meshes), default=None)


class _Uncompiled(nn.Module):
    """The twin of torch.compile's wrapper, whose own forward is bound to the original module."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        inner = self._modules["_orig_mod"]
        return inner if name == "_orig_mod" else getattr(inner, name)


def make_twin(model: nn.Module, *, keep_hooks: bool) -> dict[nn.Module, nn.Module]:
    """Copies the model, unsharded and with fake tensors, and maps each module to its copy.

    Needs `fake_tensors()`. Forward hooks are copied if `keep_hooks`, and other hooks never.
    """
    twins: dict[nn.Module, nn.Module] = {}
    for module in model.modules():
        # fully_shard makes a module's class a subclass of FSDPModule and of the original.
        cls = type(module).__bases__[1] if isinstance(module, FSDPModule) else type(module)
        twins[module] = object.__new__(_Uncompiled if "_orig_mod" in module._modules else cls)
    memo: dict[int, Any] = {id(module): twin for module, twin in twins.items()}

    for state in states_of(model):
        for param in _fsdp_params(state):
            sharded = param.sharded_param
            twin = nn.Parameter(
                torch.empty(param._orig_size, dtype=sharded.dtype), sharded.requires_grad
            )
            memo[id(sharded)] = memo[id(getattr(param, "_unsharded_param", sharded))] = twin
    attributes = {module: _own_attributes(module, keep_hooks) for module in twins}
    for tensor in tensors_in(list(attributes.values())):
        if id(tensor) not in memo:
            fake = fake_like(tensor)
            is_param = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(fake, tensor.requires_grad) if is_param else fake

    for module, twin_module in twins.items():
        nn.Module.__init__(twin_module)
        for name, value in attributes[module].items():
            try:
                value = copy.deepcopy(value, memo)
            except Exception:  # A lock or a process group, say: the twin shares it.
                memo.pop(id(value), None)
            vars(twin_module)[name] = value
    return twins


def _own_attributes(module: nn.Module, keep_hooks: bool) -> dict[str, Any]:
    """What a module holds, less what FSDP2 and torch.compile have put there."""
    if "_orig_mod" in module._modules:
        return {"_modules": module._modules}
    foreign = (STATE_KEY, REGISTRY_KEY, "_compiled_call_impl")
    attributes = {}
    for name, value in vars(module).items():
        if name in _HOOK_TABLES:
            if not keep_hooks or "forward" not in name:
                continue
            value = copy.copy(value)
            for key in [key for key, hook in value.items() if is_foreign(hook)]:
                del value[key]
        if name not in foreign:
            attributes[name] = value
    return attributes


def shard_alike(model: nn.Module, twins: dict[nn.Module, nn.Module]) -> None:
    """Shards the twins as `model` is sharded. Needs `fake_world()`, but not fake tensors."""
    meshes: dict[tuple[int, ...], DeviceMesh] = {}

    def mesh_like(mesh_info: Any) -> DeviceMesh:
        shape = tuple(mesh_info.mesh.shape)
        if shape not in meshes:
            ranks = torch.arange(mesh_info.mesh.size()).view(shape)
            meshes[shape] = DeviceMesh("cpu", ranks, mesh_dim_names=mesh_info.mesh.mesh_dim_names)
        return meshes[shape]

    def twin_of(param: Any) -> Any:
        return getattr(twins[param._module_info.module], param._module_info.param_name)

    def reshard_like(group: Any) -> bool | int:
        if (after := group.post_forward_mesh_info) is None:
            return False
        return bool(after.shard_mesh_size == group.mesh_info.shard_mesh_size) or int(
            after.shard_mesh_size
        )

    @functools.cache
    def mesh_info_like(group: Any) -> Any:
        return dataclasses.replace(group.mesh_info, mesh=mesh_like(group.mesh_info))

    def place(groups: list[Any], twin: nn.Parameter) -> Any:
        group, param = params[twin]
        placement = Shard(param.fsdp_placement.dim)
        if group is groups[0]:
            return placement
        return vars(_fsdp_common)["ShardPlacementResult"](placement, mesh_info_like(group))

    states = states_of(model)
    everywhere = [group for state in states for group in param_groups(state)]
    params = {twin_of(param): (group, param) for group in everywhere for param in group.fsdp_params}
    ignored = set(twins[model].parameters()) - params.keys()
    for state in states:
        groups = param_groups(state) or everywhere
        unit: Any = [twins[module] for module in state._modules]
        fully_shard(
            unit if len(unit) > 1 else unit[0],
            mesh=mesh_like(groups[0].mesh_info),
            reshard_after_forward=reshard_like(groups[0]),
            shard_placement_fn=functools.partial(place, groups),
            mp_policy=state._mp_policy,
            ignored_params=ignored,
        )
    for state in states:
        twin_state = state_of(twins[state._modules[0]])
        twin_state._auto_reshard_after_forward = state._auto_reshard_after_forward
        for name in ("_states_to_forward_prefetch", "_states_to_backward_prefetch"):
            setattr(
                twin_state, name, [state_of(twins[s._modules[0]]) for s in getattr(state, name)]
            )
        for group, twin_group in zip(param_groups(state), param_groups(twin_state), strict=True):
            for name in _SCHEDULE_SETTINGS & vars(group).keys():
                setattr(twin_group, name, getattr(group, name))
        for param, twin_param in zip(_fsdp_params(state), _fsdp_params(twin_state), strict=True):
            twin_param.mp_policy = param.mp_policy

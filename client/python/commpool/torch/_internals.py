"""Every use of torch's private names, so that a new release of torch breaks this file or none."""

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
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

import commpool

_OLDEST, _NEWEST = "2.11", "2.16"


def _unsupported(why: object) -> commpool.Unsupported:
    return commpool.Unsupported(
        f"commpool.torch works with torch {_OLDEST} to {_NEWEST}, built with torch.distributed, "
        f"and not with this torch {torch.__version__}: {why}"
    )


# A newer release is not refused for its number, only for lacking a name that is used here.
if torch.__version__ < f"{_OLDEST}.0.dev0":
    raise _unsupported("it is too old")
try:
    from torch._C import _from_dlpack
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed import distributed_c10d
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule, fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_common
    from torch.distributed.fsdp._fully_shard._fsdp_api import AllGather, ReduceScatter
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
        DefaultAllGather,
        DefaultReduceScatter,
    )
    from torch.distributed.tensor import DTensor, Shard
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError as error:
    raise _unsupported(error) from error

__all__ = ["AllGather", "DefaultAllGather", "DefaultReduceScatter", "ReduceScatter"]

_P = ParamSpec("_P")
_R = TypeVar("_R")

# torch.from_dlpack, without its Python wrapper.
from_dlpack: Callable[[Any], torch.Tensor] = _from_dlpack

# FSDP2's own, which call each collective by the name that this release prefers.
stock_all_gather = DefaultAllGather()
stock_reduce_scatter = DefaultReduceScatter()


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep torch.compile out of a function, without importing the compiler until it is called."""
    return cast(Callable[_P, _R], torch._disable_dynamo(function))


def current_stream_getter(device: torch.device) -> Callable[[], int]:
    """Return a function that gives the raw handle of a GPU's current stream on its thread."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def pluggable_allocator(allocate: int, free: int) -> Any:
    """What CUDAPluggableAllocator makes of two functions, which it can only look up by name."""
    return torch._C._cuda_customAllocator(allocate, free)


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def communicator_getter(backend: Any) -> Callable[[], int] | None:
    """A function that gives the current GPU's ncclComm_t, if the backend has one."""
    return getattr(backend, "_comm_ptr", None)


def timeout_of(backend: Any) -> timedelta:
    return cast(timedelta, backend.options._timeout)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` last in the backward pass that is running, if one is."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    if in_backward():
        queue(lambda: queue(callback))  # Behind those that are queued later in the pass.


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside torch.compile's wrapper, or `model` itself."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner


Hook = Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]

# What to call when a script registers a hook with a reducer that has one of ours.
_hooked: "weakref.WeakKeyDictionary[Any, Callable[[object, Hook], None]]"
_hooked = weakref.WeakKeyDictionary()


def is_hooked(ddp: Any) -> bool:
    return hasattr(ddp, "reducer") and ddp.reducer in _hooked


def why_not_hookable(ddp: Any) -> str | None:
    if ddp._delay_all_reduce_all_params:
        return "all its parameters are in delay_all_reduce_named_params"
    return "torch.compile runs its reducer" if ddp._use_python_reducer else None


def hook_reducer(ddp: Any, hook: Hook, give_way: Callable[[object, Hook], None]) -> bool:
    """Register a comm hook that stays out of the model's pickles and copies.

    Returns False if the model has one. A reducer takes only one hook in its life, so one that the
    script registers later goes to ``give_way``.
    """
    try:
        dist._register_comm_hook(ddp.reducer, None, hook)
    except RuntimeError:
        return False
    _divert_later_hooks()
    _hooked[ddp.reducer] = give_way
    return True


@functools.cache
def _divert_later_hooks() -> None:
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    register, register_builtin = dist._register_comm_hook, dist._register_builtin_comm_hook
    builtin = {
        dist.BuiltinCommHookType.ALLREDUCE: default_hooks.allreduce_hook,
        dist.BuiltinCommHookType.FP16_COMPRESS: default_hooks.fp16_compress_hook,
    }

    def divert(reducer: Any, state: object, hook: Hook) -> None:
        if reducer in _hooked:
            _hooked[reducer](state, hook)
        else:
            register(reducer, state, hook)

    def divert_builtin(reducer: Any, kind: Any) -> None:
        if reducer in _hooked:
            divert(reducer, OWN_GROUP, builtin[kind])
        else:
            register_builtin(reducer, kind)

    vars(dist).update(_register_comm_hook=divert, _register_builtin_comm_hook=divert_builtin)


# Stands for the model's process group, as the state of a hook that DDP has built in.
OWN_GROUP = object()


def may_have_joined(ddp: Any) -> bool:
    """Whether the model has been given to a join context. DDP never takes that back."""
    return bool(ddp._join_config.enable)


def averages_over_active_ranks(ddp: Any) -> bool:
    return may_have_joined(ddp) and not ddp._divide_by_initial_world_size


def is_destroyed(group: dist.ProcessGroup) -> bool:
    """Whether the group has been destroyed. One that has only been aborted is still listed."""
    return group not in distributed_c10d._world.pg_map


class Unit:
    """The parameters that FSDP2 gathers and reduces together."""

    def __init__(self, name: str, parameter_group: Any) -> None:
        self.name = name
        self._group = parameter_group

    @property
    def process_group(self) -> dist.ProcessGroup:
        return cast(dist.ProcessGroup, self._group.mesh_info.shard_process_group)

    @property
    def process_groups(self) -> list[dist.ProcessGroup]:
        """Also the one that it gathers over after resharding to fewer ranks."""
        after_forward = getattr(self._group.post_forward_mesh_info, "shard_process_group", None)
        return [self.process_group, after_forward or self.process_group]

    @property
    def device(self) -> torch.device:
        return cast(torch.device, self._group.device)

    # Not through set_custom_all_gather, which refuses a module with a mesh for each parameter.
    @property
    def comms(self) -> tuple[AllGather, ReduceScatter]:
        return self._group._all_gather_comm, self._group._reduce_scatter_comm

    @comms.setter
    def comms(self, comms: tuple[AllGather, ReduceScatter]) -> None:
        self._group._all_gather_comm, self._group._reduce_scatter_comm = comms

    @property
    def replicas(self) -> dist.ProcessGroup | None:
        """The group that HSDP all-reduces the reduced shards over."""
        return getattr(self._group.mesh_info, "replicate_process_group", None)

    def after_copy_out(self, callback: Callable[[torch.Tensor], None]) -> Callable[[], None]:
        """Call ``callback`` with each gathered buffer, once FSDP2 has queued its last use of it.

        That is the copy into the parameters, on the current stream. Returns the undoing.
        """
        group = self._group

        def wait_for_unshard() -> None:
            result = group._all_gather_result
            type(group).wait_for_unshard(group)
            # From torch 2.16 on the user may give a function for the copy, which may do anything.
            copy_out = getattr(group, "_all_gather_output_fn", None)
            if result and (copy_out is None or _is_foreign(copy_out)):
                callback(result.all_gather_output)

        group.wait_for_unshard = untraced(wait_for_unshard)
        return functools.partial(delattr, group, "wait_for_unshard")


def _state(module: nn.Module) -> Any:
    return module._get_fsdp_state() if isinstance(module, FSDPModule) else None


def _states(model: nn.Module) -> list[Any]:
    """Those of inner units come first, which is the order to shard in."""
    found: dict[Any, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        if (state := _state(module)) is not None:
            found.pop(state, None)
            found[state] = None

    visit(model)
    return list(found)


def _param_groups(state: Any) -> list[Any]:
    """Those that shard their parameters. Replicated ones use no buffers."""
    many = hasattr(state, "_fsdp_param_groups")  # From torch 2.12 on.
    groups = state._fsdp_param_groups if many else [state._fsdp_param_group]
    return [group for group in groups if group and hasattr(group.mesh_info, "shard_process_group")]


def units(model: nn.Module) -> list[Unit]:
    """Return the sharded units of a model and of all its submodules, outermost first."""
    found: dict[Any, Unit] = {}  # Modules that were sharded as a list share their units.
    try:
        for name, module in model.named_modules():
            for group in _param_groups(state) if (state := _state(module)) else []:
                unit = found.setdefault(group, Unit(name or type(module).__name__, group))
                # Fail here, and not silently or in mid-step, if a name has changed.
                _ = unit.comms, state._root_post_backward_final_callback
                _ = group.wait_for_unshard, group._all_gather_result
    except AttributeError as error:
        raise _unsupported(error) from error
    return list(found.values())


def after_backward(model: nn.Module, callback: Callable[[], None]) -> Callable[[], None]:
    """Call ``callback`` when FSDP2 has finished a backward pass and let go of its buffers.

    Returns a function that undoes this. An autograd callback of our own would not do: under
    reentrant checkpointing it fires at the end of each inner backward pass.
    """
    states = _states(model)

    def is_in_pass(context: Any) -> bool:
        by_hand = getattr(context, "manual_backward_finalization_active", False)
        return bool(context.post_backward_final_callback_queued or by_hand)

    def finish(state: Any) -> None:
        if not any(is_in_pass(other._state_ctx) for other in states):
            callback()

    def finish_if_last(state: Any) -> None:
        if state._state_ctx.is_last_backward:
            finish(state)

    # FSDP2 queues the first method on whichever state the pass reaches first. The second ends a
    # pass under set_manual_backward_finalization, in the releases that have it.
    return _follow(
        states,
        {
            "_root_post_backward_final_callback": finish_if_last,
            "wait_for_gradient_reduction": finish,
        },
    )


def after_forward_method(model: nn.Module, callback: Callable[[], None]) -> Callable[[], None]:
    """Call ``callback`` after a root's method that was given to ``register_fsdp_forward_method``.

    Such a method runs no module hook. Returns a function that undoes this.
    """

    def finish(state: Any) -> None:
        if state._is_root:
            callback()

    # A plain forward pass does not come here: its hook was bound by fully_shard.
    return _follow(_states(model), {"_post_forward": finish})


def _follow(states: list[Any], followers: dict[str, Callable[[Any], None]]) -> Callable[[], None]:
    """Have each state call a follower after the method of that name. Returns the undoing."""

    def call(state: Any, name: str, *arguments: Any, **options: Any) -> Any:
        result = getattr(type(state), name)(state, *arguments, **options)
        followers[name](state)
        return result

    followed = [(state, name) for state in states for name in followers if hasattr(state, name)]
    for state, name in followed:
        setattr(state, name, functools.partial(untraced(call), state, name))

    def undo() -> None:
        for state, name in followed:
            delattr(state, name)

    return undo


def all_gather_out(output: torch.Tensor, shard: torch.Tensor, size: int, group: str) -> None:
    """Gather with the functional collective that takes its output, and wait for it."""
    functional = torch.ops._c10d_functional
    functional.wait_tensor(functional.all_gather_into_tensor_out(shard, size, group, out=output))


# The rest is for `estimate`, which runs FSDP2 on a copy of the model that has no data.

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


def purge_caches(mode: FakeTensorMode) -> None:
    """Empty each `functools` cache that holds a tensor of the mode, as a model's helpers may."""

    def is_fake(tensor: torch.Tensor) -> bool:
        return getattr(tensor, "fake_mode", None) is mode

    for cache in [each for each in gc.get_objects() if type(each) is functools._lru_cache_wrapper]:
        if any(map(is_fake, tensors_in(gc.get_referents(cache)))):
            cache.cache_clear()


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
    return [param for group in _param_groups(state) for param in group.fsdp_params]


def mesh_label(unit: Unit) -> str:
    """The name and size of the mesh dimension that the unit is sharded over, such as `dp8`."""
    mesh, dim = unit._group.mesh_info.mesh, unit._group.mesh_info.shard_mesh_dim
    return f"{mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else 'dp'}{mesh.size(dim)}"


def stream_namer(model: nn.Module) -> Callable[[], str]:
    """A function that says which of the streams of FSDP2 is current, or `default`."""
    states = weakref.WeakSet(_states(model))  # Finalizers hold the function, and they are roots.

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
    meshes = [group.mesh_info.mesh for state in _states(model) for group in _param_groups(state)]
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

    for state in _states(model):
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
            for key in [key for key, hook in value.items() if _is_foreign(hook)]:
                del value[key]
        if name not in foreign:
            attributes[name] = value
    return attributes


def _is_foreign(hook: Any) -> bool:
    home = getattr(hook, "__module__", None) or ""
    return home.startswith(("torch.distributed.fsdp", "commpool."))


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

    states = _states(model)
    everywhere = [group for state in states for group in _param_groups(state)]
    params = {twin_of(param): (group, param) for group in everywhere for param in group.fsdp_params}
    ignored = set(twins[model].parameters()) - params.keys()
    for state in states:
        groups = _param_groups(state) or everywhere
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
        twin_state = _state(twins[state._modules[0]])
        twin_state._auto_reshard_after_forward = state._auto_reshard_after_forward
        for name in ("_states_to_forward_prefetch", "_states_to_backward_prefetch"):
            setattr(twin_state, name, [_state(twins[s._modules[0]]) for s in getattr(state, name)])
        for group, twin_group in zip(_param_groups(state), _param_groups(twin_state), strict=True):
            for name in _SCHEDULE_SETTINGS & vars(group).keys():
                setattr(twin_group, name, getattr(group, name))
        for param, twin_param in zip(_fsdp_params(state), _fsdp_params(twin_state), strict=True):
            twin_param.mp_policy = param.mp_policy

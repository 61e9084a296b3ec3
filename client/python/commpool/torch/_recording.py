"""Records which buffers FSDP2 asks for: in a real run, or in a rehearsal with fake tensors."""

from __future__ import annotations

import functools
import itertools
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from commpool.torch import _internals_fake as internals
from commpool.trace import Event, Trace

Shard = Callable[[nn.Module, DeviceMesh], object]
Step = Callable[[Callable[..., Any]], object]


class Recorder:
    """Hooks every unit of a sharded model, and notes each buffer's birth and death."""

    def __init__(self, model: nn.Module, *, communicate: bool = True) -> None:
        self._events: list[Event] = []
        self._ids = itertools.count()
        for unit in internals.units_of(model):
            comm = functools.partial(_Comm, self, unit, communicate)
            internals.wrap_comms(
                unit,
                functools.partial(comm, ("ag_out",)),
                functools.partial(comm, ("rs_in", "rs_out")),
            )

    def mark_step(self) -> None:
        self._events.append(Event("step"))

    def trace(self) -> Trace:
        return Trace(tuple(self._events))

    def watch(self, tensor: torch.Tensor, kind: str, unit: nn.Module) -> None:
        event = Event(
            "alloc", next(self._ids), tensor.nbytes, kind, internals.shard_group_name(unit)
        )
        self._note(event, weakref.ref(unit))
        freed = event._replace(op="free")
        weakref.finalize(tensor.untyped_storage(), self._note, freed, weakref.ref(unit))

    # The reference is weak because a finalizer is a root, and the unit holds its gradients.
    def _note(self, event: Event, unit: weakref.ref[nn.Module]) -> None:
        if (module := unit()) is not None:
            self._events.append(event._replace(stream=internals.current_stream_name(module)))


class _Comm:
    """An all-gather or a reduce-scatter. FSDP2 asks for the buffers of `kinds` in that order."""

    def __init__(
        self,
        recorder: Recorder,
        unit: nn.Module,
        communicate: bool,
        kinds: Sequence[str],
        real: Any,
    ) -> None:
        self._recorder = recorder
        self._unit = unit
        self._kinds = itertools.cycle(kinds)
        self._real = real if communicate else None

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        tensor = torch.empty(*size, dtype=dtype, device=device)
        self._recorder.watch(tensor, next(self._kinds), self._unit)
        return tensor

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> object:
        if self._real is None:
            return None
        # gloo's thread may drop its references late, which must not decide when a buffer dies.
        output, source = output_tensor.clone(), input_tensor.clone()
        self._real(output_tensor=output, input_tensor=source, **options | {"async_op": False})
        output_tensor.copy_(output)
        return None


def rehearse(
    model: nn.Module,
    inputs: Any = None,
    *,
    world_size: int,
    shard: Shard | None,
    step: Step | None = None,
    steps: int = 3,
) -> Trace:
    """Trains a copy of `model` that has no data, as rank 0 of ranks that do not exist.

    `shard` is None if the model is sharded already. See `estimate` for the other arguments.
    """
    python_rng = random.getstate()
    try:
        with (
            internals.fake_world(world_size),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
        ):
            return _rehearse(model, inputs, world_size, shard, step or _train, steps)
    finally:
        random.setstate(python_rng)


def _rehearse(
    model: nn.Module, inputs: Any, world_size: int, shard: Shard | None, step: Step, steps: int
) -> Trace:
    fake = internals.fake_tensors()
    with fake:
        twins = internals.make_twin(model, keep_hooks=inputs is not None)
        args, kwargs = internals.fake_like(_arguments(inputs))
    twin = twins[model]
    # Meshes are made of real tensors, so this stays outside the mode.
    if shard is None:
        internals.shard_alike(model, twins)
    else:
        shard(twin, init_device_mesh("cpu", (world_size,), mesh_dim_names=("dp",)))
    if not internals.units_of(twin):
        raise ValueError("shard(model, mesh) must call fully_shard on the model that it is given")
    if inputs is None:
        for module in twin.modules():
            module.forward = functools.partial(_visit_in_order, module)

    recorder = Recorder(twin, communicate=False)
    with fake:
        for _ in range(steps):
            step(lambda: twin(*args, **kwargs))
            twin.zero_grad()
            recorder.mark_step()
    return recorder.trace()


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if inputs is None:
        return (torch.zeros(()),), {}
    if hasattr(inputs, "keys"):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _visit_in_order(module: nn.Module, value: torch.Tensor) -> torch.Tensor:
    """A forward pass that uses each parameter, and calls each child in the order of definition."""
    for parameter in module.parameters(recurse=False):
        value = value + parameter.sum()
    for child in module.children():
        value = child(value)
    return value


def _train(forward: Callable[..., Any]) -> None:
    outputs = internals.tensors_in(forward())
    if losses := [output.sum() for output in outputs if output.requires_grad]:
        torch.autograd.backward(losses)

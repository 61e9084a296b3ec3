"""Records which buffers FSDP2 asks for: in a real run, or in a rehearsal with fake tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule

import commpool
from commpool.torch import _internals
from commpool.torch._core.journal import Journal
from commpool.torch._core.steps import Steps
from commpool.torch._estimate.leftovers import leaving_no_fakes
from commpool.trace import Trace

Shard = Callable[[nn.Module, DeviceMesh], object]
Step = Callable[[Callable[..., Any]], object]


class Recorder:
    """Hooks every unit of a sharded model, and notes each buffer's birth and death."""

    def __init__(
        self, model: nn.Module, *, communicate: bool = True, mark_passes: bool = False
    ) -> None:
        self.journal = Journal(_internals.rehearsal.stream_namer(model))
        steps = Steps(model, self.journal.mark_step) if mark_passes else None
        for unit in _internals.fsdp.units(model):
            gather, reduce = unit.comms if communicate else (None, None)
            group = _internals.rehearsal.mesh_label(unit)
            unit.comms = (
                _Comm(self.journal, steps, group, ("ag_out",), gather),
                _Comm(self.journal, steps, group, ("rs_in", "rs_out"), reduce),
            )


class _Comm(_internals.fsdp.AllGather, _internals.fsdp.ReduceScatter):
    """An all-gather or a reduce-scatter. FSDP2 asks for the buffers of `kinds` in that order."""

    def __init__(
        self, journal: Journal, steps: Steps | None, group: str, kinds: Sequence[str], real: Any
    ) -> None:
        self._steps = steps
        self._journal = journal
        self._group = group
        self._kinds = itertools.cycle(kinds)
        self._real = real

    def allocate(
        self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        kind = next(self._kinds)
        if self._steps is not None and kind != "rs_out":
            self._steps.before_buffer(self)
        tensor = torch.empty(size, dtype=dtype, device=device)
        self._journal.watch(tensor, kind, self._group)
        return tensor

    def __call__(  # type: ignore[override]
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any
    ) -> None:
        if self._real is None:
            return
        # gloo's thread may drop its references late, which must not decide when a buffer dies.
        output, source = output_tensor.clone(), input_tensor.clone()
        self._real(output_tensor=output, input_tensor=source, **options | {"async_op": False})
        output_tensor.copy_(output)


def rehearse(
    model: nn.Module,
    inputs: Any = None,
    *,
    world_size: int,
    shard: Shard | None,
    step: Step | None = None,
    steps: int = 3,
    mark_passes: bool = False,
) -> Trace:
    """Train a copy of `model` that has no data, as rank 0 of ranks that do not exist.

    `shard` is None if the model is sharded already. With `mark_passes`, steps end where `install`
    would end them, and not after each call of `step`. See `estimate` for the other arguments.
    """
    with _stage(world_size), contextlib.ExitStack() as afterwards:
        fake = _internals.rehearsal.fake_tensors()
        if inputs is not None:  # Only then does the model's own code run.
            afterwards.enter_context(leaving_no_fakes(model, fake))
        with fake:
            twins = _internals.rehearsal.make_twin(model, keep_hooks=inputs is not None)
            args, kwargs = _internals.rehearsal.fake_like(_arguments(inputs))
        twin = twins[model]
        # Meshes are made of real tensors, so this stays outside the mode.
        if shard is None:
            _internals.rehearsal.shard_alike(model, twins)
        else:
            shard(twin, init_device_mesh("cpu", (world_size,), mesh_dim_names=("dp",)))
        if not any(isinstance(module, FSDPModule) for module in twin.modules()):
            raise commpool.InvalidArgument("shard(copy, mesh) must call fully_shard on the copy")
        if inputs is None:
            for module in twin.modules():
                module.forward = functools.partial(_visit_in_order, module)

        journal = Recorder(twin, communicate=False, mark_passes=mark_passes).journal

        def forward() -> Any:
            try:
                return twin(*args, **kwargs)
            except Exception as error:
                error.add_note(
                    "commpool ran the model on the CPU with tensors that have no data. If its "
                    "forward pass cannot work that way, leave out the inputs."
                )
                raise

        with fake:
            for _ in range(steps):
                (step or _train)(forward)
                twin.zero_grad()
                if not mark_passes:
                    journal.mark_step()
        return journal.trace()


@contextlib.contextmanager
def _stage(world_size: int) -> Iterator[None]:
    """Shield the rehearsal from the caller's modes, and the caller's state from the rehearsal."""
    python_rng = random.getstate()
    try:
        with (
            _internals.rehearsal.fake_world(world_size),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.device("cpu"),
        ):
            yield
    finally:
        random.setstate(python_rng)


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
    outputs = _internals.rehearsal.tensors_in(forward())
    if losses := [output.sum() for output in outputs if output.requires_grad]:
        torch.autograd.backward(losses)
